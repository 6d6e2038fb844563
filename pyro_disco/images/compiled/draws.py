"""Draw a label image from its marginals and smooth noise, which only doubtful pixels need."""

import numpy as np
from scipy.special import log_ndtr, ndtri

from pyro_disco.runtime.jit import compiled, inlined

NUM_TAPS = 4  # of a blur, along each axis
NUM_LATTICES = 6
NEGLIGIBLE = np.float32(1e-4)  # a label's odds against the likeliest

_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uint64)
_FARTHEST = np.float32(6)  # standard deviations
_STEPS_PER_UNIT = np.float32(256)
_GRID = np.arange(2 * _FARTHEST * _STEPS_PER_UNIT + 2, dtype=float) / _STEPS_PER_UNIT - _FARTHEST
# From a standard normal to an exponential time, and to the ratio of two of them.
TIMES = -log_ndtr(_GRID).astype(np.float32)
RATIOS = np.exp(log_ndtr(-_GRID) - log_ndtr(_GRID)).astype(np.float32)
_NORMALS = ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


@compiled
def normals_of(bits: np.ndarray) -> np.ndarray:
    """From uniform uint16."""
    normals = np.empty(len(bits), np.float32)
    for place in range(len(bits)):
        normals[place] = _NORMALS[bits[place]]
    return normals


@compiled
def find_contests(rates: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's likeliest label, and the rate that a label needs to run there.

    That is infinite where no other label could. ``rates`` is (label, pixel).
    """
    size = rates.shape[1]
    winners = np.zeros(size, np.uint8)
    firsts = np.zeros(size, np.float32)
    seconds = np.zeros(size, np.float32)
    for label in range(len(rates)):
        gain = gains[label]
        for pixel in range(size):
            rate = rates[label, pixel] * gain
            first = firsts[pixel]
            winners[pixel] = np.uint8(label) if rate > first else winners[pixel]
            seconds[pixel] = max(seconds[pixel], min(rate, first))
            firsts[pixel] = max(rate, first)
    for pixel in range(size):
        least = NEGLIGIBLE * firsts[pixel]
        firsts[pixel] = least if seconds[pixel] > least else np.float32(np.inf)
    return winners, firsts


@compiled
def race(
    label: int,
    rates: np.ndarray,
    gain: np.float32,
    least_rates: np.ndarray,
    times: np.ndarray,
    white: np.ndarray,
    scales: np.ndarray,
    lattices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
    winners: np.ndarray,
    best_speeds: np.ndarray,
) -> None:
    """Give ``label`` the pixels at which it is the fastest so far.

    ``white`` has a value for each pixel, then each blur's lattice, then one for each object and
    one for the whole image. ``scales`` are those of the pixels, the blurs, the whole and the
    objects. ``lattices`` is (blur + 1, 4): the first place in ``white``, the taps in depth, the
    height and the width. ``starts`` (axis, place, blur) and ``weights`` (axis, place, blur, tap)
    say what a pixel reads of them. ``objects`` is (depth, height, width).
    """
    depth, height, width = objects.shape
    stride = np.uint64(width + NUM_TAPS)
    lines = np.empty(NUM_LATTICES * stride, np.float32)
    of_objects = white[lattices[-1, 0] :]
    of_whole = scales[-2] * white[-1]
    flat_objects = objects.reshape(-1)
    starts_in_row, weights_in_row = starts[2].reshape(-1), weights[2].reshape(-1)
    # Unsigned places spare the checks for negative ones.
    for row in range(depth * height):
        first = np.uint64(row * width)
        num_running = 0
        for place in range(first, first + np.uint64(width)):
            num_running += rates[place] * gain > least_rates[place]
        if not num_running:
            continue
        plane, y = divmod(row, height)
        _blur_across_rows(plane, y, white, scales, lattices, starts, weights, lines, stride)
        for x in range(np.uint64(width)):
            pixel = first + x
            rate = rates[pixel] * gain
            if not rate > least_rates[pixel]:
                continue
            field = (
                of_whole + scales[0] * white[pixel] + scales[-1] * of_objects[flat_objects[pixel]]
            )
            field += _blur_along_row(np.uint64(x), starts_in_row, weights_in_row, lines, stride)
            speed = rate / _interpolated(times, field)
            is_faster = speed > best_speeds[pixel]
            winners[pixel] = np.uint8(label) if is_faster else winners[pixel]
            best_speeds[pixel] = speed if is_faster else best_speeds[pixel]


@inlined
def _blur_across_rows(
    plane: int,
    y: int,
    white: np.ndarray,
    scales: np.ndarray,
    lattices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    lines: np.ndarray,
    stride: np.uint64,
) -> None:
    for blur in range(NUM_LATTICES):
        height, width = lattices[blur, 2], np.uint64(lattices[blur, 3])
        line = np.uint64(blur) * stride
        for x in range(width):
            lines[line + x] = 0
        for deeper in range(lattices[blur, 1]):
            scale = scales[1 + blur] * weights[0, plane, blur, deeper]
            a, b = scale * weights[1, y, blur, 0], scale * weights[1, y, blur, 1]
            c, d = scale * weights[1, y, blur, 2], scale * weights[1, y, blur, 3]
            row = np.uint64((starts[0, plane, blur] + deeper) * height + starts[1, y, blur])
            first = np.uint64(lattices[blur, 0]) + row * width
            second, third, fourth = first + width, first + _TWO * width, first + _THREE * width
            for x in range(width):
                upper = a * white[first + x] + b * white[second + x]
                lines[line + x] += upper + c * white[third + x] + d * white[fourth + x]


@inlined
def _blur_along_row(
    x: np.uint64, starts: np.ndarray, weights: np.ndarray, lines: np.ndarray, stride: np.uint64
) -> np.float32:
    a = b = c = d = np.float32(0)
    for blur in range(np.uint64(NUM_LATTICES)):
        entry = x * np.uint64(NUM_LATTICES) + blur
        tap, start = entry * np.uint64(NUM_TAPS), blur * stride + np.uint64(starts[entry])
        a += weights[tap] * lines[start]
        b += weights[tap + _ONE] * lines[start + _ONE]
        c += weights[tap + _TWO] * lines[start + _TWO]
        d += weights[tap + _THREE] * lines[start + _THREE]
    return (a + b) + (c + d)


@inlined
def _interpolated(table: np.ndarray, normal: np.float32) -> np.float32:
    place = (min(max(normal, -_FARTHEST), _FARTHEST) + _FARTHEST) * _STEPS_PER_UNIT
    below = np.uint32(place)
    slope = table[below + np.uint32(1)] - table[below]
    return table[below] + (place - np.float32(below)) * slope
