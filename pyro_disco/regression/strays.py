"""Find values that lie so far from all others that they are codes, such as −9999, or mistakes."""

import numpy as np

_MOST_ON_A_SIDE = 3
# The gaps are in ranges of the other values. A heavy tail can put a lone value far out.
_GAP_OF_A_CODE = 10
_WIDE_GAP = 300
_FEWEST_OF_A_CODE = 3
_MANY_VALUES = 10


def find_strays(numbers: np.ndarray) -> list[float]:
    """Up to three distinct values at each end."""
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    ends = range(_MOST_ON_A_SIDE + 1)
    cuts = [(below, len(values) - above) for below in ends for above in ends]
    for start, stop in sorted(cuts, key=lambda cut: cut[1] - cut[0]):
        if stop - start < 2:
            continue
        rest = values[start:stop]
        is_stray = (values < rest[0]) | (values > rest[-1])
        gaps = np.maximum(rest[0] - values[is_stray], values[is_stray] - rest[-1])
        is_code = (counts[is_stray] >= _FEWEST_OF_A_CODE) & (len(rest) >= _MANY_VALUES)
        least_gaps = np.where(is_code, _GAP_OF_A_CODE, _WIDE_GAP) * (rest[-1] - rest[0])
        is_the_bulk = len(rest) >= _MANY_VALUES or counts[start:stop].sum() >= 2 * _MANY_VALUES
        if is_the_bulk and (gaps > least_gaps).all():
            return values[is_stray].tolist()
    return []


def in_words(values: list[float]) -> str:
    return " and ".join(f"{value:.10g}" for value in values)
