"""Write the tables."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.spacing import Spacing
from pyro_disco.images.measures.measurement import Measurement

FIGURES = ("area", "area_low", "area_high", "count", "count_low", "count_high")
SIZES = ("size", "size_low", "size_high", "unit")
COLUMNS = ("file", "page", "class", *FIGURES, "warning", "unlikeness", *SIZES)
_STARTS_OF_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


def class_names(code: LabelCode) -> list[Any]:
    if code.is_colour:
        return [f"#{colour:06x}" for colour in code.classes.tolist()]
    return code.reported.astype(int).tolist()


def figures(measurements: Sequence[Measurement]) -> list[list[Any]]:
    """For each class, the mean and the ends of each. What is withheld stays blank."""
    columns = []
    for one in measurements:
        columns.append([rounded(mean, 1) for mean in one.mean])
        columns += [list(map(rounded, ends)) for ends in (np.floor(one.low), np.ceil(one.high))]
    return list(map(list, zip(*columns, strict=True)))


def sizes(area: Measurement, spacing: Spacing | None) -> list[list[Any]]:
    """For each class, the cells under SIZES."""
    if spacing is None:
        return [[""] * len(SIZES)] * len(area.mean)
    by_class = spacing.pixel_size * np.column_stack([area.mean, area.low, area.high])
    return [[*map(as_figure, row), spacing.unit_of_size] for row in by_class.tolist()]


def as_figure(value: Any) -> Any:
    """A float keeps six digits."""
    if not isinstance(value, float):
        return value
    short = float(f"{value:.6g}")
    return "" if np.isnan(value) else int(short) if short.is_integer() else short


def rounded(value: float, digits: int | None = None) -> float | str:
    return "" if np.isnan(value) else round(float(value), digits)


def table_file(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """The byte order mark tells spreadsheets the encoding."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_as_cell(cell) for cell in row] for row in rows)])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as =1+1.png."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_STARTS_OF_FORMULAS)
    return f"'{value}" if is_formula else value
