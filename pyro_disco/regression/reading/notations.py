"""Read text as a number, a date or a duration, in each notation in which it is one.

Training keeps the notations that read its whole column. Later text is read by those, a cell at a
time, so that no row's reading depends on another's.
"""

import re
from collections import Counter
from collections.abc import Collection
from datetime import date
from typing import TypeAlias

import pandas as pd

Value: TypeAlias = float | pd.Timestamp | pd.Timedelta

# Files hold these names.
PLAIN = "1234.5"
POINT = "1,234.5"
COMMA = "1.234,5"
DAY_FIRST = "31/12/2024"
MONTH_FIRST = "12/31/2024"
MINUTES = "23:59"
SECONDS = "23:59:59"
NOTATIONS = (PLAIN, POINT, COMMA, DAY_FIRST, MONTH_FIRST, MINUTES, SECONDS)

MISSING_SIGNS = {"", "?", ".", "-", "--", "–", "—"}
MISSING_SIGNS |= {"na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null"}

_GROUPED = r"[-+]?[1-9]\d{0,2}(?P<mark>[%s\s'’])(\d\d\d?(?P=mark))*\d{3}"  # lakhs come in twos
_WITH_POINT = re.compile(_GROUPED % "," + r"(\.\d*)?")
_WITH_COMMA = re.compile(rf"({_GROUPED % '.'}|[-+]?\d*)(,\d+([eE][-+]?\d+)?)?")
_SYMBOL = "[$¢£¥₠-₿%‰°]"
_CURRENCY = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR"
    r"|NGN|NOK|NZD|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR|Rp|Rs\.?|kr\.?"
)
_UNIT = re.compile(
    rf"[-+−]?([A-Z]{{0,2}}{_SYMBOL}|{_CURRENCY})[-−\s\d.].*"
    # "2nd" and "12B" are labels.
    rf"|.*?\d(?!(?:st|nd|rd|th|[A-Z])$)\s?((?:{_SYMBOL}|[^\W\d_])\D*(?:(?<=m)[23])?)"
)
_NUMBER_LIKE = re.compile(
    rf"([-+−<>~≤≥=(\s]|{_SYMBOL})*[.,]?\d[\d\s'’]*([.,]\d{{3}})*([.,]\d*)?\s*[-)]?"
)

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?<![\d.,])(?:19|20)\d\d(?!\d)"
# pandas would fill in what a date lacks and swap what does not fit, so its shape is checked first.
_DATE = re.compile(
    r"(?:(?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d?)|(?P<year_last>\d\d?[-/.] ?\d\d?[-/.] ?\d{4})"
    r"|(?P<named>(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:(?:{_DAY}[-/. ]*)?{_MONTH}[-/., ]*|{_MONTH}[-/. ]+{_DAY}[-/, ]+)\d{{4}}"
    rf"|\d{{4}}[-/ ]{_MONTH}(?:[-/ ]\d\d?)?))"
    r"(?:[T_, ]+(?P<clock>\d\d?(?::?\d\d){0,2}(?:[.,]\d+)?(?: ?[ap]m)?))?"
    r" ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_PERIOD = re.compile(
    r"(1[7-9]|2[01])\d\d([-/](0[1-9]|1[0-2])|[- ]?Q[1-4])|(0?[1-9]|1[0-2])/(19|20)\d\d"
)
_DATE_LIKE = re.compile(
    r"(\d{1,4}[-/]\d\d?[-/]\d{1,4}|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d|\d{4}-W\d\d)(?![-.\d])"
    rf"|\d\d?\.?[- ][^\W\d]+\.?[- ]\d{{4}}$|({_DAY}[-/ ]?)?{_MONTH}[-/ ]?\d\d?\b"
    # A year with a time of day, or with two more numbers.
    rf"|(?=.*{_YEAR})(.*\d:\d\d|\d+\D+\d+\D+\d)|(19|20)\d{{6}}[T_ ]\d{{4}}",
    re.IGNORECASE,
)
_DURATION = re.compile(
    r"-?\d+ days?,? \+?\d+:\d\d:\d\d(\.\d+)?|-?\d+(\.\d\d?)? days?|P(?=.*\d[DHMS])(\d+D)?T.+"
)
_CLOCK = re.compile(r"(-?\d+):([0-5]\d)(:[0-5]\d(?:\.\d+)?)?(?: ?([ap])m)?", re.IGNORECASE)

