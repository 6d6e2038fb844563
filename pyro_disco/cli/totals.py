"""The second table: areas and counts summed over each well, and over all the images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyro_disco.cli import outputs
from pyro_disco.images.io.spacing import Spacing
from pyro_disco.images.measures.measurement import Measurement, rows_by_name
from pyro_disco.images.measures.report import LEVEL

COLUMNS = ("group", "well", "class", "images", *outputs.FIGURES, "warning", *outputs.SIZES)


def rows_of_totals(
    places: Mapping[str, tuple[str, str]],
    entries: Mapping[str, dict[str, Any]],
    classes: list[Any],
    doubts: list[str],
) -> list[list[Any]]:
    """:param places: each file's group and well. The files that failed have no entry."""
    files = list(places)
    parts = rows_by_name(list(places.values())) | {("", ""): list(range(len(files)))}
    rows = []
    for place, numbers in parts.items():
        own = [files[number] for number in numbers]
        if failed := [file for file in own if file not in entries]:
            blanks = [""] * (1 + len(outputs.FIGURES))
            rows += [
                [*place, name, *blanks, f"{failed[0]} failed.", *blanks[: len(outputs.SIZES)]]
                for name in classes
            ]
            continue
        # (page, area and count, the draws and then their mean, class)
        draws = np.array([page for file in own for page in entries[file]["summands"]], float)
        remarks = list(doubts)
        if withheld := np.isnan(draws).any((1, 2, 3)).sum():
            remarks.append(f"{withheld} of its images are too unlike those of training.")
        figures = outputs.figures(list(map(_total, draws.swapaxes(0, 1))))
        sizes = _sizes(draws[:, 0], [one for file in own for one in entries[file]["spacings"]])
        for name, cells, size in zip(classes, figures, sizes, strict=True):
            rows.append([*place, name, len(draws), *cells, " ".join(remarks), *size])
    return rows


def _total(draws: np.ndarray) -> Measurement:
    sums = draws.sum(0)
    return Measurement.of(sums[:-1], 0, LEVEL, sums[-1])


def _sizes(areas: np.ndarray, stored: list[Any]) -> list[list[Any]]:
    """Blank unless every page has a spacing. They are summed in pixels of the first."""
    if not all(stored):
        return outputs.sizes(_total(areas), None)
    first, *_ = spacings = [Spacing(*one) for one in stored]
    weights = [one.in_unit(first.unit).pixel_size / first.pixel_size for one in spacings]
    return outputs.sizes(_total(areas * np.reshape(weights, (-1, 1, 1))), first)
