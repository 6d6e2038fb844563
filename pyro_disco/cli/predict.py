"""``pyro-disco predict``: from a model and a folder of images to masks and a table."""

import argparse
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from pyro_disco.cli import outputs
from pyro_disco.cli.folders import comparable, list_images, stem_of, without_masks
from pyro_disco.cli.ledger import Ledger
from pyro_disco.cli.process import ranks_of_torchrun, tell
from pyro_disco.images.analysis import Analysis, analyse_file
from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.runtime.files import is_same_file
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.storage import load


def run(options: argparse.Namespace) -> int:
    paths = without_masks(list_images(options.images))
    model = load(options.model)
    if not isinstance(model, ImageEstimator):
        raise ValueError(f"{options.model} labels no images. Make a model with pyro-disco fit.")
    model.progress = False
    _check_outputs(options, paths)
    ledger = Ledger(options.output, options.model)
    if options.table:
        outputs.check_table(options.table)
    starts = _starts_of_names(paths, options.output)

    entries = {}
    with ranks_of_torchrun() as team:
        for path in progress_bar(team.own(paths), "Labelling", show=team.rank == 0, unit="file"):
            try:
                entries[path] = _label(path, starts[path], model, ledger, options)
            except Exception as error:  # a damaged file can make a decoder raise anything
                tell(f"{path} failed: {error}")
                continue
            if entries[path]["warning"]:
                tell(f"Warning: {path.name}: {entries[path]['warning']}")
        entries = {path: entry for own in team.gather(entries) for path, entry in own.items()}
    failed = [path for path in paths if path not in entries]
    if team.rank > 0:  # torchrun would stop the first rank if another failed before it
        return 0

    print(f"{len(entries)} of {len(paths)} files are labelled in {options.output}.")
    if options.table:
        _write_table(options.table, {path: entries.get(path) for path in paths}, model)
    if failed:
        tell("These files failed:\n" + "\n".join(f"  {path}" for path in failed))
    return 1 if failed else 0


def _check_outputs(options: argparse.Namespace, paths: list[Path]) -> None:
    if options.output.is_file():
        raise ValueError(f"{options.output} is a file. Name a folder for the masks.")
    if options.images.is_dir() and is_same_file(options.output, options.images):
        raise ValueError(f"{options.output} holds the images. Name another folder for the masks.")
    if options.table and any(is_same_file(options.table, own) for own in (options.model, *paths)):
        raise ValueError(f"{options.table} is one of the inputs. Name another file for the table.")


def _starts_of_names(paths: list[Path], folder: Path) -> dict[Path, Path]:
    """a.png and a.tif keep their extensions, since they would else share their outputs."""
    counts = Counter(map(comparable, paths))
    return {
        path: folder / (stem_of(path) if counts[comparable(path)] == 1 else path.name)
        for path in paths
    }


def _label(
    path: Path, start: Path, model: ImageEstimator, ledger: Ledger, options: argparse.Namespace
) -> dict[str, Any]:
    """Its entry in the ledger."""
    measures = options.table is not None
    keeps_probabilities = options.probabilities
    if entry := ledger.finished(path):
        if entry["has_probabilities"] >= keeps_probabilities and bool(entry["rows"]) >= measures:
            return entry
        keeps_probabilities |= entry["has_probabilities"]
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        pages = analyse_file(model, path, measures, keeps_probabilities)
    files = outputs.mask_file(start, np.stack([page.labels for page in pages]), model._code)
    if keeps_probabilities:
        files |= outputs.probabilities_file(start, np.array([own.probabilities for own in pages]))
    return ledger.write(
        path,
        files,
        has_probabilities=keeps_probabilities,
        rows=_rows(pages, outputs.class_names(model._code)),
        warning=" ".join(dict.fromkeys(str(own.message) for own in caught or ())),
    )


def _rows(pages: list[Analysis], classes: list[Any]) -> list[list[Any]]:
    rows = []
    for number, page in enumerate(pages, 1):
        for index, name in enumerate(classes if page.measurements else ()):
            row = [number, name]
            for own in page.measurements:
                row += [round(float(own.mean[index]), 1), int(own.low[index]), int(own.high[index])]
            rows.append(row)
    return rows


def _write_table(
    path: Path, entries: dict[Path, dict[str, Any] | None], model: ImageEstimator
) -> None:
    """Doubts go into the table too, since it outlives the terminal."""
    report = model.validation_
    doubts = list(dict.fromkeys(filter(None, [report.doubt(), report.doubt(of_counts=True)])))
    rows = []
    for image, entry in entries.items():
        if entry is not None:
            warning = " ".join([entry["warning"], *doubts]).strip()
            rows += [[image.name, *row, warning] for row in entry["rows"]]
    outputs.write_table(path, rows)
    print(f"Areas in pixels and counts, with their 90% intervals, are in {path}.")
    for doubt in doubts:
        tell(f"Warning: {doubt}")
