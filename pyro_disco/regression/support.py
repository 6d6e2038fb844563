"""The values that a target can take: as the user says, or as its training values suggest."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

_FEWEST_TIES = 5
_LEAST_SHARE_OF_TIES = 0.03


@dataclass(frozen=True, repr=False)
class Support:
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    def __repr__(self) -> str:
        words = ["whole numbers" if self.is_whole else "real numbers"]
        if math.isfinite(self.low):
            words.append(f"from {self.low:.10g}")
        if math.isfinite(self.high):
            words.append(f"up to {self.high:.10g}")
        return " ".join(words)


One: TypeAlias = str | tuple[float | None, float | None] | range | Support
Wanted: TypeAlias = One | Sequence[One] | Mapping[str | int, One]

_BY_NAME = {
    "auto": None,
    "real": Support(),
    "positive": Support(0),
    "whole": Support(is_whole=True),
    "count": Support(0, is_whole=True),
}


def read_supports(wanted: Wanted, names: Sequence[object]) -> list[Support | None]:
    """For each output. None is to be inferred."""
    if isinstance(wanted, Mapping):
        if unknown := [name for name in wanted if name not in names]:
            raise ValueError(f"support names {unknown}, but y has the columns {list(names)}.")
        by_name: dict[object, object] = dict(wanted.items())
        return [_read_one(by_name.get(name, "auto")) for name in names]
    if not isinstance(wanted, list | tuple) or _is_pair(wanted):
        return [_read_one(wanted)] * len(names)
    if len(wanted) != len(names):
        raise ValueError(
            f"support has {len(wanted)} entries, and y has {len(names)} outputs. Give one for each."
        )
    return [_read_one(entry) for entry in wanted]


def _is_pair(wanted: Sequence[object]) -> bool:
    return len(wanted) == 2 and all(end is None or isinstance(end, numbers.Real) for end in wanted)


def _read_one(wanted: object) -> Support | None:
    if isinstance(wanted, Support):
        return wanted
    if isinstance(wanted, str) and wanted in _BY_NAME:
        return _BY_NAME[wanted]
    if isinstance(wanted, range) and wanted.step == 1 and wanted:
        return Support(wanted[0], wanted[-1], is_whole=True)
    if isinstance(wanted, list | tuple) and _is_pair(wanted):
        low = -math.inf if wanted[0] is None else float(wanted[0])
        high = math.inf if wanted[1] is None else float(wanted[1])
        if low < high:
            return Support(low, high)
    raise ValueError(
        f"support must be one of {list(_BY_NAME)}, a pair (low, high) or a range, not {wanted!r}."
    )


def check_support(name: object, support: Support, values: np.ndarray) -> None:
    is_outside = (values < support.low) | (values > support.high)
    if support.is_whole:
        is_outside |= values % 1 != 0
    if is_outside.any():
        raise ValueError(
            f"Output {name!r} of y holds {values[is_outside][0]:.10g}, but its support is "
            f"{support}. Correct {is_outside.sum():,} such rows, or widen support."
        )


def infer_support(values: np.ndarray) -> Support:
    least = float(values.min())
    most = float(values.max())
    is_whole = bool((values % 1 == 0).all())
    low = 0 if least >= 0 else -math.inf
    if is_whole and least > 0:  # as with prices
        low = 1
    high = 0 if most <= 0 else math.inf
    if least >= 0 and 0.5 <= most <= 1:  # a share
        high = 1
    elif least >= 0 and most <= 100 and np.quantile(values, 0.99) >= 90:  # a percentage
        high = 100
    # As with censoring, nothing lies beyond an extreme on which many values tie.
    if has_many_ties(values, least):
        low = least
    if has_many_ties(values, most):
        high = most
    return Support(low, high, is_whole)


def has_many_ties(values: np.ndarray, end: float) -> bool:
    return bool((values == end).sum() >= max(_LEAST_SHARE_OF_TIES * len(values), _FEWEST_TIES))
