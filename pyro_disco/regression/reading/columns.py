"""Read tables as people have them into one matrix of floats, with NaN for what is missing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pandas as pd

from pyro_disco.regression.reading.categories import (
    RARE,
    category_codes,
    category_keys,
    commonest,
    spelt_as_in_training,
    warn_of_new_categories,
)
from pyro_disco.regression.reading.frames import Column, is_missing
from pyro_disco.regression.reading.missing_codes import (
    Suspects,
    refuse_suspects,
    suspects_in_prediction,
    suspects_in_training,
)
from pyro_disco.regression.reading.quantities import learn_reading, missing_texts, read_quantities
from pyro_disco.regression.reading.traits import LABELS, Traits, with_range
from pyro_disco.runtime.checks import warn

_FEWEST_RARE_ROWS = 20  # from which to learn what a new category is like
_LEVELS = (0.04, 0.3, 0.5, 0.7, 0.96)  # of the stand-ins, one for each member


@dataclass(frozen=True)
class Columns:
    names: list[str]  # for messages
    # None for a numeric column. Within a list, None is the category "missing".
    categories: list[list[str | None] | None]
    had_rare: list[bool]
    had_missing: list[bool]
    traits: list[Traits]

    @classmethod
    def learn(
        cls,
        names: list[str],
        columns: list[Column],
        is_categorical: list[bool],
        codes: list[list[float | str] | None],
        target: np.ndarray,
    ) -> tuple["Columns", np.ndarray]:
        """With the matrix of these rows."""
        categories: list[list[str | None] | None] = []
        traits = []
        matrix = np.empty((len(target), len(columns)))
        for number, (name, column) in enumerate(zip(names, columns, strict=True)):
            what = f"Column {name} of X"
            is_label = is_categorical[number] and not _holds_times(column)
            reading = None if is_label else learn_reading(what, column, codes[number])
            if reading and not is_categorical[number]:
                matrix[:, number] = _finite_values(what, column, reading)
                categories.append(None)
                traits.append(_learn_range(matrix[:, number], reading))
                continue
            reading = reading or Traits(kind=LABELS, missing_texts=missing_texts(codes[number]))
            reading = reading._replace(had_text=any(isinstance(cell, str) for cell in column))
            keys = category_keys(what, column, reading)
            common = commonest(Counter(keys))
            matrix[:, number] = category_codes(keys, common)
            categories.append(common)
            traits.append(_learn_rarity(name, matrix[:, number], target, reading))
        had_rare = [
            known is not None and RARE in values
            for known, values in zip(categories, matrix.T, strict=True)
        ]
        had_missing = [bool(np.isnan(values).any()) for values in matrix.T]
        return cls(names, categories, had_rare, had_missing, traits), matrix

    def training_suspects(self, matrix: np.ndarray) -> list[Suspects]:
        return [
            suspects_in_training(what, values, traits.is_date)
            for what, values, traits, _ in self._numeric(matrix)
            if traits.refuses_codes
        ]

    def _numeric(self, matrix: np.ndarray) -> Iterator[tuple[str, np.ndarray, Traits, bool]]:
        """Each numeric column's name in messages, values, traits, and whether it had gaps."""
        for number, name in enumerate(self.names):
            if self.categories[number] is None:
                what = f"Column {name} of X"
                yield what, matrix[:, number], self.traits[number], self.had_missing[number]

    def read(
        self, columns: list[Column], checks_ranges: bool = True, is_tensor: bool = False
    ) -> np.ndarray:
        """(row, column) float64, in which categories are their codes."""
        matrix = np.empty((len(columns[0]), len(columns)))
        for number, (column, categories) in enumerate(zip(columns, self.categories, strict=True)):
            what = f"Column {self.names[number]} of X"
            traits = self.traits[number]
            if categories is not None:
                if traits.kind == LABELS:
                    column = spelt_as_in_training(what, column, categories, traits)
                keys = category_keys(what, column, traits)
                matrix[:, number] = category_codes(keys, categories)
                expects_new = self.had_rare[number] and not traits.stand_ins
                warn_of_new_categories(what, column, keys, categories, expects_new)
            else:
                matrix[:, number] = _finite_values(what, column, traits, is_tensor)
        if checks_ranges:
            refuse_suspects(
                suspects_in_prediction(what, values, traits)
                for what, values, traits, _ in self._numeric(matrix)
                if traits.refuses_codes
            )
        for what, values, traits, had_missing in self._numeric(matrix):
            if checks_ranges:
                _warn_of_range(what, values, traits)
            if not had_missing and np.isnan(values).any():
                warn(
                    f"{what} has missing values, but had none in training. Typical values stand "
                    "in for them, so those rows are less certain."
                )
        return matrix


def _finite_values(
    what: str, column: Column, traits: Traits, is_tensor: bool = False
) -> np.ndarray:
    values = read_quantities(what, column, traits, is_tensor)
    if np.isinf(values).any():
        raise ValueError(
            f"{what} holds inf. Replace it with a number, or with NaN if it is missing."
        )
    return values


def _learn_range(values: np.ndarray, traits: Traits) -> Traits:
    known = values[~np.isnan(values)]
    if not len(known):
        return traits
    if len(known) == len(values):
        traits = traits._replace(stand_ins=_stand_ins(np.sort(known)))
    return with_range(traits, known)


def _warn_of_range(what: str, values: np.ndarray, traits: Traits) -> None:
    if (traits.distances(values) > traits.reach).any():
        # Formats 1 to 3 keep their draws.
        result = "Those rows get wide intervals" if traits.kind else "Refit to widen the intervals"
        warn(
            f"{what} has values far outside those of training, {traits.show(traits.low)} to "
            f"{traits.show(traits.high)}. {result}. Check its unit."
        )


def _stand_ins(ranked: np.ndarray) -> tuple[float, ...]:
    return tuple(ranked[(np.array(_LEVELS) * len(ranked)).astype(int)].tolist())


def _holds_times(column: Column) -> bool:
    if column.dtype != object:
        return column.dtype.kind in "mM"
    cells = (cell for cell in column if not is_missing(cell))
    return all(isinstance(cell, date | timedelta | pd.Period) for cell in cells)


def _learn_rarity(name: str, codes: np.ndarray, target: np.ndarray, traits: Traits) -> Traits:
    is_rare = codes == RARE
    if is_rare.mean() > 0.5:
        warn(
            f"Most categories in column {name} of X are too rare to learn from. Drop it, group "
            "them, or use numbers."
        )
    elif is_rare.sum() < _FEWEST_RARE_ROWS:
        # A new category may be like any known one, from those with low targets to those with high.
        known = codes[~is_rare].astype(int)
        means = np.bincount(known, target[~is_rare]) / np.bincount(known)
        ranked = known[np.lexsort((known, means[known]))]
        traits = traits._replace(stand_ins=_stand_ins(ranked.astype(float)))
    return traits._replace(rare_share=float(is_rare.mean()))
