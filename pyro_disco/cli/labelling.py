"""Label and measure one file, and write its results."""

import argparse
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyro_disco.cli import image_files, outputs
from pyro_disco.cli.ledger import Ledger, Source
from pyro_disco.cli.overlays import overlay_of
from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.spacing import Spacing
from pyro_disco.images.measurer import unit_of_length
from pyro_disco.images.measures.measurement import Measurement, measurement_of, summands
from pyro_disco.images.measures.quantities import enough_draws
from pyro_disco.images.measures.report import LEVEL
from pyro_disco.images.measures.tallies import tallies_of
from pyro_disco.images.object_table import describe_objects
from pyro_disco.images.prediction import Prediction
from pyro_disco.images.predictor import predict_each
from pyro_disco.images.suggestions import doubts_of

_RESULTS = ("probabilities", "overlays", "table", "totals", "objects")  # beside the masks


def label_file(
    source: Source,
    path: Path,
    start: Path,
    group: str | None,
    model: ImageEstimator,
    ledger: Ledger,
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Its entry in the ledger."""
    wanted = {name for name in _RESULTS if getattr(options, name)}
    if entry := ledger.finished(source):
        if wanted <= set(entry["results"]) and entry["group"] == group:
            return entry
        wanted |= set(entry["results"])
    masks, probabilities, overlays = [], [], []
    found: dict[str, list[Any]] = defaultdict(list)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        for number, page in enumerate(predict_each(model, path, None, group, options.spacing), 1):
            masks.append(page.labels())
            probabilities += [page.probabilities] if "probabilities" in wanted else []
            overlays += [overlay_of(page)] if "overlays" in wanted else []
            found["unlikeness"].append(page.errors.unlikeness)
            found["doubts"].append(float(doubts_of(page.probabilities).mean()))
            unit = unit_of_length(model, [page.original])
            spacing = page.original.spacing and page.original.spacing.in_unit(unit)
            found["spacings"].append(spacing)
            if "objects" in wanted:
                columns = describe_objects(page, page.draws(enough_draws(None, LEVEL)), LEVEL, unit)
                rows = zip(*(column.tolist() for column in columns), strict=True)
                found["objects"] += [[number, *map(outputs.as_figure, row)] for row in rows]
            if wanted & {"table", "totals"}:
                measured = _areas_and_counts(page)
                found["rows"] += _rows_of_classes(number, page, measured, spacing)
            if "totals" in wanted:
                parts = (np.vstack(summands(one)) for one in measured)
                found["summands"].append([rows.round(2).tolist() for rows in parts])
    header = page.original.header
    if len(set(found["spacings"])) > 1:  # as the series of one file may have
        header = replace(header, stored_spacing=None)
    files = image_files.mask_file(start, np.stack(masks), page.code, header)
    if probabilities:
        files |= image_files.probabilities_file(start, np.stack(probabilities), header)
    if overlays:
        files |= image_files.overlay_file(start, np.stack(overlays), header)
    warning = " ".join(dict.fromkeys(str(one.message) for one in caught or ()))
    return ledger.write(
        source, files, results=sorted(wanted), group=group, warning=warning, **found
    )


def _areas_and_counts(page: Prediction) -> list[Measurement]:
    """From one pass over its draws."""
    tallies = tallies_of(
        page.draws(enough_draws(None, LEVEL)),
        None,
        len(page.code.reported),
        are_objects=page.code.are_objects,
    )
    drawn = {"area": tallies.areas_in(1)[:, 0], "count": tallies.pieces}
    measured = [page.measured(draws, quantity, slice(None)) for quantity, draws in drawn.items()]
    return [measurement_of([one], LEVEL, is_single=True) for one in measured]


def _rows_of_classes(
    number: int, page: Prediction, measured: list[Measurement], spacing: Spacing | None
) -> list[list[Any]]:
    """Without the file and the warning."""
    unlikeness = outputs.rounded(page.errors.unlikeness, 2)
    parts = (
        outputs.class_names(page.code),
        outputs.figures(measured),
        outputs.sizes(measured[0], spacing),
    )
    return [
        [number, name, *cells, unlikeness, *size] for name, cells, size in zip(*parts, strict=True)
    ]
