"""Draw a label image from its marginals and smooth noise, in blocks of pixels along a row.

Only blocks that hold a doubtful pixel need the noise.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import log_ndtr, ndtri

from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Vector, full, load, minimum, store, where, width_of

BLOCK = 16  # pixels
PERIOD = 3  # blocks, after which the weights of every lattice repeat
NUM_TAPS = 4  # of a blur, along each axis
NUM_LATTICES = 6

_LANES = width_of(BLOCK)
_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uint64)
_FARTHEST = np.float32(6)  # standard deviations
_DEGREE = 15  # which leaves errors under 1e-4
_NORMALS = ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


def _coefficients(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """In a normal over its farthest value, from the highest power down."""
    fit = Chebyshev.interpolate(lambda x: function(_FARTHEST * x), _DEGREE)
    return fit.convert(kind=Polynomial).coef[::-1].astype(np.float32)


# From a standard normal to Gumbel noise, and to the difference of two such.
GUMBEL = _coefficients(lambda normal: -np.log(-log_ndtr(normal)))
LOGISTIC = _coefficients(lambda normal: log_ndtr(normal) - log_ndtr(-normal))


@compiled
def normals_of(bits: np.ndarray) -> np.ndarray:
    """From uniform uint16."""
    normals = np.empty(len(bits), np.float32)
    for place in range(len(bits)):
        normals[place] = _NORMALS[bits[place]]
    return normals


@compiled
def find_contests(leads: np.ndarray, least_leads: np.ndarray, winners: np.ndarray) -> np.ndarray:
    """Whether each label runs against another in each block. One that has no rival wins it.

    ``leads`` (label, block) is a label's greatest log odds against a pixel's likeliest.
    """
    runs = np.empty(leads.shape, np.bool_)
    for block in range(leads.shape[1]):
        count = winner = 0
        for label in range(len(leads)):
            runs[label, block] = leads[label, block] > least_leads[label]
            count += runs[label, block]
            winner += label * runs[label, block]
        winner *= count == 1
        runs[winner, block] &= count > 1
        store(winners, block * BLOCK, full(np.float32(winner), _LANES))
    return runs


@compiled
def race(
    label: int,
    logits: np.ndarray,
    offset: np.float32,
    runs: np.ndarray,
    coefficients: np.ndarray,
    white: np.ndarray,
    scales: np.ndarray,
    lattices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    block_weights: np.ndarray,
    objects: np.ndarray,
    winners: np.ndarray,
    best: np.ndarray,
) -> None:
    """Give ``label`` the pixels at which its noisy logit beats the ``best`` so far.

    If ``best`` is empty, the logits are those against label 0. They, ``best`` and ``winners`` have
    rows of whole blocks. ``objects`` is (depth, height, width).

    ``white`` has a value for each pixel, then each blur's lattice, then one for each object and
    one for the whole image. ``scales`` are those of the pixels, the blurs, the whole and the
    objects. ``lattices`` is (blur + 1, 4): the first place in ``white``, the taps in depth, the
    height and the width. ``starts`` (axis, place, blur) and ``weights`` (axis, place, blur, tap)
    say what a row reads of them. ``spans`` (block, blur, 3) has the first value that a block reads
    of that, their number, and their first row of ``block_weights`` (row, pixel).
    """
    depth, height, width = objects.shape
    num_blocks = len(spans)
    stride = np.uint64(num_blocks * BLOCK + NUM_TAPS)
    lines = np.zeros(NUM_LATTICES * stride, np.float32)
    unblurred = np.zeros(num_blocks * BLOCK, np.float32)
    running = np.empty(num_blocks, np.int64)
    of_objects = white[lattices[-1, 0] :]
    flat_objects = objects.reshape(-1)
    of_whole, of_pixel, of_object = scales[-2] * white[-1], scales[0], scales[-1]
    for row in range(depth * height):
        count = 0
        for block in range(num_blocks):
            running[count] = block
            count += runs[row * num_blocks + block]
        if not count:
            continue
        plane, y = divmod(row, height)
        _blur_across_rows(plane, y, white, scales, lattices, starts, weights, lines, stride)
        first = np.uint64(row * width)
        for block in running[:count]:
            # Unsigned places spare the checks for negative ones.
            for x in range(np.uint64(block * BLOCK), np.uint64(min((block + 1) * BLOCK, width))):
                own = of_object * of_objects[flat_objects[first + x]]
                unblurred[x] = of_whole + of_pixel * white[first + x] + own
        for block in running[:count]:
            field = load(unblurred, block * BLOCK, _LANES)
            field = field + _blur_along_row(block, spans, block_weights, lines, stride)
            place = (row * num_blocks + block) * BLOCK
            score = load(logits, place, _LANES) + offset + _polynomial(coefficients, field)
            rival = load(best, place, _LANES) if len(best) else full(np.float32(0), _LANES)
            so_far = load(winners, place, _LANES)
            store(winners, place, where(rival < score, np.float32(label), so_far))
            if len(best):
                store(best, place, where(rival < score, score, rival))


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
    block: int, spans: np.ndarray, weights: np.ndarray, lines: np.ndarray, stride: np.uint64
) -> Vector:
    total = full(np.float32(0), _LANES)
    for blur in range(np.uint64(NUM_LATTICES)):
        start, row = blur * stride + spans[block, blur, 0], spans[block, blur, 2]
        part = full(np.float32(0), _LANES)
        for tap in range(spans[block, blur, 1]):
            of_tap = load(weights, (row + tap) * np.uint64(BLOCK), _LANES)
            part = part + lines[start + tap] * of_tap
        total = total + part
    return total


@inlined
def _polynomial(coefficients: np.ndarray, normals: Vector) -> Vector:
    one = full(np.float32(1), _LANES)
    x = minimum(normals * (np.float32(1) / _FARTHEST), one)
    x = where(x < np.float32(-1), np.float32(-1), x)
    square = x * x
    odd, even = one * coefficients[0], one * coefficients[1]  # two chains run side by side
    for power in range(2, _DEGREE, 2):
        odd = odd * square + coefficients[power]
        even = even * square + coefficients[power + 1]
    return odd * x + even