_NUMBER = re.compile(r"\d+([.,]\d+)*")
# Names such as "ward 3" but not "pH 7.4", ranks such as "2nd", and bands such as "18-25".
_LABEL = re.compile(
    r"(?!.*(\s\d+[.,]\d|\d:\d\d))#?[^\W\d].*|#\d+|\d+(st|nd|rd|th)\b.*"
    r"|\D*[\d.,]+\D{0,3}([-–]| to )\D{0,3}[\d.,]+\D*|[(\[].+, .+[)\]]"
)
_MOST_OF_A_PATTERN = 10  # distinct texts that may be plain categories


def readings(text: str, unit: str = "") -> dict[str, Value]:
    """By notation. It is empty for text that is no number, date or duration in any."""
    text = text.replace("−", "-")
    bare = _without_unit(text) if unit and _stem(_unit_of(text)) == _stem(unit) else text
    try:
        return _as_number(bare) or _as_date(text) or _as_duration(text)
    except (ValueError, OverflowError):  # such as a 25th hour
        return {}


def _as_number(text: str) -> dict[str, Value]:
    found: dict[str, Value] = {}
    try:
        number = float(text.replace("_", "?"))  # which float would skip
        found = dict.fromkeys((PLAIN, POINT) if "." in text else NOTATIONS, number)
    except ValueError:
        if _WITH_POINT.fullmatch(text):
            found[POINT] = float(re.sub(r"[,\s'’]", "", text))
    if COMMA not in found and _WITH_COMMA.fullmatch(text):
        found[COMMA] = float(re.sub(r"[.\s'’]", "", text).replace(",", "."))
    return found


def _as_date(text: str) -> dict[str, Value]:
    if _PERIOD.fullmatch(text):
        return dict.fromkeys(NOTATIONS, pd.Timestamp(text.replace(" ", "")))
    parts = _DATE.fullmatch(text)
    if not parts or (parts["zone"] and not parts["clock"]):
        return {}
    zone = re.sub("[A-Za-z]+", "+00:00", parts["zone"] or "")

    def at(day: date) -> pd.Timestamp:
        return pd.Timestamp(f"{day}T{parts['clock']}{zone}" if parts["clock"] else day)

    if parts["named"]:
        return dict.fromkeys(NOTATIONS, at(pd.Timestamp(parts["named"]).date()))
    first, second, third = map(int, re.findall(r"\d+", parts["year_first"] or parts["year_last"]))
    if parts["year_first"]:
        return dict.fromkeys(NOTATIONS, at(date(first, second, third)))
    orders = {DAY_FIRST: (second, first), MONTH_FIRST: (first, second)}
    return {name: at(date(third, *order)) for name, order in orders.items() if order[0] <= 12}


def _as_duration(text: str) -> dict[str, Value]:
    """A time of day is the duration since midnight."""
    if _DURATION.fullmatch(text):
        return dict.fromkeys(NOTATIONS, pd.Timedelta(text))
    parts = _CLOCK.fullmatch(text)
    if not parts:
        return {}
    hours, minutes, seconds, half = parts.groups()
    hours = int(hours) % 12 + 12 * (half in "pP") if half else hours
    duration = pd.Timedelta(f"{hours}:{minutes}{seconds or ':00'}")
    # Beside "1:02:10", "59:30" may be minutes and seconds, so no notation reads both.
    return dict.fromkeys((PLAIN, SECONDS) if seconds else (MINUTES,), duration)


def learn_notations(
    what: str, counts: Counter[str], num_others: int
) -> tuple[tuple[str, ...], str] | None:
    """The notations that read all these texts alike, and their unit. None for categories.

    The column has ``num_others`` distinct numbers or times that are not text.
    """
    if not counts:
        return (PLAIN,), ""
    found = {text: readings(text) for text in counts}
    units = Counter(_unit_of(text) for text, values in found.items() if not values)
    unit = max(units, key=units.__getitem__, default="")
    # Beside bare numbers, "5 million" or "2 lb" is on another scale.
    if unit and any(found.values()) and not re.search(_SYMBOL, unit):
        unit = ""
    if unit:
        found = {text: readings(text, unit) for text in counts}
    if not all(found.values()):
        _check_categories(what, found, num_others)
        return None

    notations: tuple[str, ...] = NOTATIONS
    for text, values in found.items():
        notations = tuple(name for name in notations if name in values)
        if not notations:
            other = next((other for other in found if found[other].keys().isdisjoint(values)), "")
            raise ValueError(
                f"{what} holds both {other!r} and {text!r}, which are not written the same way. "
                "Convert it, as by pandas.to_numeric or to_datetime, or make it categorical."
            )
    notations = _grouping_of_whole_numbers(found, notations) or notations
    for text, values in found.items():
        choose_reading(what, text, values, notations)
    _check_versions(what, counts)
    return notations, unit


