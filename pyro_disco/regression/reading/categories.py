"""Read a column of categories as codes."""

from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np

from pyro_disco.regression.reading.frames import Column, as_keys
from pyro_disco.regression.reading.quantities import read_quantities
from pyro_disco.regression.reading.traits import DATES, DURATIONS, LABELS, Traits
from pyro_disco.runtime.checks import warn

_MOST_CATEGORIES = 10_000
_FEWEST_OF_A_CATEGORY = 2
RARE = -1  # the code of categories that are too rare to learn from, or new


def category_keys(what: str, column: Column, traits: Traits) -> list[str | None]:
    if traits.kind in (DATES, DURATIONS):
        return as_keys(read_quantities(what, column, traits))
    if traits.kind != LABELS:  # formats 1 to 3
        return as_keys(column)
    keys = (key and key.strip() for key in as_keys(column))
    return [None if key in traits.missing_texts else key for key in keys]


def spelt_as_in_training(
    what: str, column: Column, categories: list[str | None], traits: Traits
) -> np.ndarray:
    """pandas reads "007" as 7 and "True" as True, unless the file has other text beside them."""
    cells = column.tolist()
    if not traits.had_text:
        cells = [_parsed(cell) if isinstance(cell, str) else cell for cell in cells]
    elif any(_value_key(cell) is not None for cell in cells):
        spellings: dict[object, list[str]] = defaultdict(list)
        for text in dict.fromkeys([*filter(None, categories), *traits.missing_texts]):
            if (key := _value_key(_parsed(text))) is not None:
                spellings[key].append(text)
        cells = [_spelling(what, cell, spellings.get(_value_key(cell), [])) for cell in cells]
    return np.fromiter(cells, object, len(cells))


def _parsed(text: str) -> bool | float | str:
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text.replace("_", "?"))  # which they would skip
    return text


def _value_key(cell: object) -> str | float | None:
    """The same for 7 and 7.0, but not for 1 and True."""
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    is_number = isinstance(cell, int | float | np.integer | np.floating)
    return float(str(cell)) if is_number and not isinstance(cell, np.timedelta64) else None


def _spelling(what: str, cell: object, texts: list[str]) -> object:
    if isinstance(cell, int | np.integer):  # it may have more digits than a float
        texts = [text for text in texts if _parsed(text) == cell]
    if len(texts) > 1:
        raise ValueError(
            f"{what} holds {cell}, which may be any of the categories {texts}. Pass it as text, "
            "as by pandas.read_csv with dtype=str."
        )
    return texts[0] if texts else cell


def commonest(counts: Counter[str | None]) -> list[str | None]:
    ranked = sorted(counts, key=lambda key: (-counts[key], str(key)))
    return [key for key in ranked[:_MOST_CATEGORIES] if counts[key] >= _FEWEST_OF_A_CATEGORY]


def category_codes(keys: list[str | None], categories: list[str | None]) -> list[int]:
    code_of = {key: code for code, key in enumerate(categories)}
    return [code_of.get(key, RARE) for key in keys]


def warn_of_new_categories(
    what: str,
    column: Column,
    keys: list[str | None],
    categories: list[str | None],
    expects_new: bool,
) -> None:
    new = set(keys).difference(categories)
    if new and expects_new:  # but not a known one in other capitals
        folded = {str(key).casefold() for key in categories}
        new = {key for key in new if str(key).casefold() in folded}
    if new:
        examples = sorted({str(column[row]) for row, key in enumerate(keys) if key in new})[:5]
        warn(
            f"{what} has the categories {examples}, which training had seldom or never. They "
            "count as no category in particular, so those rows are less certain."
        )
