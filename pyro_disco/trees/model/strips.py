"""Run trees on every pixel of an image, a band of rows at a time."""

import math
from collections.abc import Callable

import numpy as np

from pyro_disco.images.data.patches import even_windows
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import PIXELS_IN_LANES, Strip
from pyro_disco.trees.model.pixel_table import PixelTable

_MOST_COLUMNS = 256  # the rows that a band reads then stay in the cache
_LEAST_SHARE = 0.6  # of the pixels; fewer are faster one by one


def suits_rows(table: PixelTable, is_wanted: np.ndarray) -> bool:
    """Offsets that depend on the depth differ within a row."""
    return table.planes.depth_plane is None and is_wanted.mean() > _LEAST_SHARE


def reach_of_tests(tests: np.ndarray) -> int:
    """How far from its member a probe reads, on any axis. ``tests`` is (*, column)."""
    probes = tests[..., :-1].reshape(-1, 2, tests.shape[-1] // 2)
    offsets = probes[..., 1:-1]
    return int(max(offsets.max(), -offsets.min()))


def fill_by_rows(
    results: np.ndarray,
    planes: np.ndarray,
    reach: int,
    pixels_at_once: int,
    of_rows: Callable[[Strip, np.ndarray], np.ndarray],
) -> None:
    """Fill contiguous ``results`` (*shape, k), from an image's planes (*shape, plane).

    :param of_rows: gives (row, column, k), or more of the last two, for some rows of a strip.
    """
    *shape, depth = results.shape
    by_row = results.reshape(-1, shape[-1], depth)
    for (columns,) in even_windows((shape[-1],), _MOST_COLUMNS):
        strip, rows = _cut(planes, columns, reach)
        _fill_strip(by_row[:, columns], strip, rows, pixels_at_once, of_rows)


def _fill_strip(
    results: np.ndarray,
    strip: Strip,
    rows: np.ndarray,
    pixels_at_once: int,
    of_rows: Callable[[Strip, np.ndarray], np.ndarray],
) -> None:
    _, num_columns, depth = results.shape
    step = math.ceil(pixels_at_once / max(num_columns, PIXELS_IN_LANES))

    def fill_band(first: int) -> None:
        band = slice(first, first + step)
        results[band] = of_rows(strip, rows[band])[:, :num_columns, :depth]

    thread_map(fill_band, range(0, len(rows), step))


def _cut(planes: np.ndarray, columns: slice, reach: int) -> tuple[Strip, np.ndarray]:
    """The strip, and the places of the image's own rows in its ``row_starts``."""
    *shape, num_planes = planes.shape
    halos = np.minimum(reach, np.array(shape) - 1)
    *row_halos, halo = halos.tolist()

    first = columns.start - halo
    last = columns.stop + halo + PIXELS_IN_LANES  # a row's last vector may overhang
    by_plane = np.moveaxis(planes, -1, 0).reshape(num_planes, -1, shape[-1])
    margins = max(-first, 0), max(last - shape[-1], 0)
    values = np.pad(by_plane[..., max(first, 0) : last], ((0, 0), (0, 0), margins), "edge")

    row_numbers = np.arange(values.shape[1]).reshape(shape[:-1])
    with_halos = np.pad(row_numbers, [(halo, halo) for halo in row_halos], "edge")
    places = np.arange(with_halos.size).reshape(with_halos.shape)
    inner = tuple(slice(halo, halo + size) for halo, size in zip(row_halos, shape, strict=False))
    strip = Strip(
        values=np.ascontiguousarray(values),
        row_starts=with_halos.ravel() * values.shape[2] + halo,
        row_strides=np.array(places.strides) // places.itemsize,
        halos=halos,
        num_columns=columns.stop - columns.start,
    )
    return strip, places[inner].ravel()