def choose_reading(
    what: str, text: str, values: dict[str, Value], notations: Collection[str]
) -> Value | None:
    """The one value that these notations give, or None if they give none."""
    distinct = list(dict.fromkeys(values[name] for name in notations if name in values))
    if len(distinct) < 2:
        return distinct[0] if distinct else None
    if isinstance(distinct[0], float):
        fix = "pandas.read_csv with thousands= and decimal="
    else:
        fix = "pandas.to_datetime with format="
    raise ValueError(
        f"{what} holds {text!r}, which may be {distinct[0]} or {distinct[1]}, and nothing in "
        f"training tells which. Convert the column, as by {fix}."
    )


def _unit_of(text: str) -> str:
    parts = _UNIT.fullmatch(text)
    return (parts[1] or parts[2]).strip() if parts else ""


def _without_unit(text: str) -> str:
    return text.replace(_unit_of(text), "", 1).replace("- ", "-").strip()


def _stem(unit: str) -> str:
    """The same for "year" and "years", but not for "m" and "ms"."""
    return re.sub(r"(?<=[a-z]{2})(es|e|s)$", "", unit, flags=re.IGNORECASE)


def _grouping_of_whole_numbers(
    texts: Collection[str], notations: Collection[str]
) -> tuple[str, ...]:
    """No writer of decimals drops the zeros of "500,000" and keeps those of "1,200"."""
    if POINT not in notations or COMMA not in notations:
        return ()
    digits = [re.sub(r"[^\d.,]", "", text) for text in texts]
    padded = next((text for text in digits if re.fullmatch(r"\d+[.,]\d\d0", text)), None)
    if padded is None or not any(re.fullmatch(r"\d{3}", text) for text in digits):
        return ()
    return (POINT,) if "," in padded else (COMMA,)


def _check_versions(what: str, counts: Counter[str]) -> None:
    """Versions and sections count from 3.9 to 3.10, and never write 3.05 or 3.00."""
    tenths = [text for text in counts if text.endswith(".10")]
    clash = next((text for text in tenths if min(counts[text], counts[text[:-1]]) > 1), None)
    if clash and not any(re.search(r"\.0\d", text) for text in counts):
        raise ValueError(
            f"{what} holds both {clash[:-1]!r} and {clash!r}, as versions do. If they differ, make "
            "the column categorical. If not, convert it by pandas.to_numeric."
        )


def _check_categories(what: str, found: dict[str, dict[str, Value]], num_others: int) -> None:
    """Numbers or dates must not turn into categories for a few cells that cannot be read."""
    unread = [text for text, values in found.items() if not values]
    num_dates = sum(bool(_DATE_LIKE.match(text)) for text in unread)
    num_dates += sum(isinstance(next(iter(v.values()), 0), pd.Timestamp) for v in found.values())
    if num_dates > len(found) / 2:
        raise ValueError(
            f"{what} seems to hold dates, but {unread[0]!r} is not one, or not in full. Convert "
            "it, as by pandas.to_datetime with format=. Or list that text in missing_values=, or "
            "make the column categorical."
        )
    patterns = {text: _pattern_of(text) for text in found}
    counts = Counter(filter(None, patterns.values())) + Counter({"0": num_others})
    common = {pattern for pattern, count in counts.items() if count > _MOST_OF_A_PATTERN}
    if sum(counts[pattern] for pattern in common) > (len(found) + num_others) / 2:
        words = [text for text in unread if patterns[text] not in common]
        raise ValueError(
            f"{what} holds numbers, and the text {(words or unread)[:3]}. If that means missing, "
            "list it in missing_values=. Otherwise convert the column, or make it categorical."
        )


def _pattern_of(text: str) -> str | None:
    """What surrounds its digits, or None for a label. All numbers with a unit have one pattern."""
    if _NUMBER_LIKE.fullmatch(_without_unit(text)):
        return "0"
    return None if _LABEL.fullmatch(text) else _NUMBER.sub("0", text)
