"""Turn Gaussian fields into labels."""

import numpy as np
from scipy.special import log_ndtr

from pyro_disco.runtime.jit import compiled

_FARTHEST = np.float32(6)  # standard deviations
_STEPS_PER_UNIT = np.float32(256)
_GRID = np.arange(2 * _FARTHEST * _STEPS_PER_UNIT + 2, dtype=float) / _STEPS_PER_UNIT - _FARTHEST
_TIMES = -log_ndtr(_GRID).astype(np.float32)


@compiled
def waiting_times(fields: np.ndarray) -> np.ndarray:
    """−ln Φ(z), which is exponential if z is standard normal. It interpolates in a table."""
    times = np.empty_like(fields)
    for field in range(fields.shape[0]):
        for pixel in range(fields.shape[1]):
            clipped = min(max(fields[field, pixel], -_FARTHEST), _FARTHEST)
            place = (clipped + _FARTHEST) * _STEPS_PER_UNIT
            below = np.uint32(place)
            slope = _TIMES[below + np.uint32(1)] - _TIMES[below]
            times[field, pixel] = _TIMES[below] + (place - np.float32(below)) * slope
    return times


@compiled
def gumbel_max_step(
    label: int, rates: np.ndarray, times: np.ndarray, winners: np.ndarray, best_speeds: np.ndarray
) -> None:
    """Give ``label`` the pixels at which it is the fastest so far."""
    for pixel in range(len(rates)):
        speed = rates[pixel] / times[pixel]
        is_faster = speed > best_speeds[pixel]
        winners[pixel] = np.uint8(label) if is_faster else winners[pixel]
        best_speeds[pixel] = speed if is_faster else best_speeds[pixel]
