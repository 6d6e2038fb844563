"""The second table: areas and counts summed over each well, and over all the images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyro_disco.cli import outputs
from pyro_disco.images.measures.measurement import Measurement, rows_by_name
from pyro_disco.images.measures.report import LEVEL

COLUMNS = ("group", "well", "class", "images", *outputs.FIGURES, "warning")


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
            rows += [[*place, name, *blanks, f"{failed[0]} failed."] for name in classes]
            continue
        # (page, area and count, the draws and then their mean, class)
        draws = np.array([page for file in own for page in entries[file]["summands"]], float)
        remarks = list(doubts)
        if withheld := np.isnan(draws).any((1, 2, 3)).sum():
            remarks.append(f"{withheld} of its images are too unlike those of training.")
        figures = outputs.figures(
            [Measurement.of(sums[:-1], 0, LEVEL, sums[-1]) for sums in draws.sum(0)]
        )
        for name, cells in zip(classes, figures, strict=True):
            rows.append([*place, name, len(draws), *cells, " ".join(remarks)])
    return rows
