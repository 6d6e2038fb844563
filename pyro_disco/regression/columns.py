"""Read tables as people have them into one matrix of floats, with NaN for what is missing."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pyro_disco.regression.cells import as_keys, as_number, as_numbers, warn_of_lost_digits
from pyro_disco.regression.traits import Traits, check_range, has_too_many_new, traits_of_numbers
from pyro_disco.runtime.checks import warn

_MOST_CATEGORIES = 10_000
_FEWEST_OF_A_CATEGORY = 2
_MOST_CODES = 128  # text that has more values, all of them numbers, holds measurements
_DATE_LIKE = re.compile(
    r"\d{1,4}/\d\d?/\d{1,4}|\d\d?[-.]\d\d?[-.]\d{4}|(19|20)\d\d[-./]\d\d?\b"
    r"|(?=.*\d\d).*(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(r?uary|ch|il|e|y|ust|t|t?ember|ober)?(?![a-z])",
    re.IGNORECASE,
)
RARE = -1  # the code of categories that are too rare to learn from, or new


@dataclass(frozen=True)
class Columns:
    names: list[str]  # for messages
    # None for a numeric column. Within a list, None is the category "missing".
    categories: list[list[str | None] | None]
    had_rare: list[bool]
    had_missing: list[bool]
    traits: list[Traits] | None = None  # formats 1 and 2 have none

    @classmethod
    def learn(
        cls, names: list[str], columns: list[np.ndarray], is_categorical: list[bool]
    ) -> "Columns":
        categories: list[list[str | None] | None] = []
        had_rare = []
        had_missing = []
        traits = []
        for name, column, is_marked in zip(names, columns, is_categorical, strict=True):
            numbers = None if is_marked else as_numbers(column)
            if numbers is None or _are_codes(name, column):
                counts = Counter(as_keys(column))
                common = _commonest(counts)
                if numbers is None:
                    _check_text(name, counts, is_marked)
                categories.append(common)
                had_rare.append(len(common) < len(counts))
                had_missing.append(False)
                traits.append(Traits(rare_share=_rare_share(name, counts, common)))
            else:
                warn_of_lost_digits(f"Column {name} of X", column)
                own = traits_of_numbers(name, column, numbers)
                categories.append(None)
                had_rare.append(False)
                had_missing.append(bool(own.strays or np.isnan(numbers).any()))
                traits.append(own)
        return cls(names, categories, had_rare, had_missing, traits)

    def traits_of(self, number: int) -> Traits:
        return self.traits[number] if self.traits else Traits()

    def read(self, columns: list[np.ndarray], checks_ranges: bool = True) -> np.ndarray:
        """(row, column) float64, in which categories are their codes."""
        matrix = np.empty((len(columns[0]), len(columns)))
        for number, (column, categories) in enumerate(zip(columns, self.categories, strict=True)):
            if categories is not None:
                matrix[:, number] = self._codes(number, column)
                continue
            matrix[:, number] = self._numbers(number, column)
            if checks_ranges:
                check_range(self.names[number], self.traits_of(number), column, matrix[:, number])
        return matrix

    def _numbers(self, number: int, column: np.ndarray) -> np.ndarray:
        name = self.names[number]
        traits = self.traits_of(number)
        values = as_numbers(column)
        if values is None:
            kind = "dates" if traits.is_date else "numbers"
            raise ValueError(
                f"Column {name} of X held {kind} in training, but now holds text. Convert it."
            )
        if np.isinf(values).any():
            raise ValueError(
                f"Column {name} of X holds inf. Replace it with a number, or with NaN if it is "
                "missing."
            )
        if not self.had_missing[number] and np.isnan(values).any():
            warn(
                f"Column {name} of X has missing values, but had none in training. A typical value "
                "stands in for them."
            )
        for stray in traits.strays:  # it may have passed through float32
            values = np.where(np.isclose(values, stray, rtol=1e-7, atol=0), np.nan, values)
        return values

    def _codes(self, number: int, column: np.ndarray) -> list[int]:
        code_of = {key: code for code, key in enumerate(self.categories[number] or ())}
        keys = as_keys(column)
        codes = [code_of.get(key, RARE) for key in keys]
        new = set(keys) - code_of.keys()
        is_expected = self.had_rare[number] and not has_too_many_new(
            self.traits_of(number), codes.count(RARE), len(codes)
        )
        if new and not is_expected:
            examples = sorted(map(str, new))[:5]
            warn(
                f"Column {self.names[number]} of X has the categories {examples}, which training "
                "did not. They are treated as no category in particular."
            )
        return codes


def _are_codes(name: str, column: np.ndarray) -> bool:
    """Whether text that reads as numbers is categories, since it tells "3.1" from "3.10"."""
    if column.dtype.kind not in "OUT":
        return False
    texts = sorted({value.strip() for value in column.tolist() if isinstance(value, str)})
    spellings: dict[float, list[str]] = {}
    for text in texts:
        number = as_number(text)
        if number is not None and text.replace(".", "", 1).isdigit():
            spellings.setdefault(number, []).append(text)
    clash = next((own for own in spellings.values() if len(own) > 1), None)
    if clash is None:
        return False
    are_codes = len(texts) <= _MOST_CODES
    if are_codes:
        reading = "It is read as categories. If they are one number, convert the column to floats."
    else:
        reading = "They are read as one number. If they differ, make the column categorical."
    warn(f"Column {name} of X holds both {clash[0]!r} and {clash[1]!r}. {reading}")
    return are_codes


def _commonest(counts: Counter[str | None]) -> list[str | None]:
    ranked = sorted(counts, key=lambda key: (-counts[key], str(key)))
    return [key for key in ranked[:_MOST_CATEGORIES] if counts[key] >= _FEWEST_OF_A_CATEGORY]


def _check_text(name: str, counts: Counter[str | None], is_marked: bool) -> None:
    if is_marked:
        return
    dates = [key for key in counts if key and _DATE_LIKE.match(key.strip())]
    if len(dates) > len(counts) / 2:
        odd = next((key for key in counts if as_number(key) is None), dates[0])
        warn(
            f"Column {name} of X seems to hold dates, but {odd!r} is not written as 2024-12-31. It "
            "is read as categories. Convert it, as by pandas.to_datetime with format=."
        )
        return
    texts = [key for key in counts if as_number(key) is None]
    if len(counts) > 10 * len(texts) + 10:
        raise ValueError(
            f"Column {name} of X holds numbers, and the text {texts[:3]}. Replace that with NaN, "
            "or make the column categorical."
        )


def _rare_share(name: str, counts: Counter[str | None], common: list[str | None]) -> float:
    share = 1 - sum(counts[key] for key in common) / counts.total()
    if share > 0.5:
        warn(
            f"Most categories in column {name} of X are too rare to learn from. Drop it, group "
            "them, or use numbers."
        )
    return share
