"""``pyro-disco predict``: from a model and a folder of images to masks and a table."""

import argparse
import os
import warnings
from collections import Counter
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pyro_disco.cli import outputs
from pyro_disco.cli.folders import comparable, list_images, masks_among, stem_of
from pyro_disco.cli.ledger import FOLDER, Ledger, Rows, Source, digest_of
from pyro_disco.cli.process import ranks_of_torchrun, tell, tell_of
from pyro_disco.images.estimator import ImageEstimator, predict_each, rename_channels
from pyro_disco.images.measures.quantities import areas_and_counts, enough_draws
from pyro_disco.images.measures.report import LEVEL
from pyro_disco.images.prediction import Prediction
from pyro_disco.runtime.files import is_same_file
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import Team
from pyro_disco.storage import load


def run(options: argparse.Namespace) -> int:
    with ranks_of_torchrun() as team, ExitStack() as stack:
        with team.failing_together():
            images = _find_images(options, is_told=team.rank == 0)
            model = _load_model(options)
            _check_outputs(options, list(images.values()))
            recipe = f"{digest_of(options.model)} {options.channels} {version('pyro-disco')}"
            ledger = Ledger(options.output, recipe)
            if team.rank == 0:
                stack.enter_context(ledger.locked())
                if options.table:
                    ledger.rows_to_keep(options.table, images.values())
        entries = _label_all(images, model, ledger, options, team)
        if team.rank > 0:  # torchrun would stop the first rank if another failed before it
            return 0
        print(f"{len(entries)} of {len(images)} files are labelled in {options.output}.")
        if options.table:
            _write_table(options.table, images, entries, model, ledger)
    failed = [path for name, path in images.items() if name not in entries]
    tell_of(failed, "These files failed:")
    return 1 if failed else 0


def _find_images(options: argparse.Namespace, is_told: bool) -> dict[str, Path]:
    """By their names from the folder that the user named."""

    def holds_results(folder: Path) -> bool:
        return (folder / FOLDER).exists() or is_same_file(folder, options.output)

    listing = list_images(
        options.images, lambda path: options.recursive and not holds_results(path)
    )
    masks = masks_among(listing.images)
    if is_told:
        folders = [folder for folder in listing.folders if not holds_results(folder)]
        results = [path for path in listing.folders if not is_same_file(path, options.output)]
        tell_of(list(filter(holds_results, results)), "These hold results, and are left out:")
        tell_of(folders, "These sub-folders are left out. --recursive labels them too:")
        tell_of(listing.others, "These are no image files, and are left out:")
        tell_of(masks, "These are named as masks, and are left out. To label one, name it alone:")
    root = options.images if options.images.is_dir() else options.images.parent
    left_out = set(masks)
    paths = [path for path in listing.images if path not in left_out]
    return {path.relative_to(root).as_posix(): path for path in paths}


def _load_model(options: argparse.Namespace) -> ImageEstimator:
    model = load(options.model)
    if not isinstance(model, ImageEstimator):
        raise ValueError(f"{options.model} labels no images. Make a model with pyro-disco fit.")
    model.progress = False
    if options.channels:
        rename_channels(model, options.channels)
    return model


def _check_outputs(options: argparse.Namespace, paths: list[Path]) -> None:
    if options.output.is_file():
        raise ValueError(f"{options.output} is a file. Name a folder for the masks.")
    if options.images.is_dir() and is_same_file(options.output, options.images):
        raise ValueError(f"{options.output} holds the images. Name another folder for the masks.")
    if options.table and any(is_same_file(options.table, path) for path in (options.model, *paths)):
        raise ValueError(f"{options.table} is one of the inputs. Name another file for the table.")


def _label_all(
    images: dict[str, Path],
    model: ImageEstimator,
    ledger: Ledger,
    options: argparse.Namespace,
    team: Team,
) -> dict[str, dict[str, Any]]:
    """The ledger's entries for the images that did not fail, from all ranks."""
    counts = Counter((path.parent, comparable(path)) for path in images.values())
    entries = {}
    names = team.share_of(list(images))
    for name in progress_bar(names, "Labelling", show=team.rank == 0, unit="file"):
        path = images[name]
        start = options.output / name
        if counts[path.parent, comparable(path)] == 1:  # else a.png and a.tif would share results
            start = start.with_name(stem_of(path))
        try:
            entries[name] = _label(Source.of(name, path), path, start, model, ledger, options)
        except Exception as error:  # a damaged file can make a decoder raise anything
            tell(f"{path} failed: {error}")
            continue
        if entries[name]["warning"]:
            tell(f"Warning: {name}: {entries[name]['warning']}")
    return {name: entry for share in team.gather(entries) for name, entry in share.items()}


def _label(
    source: Source,
    path: Path,
    start: Path,
    model: ImageEstimator,
    ledger: Ledger,
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Its entry in the ledger."""
    measures = options.table is not None
    keeps_probabilities = options.probabilities
    if entry := ledger.finished(source):
        if entry["has_probabilities"] >= keeps_probabilities and bool(entry["rows"]) >= measures:
            return entry
        keeps_probabilities |= entry["has_probabilities"]
    masks, probabilities, rows = [], [], []
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        for number, page in enumerate(predict_each(model, path), 1):
            masks.append(page.labels())
            probabilities += [page.probabilities] if keeps_probabilities else []
            rows += _rows(number, page) if measures else []
    files = outputs.mask_file(start, np.stack(masks), page.code, page.header)
    if keeps_probabilities:
        files |= outputs.probabilities_file(start, np.stack(probabilities), page.header)
    warning = " ".join(dict.fromkeys(str(found.message) for found in caught or ()))
    return ledger.write(
        source, files, has_probabilities=keeps_probabilities, rows=rows, warning=warning
    )


def _rows(number: int, page: Prediction) -> list[list[Any]]:
    """A row for each class."""
    rows = [[number, name] for name in outputs.class_names(page.code)]
    draws = page.draws(enough_draws(None, LEVEL))
    for measured in areas_and_counts(draws, page.has_class, len(rows), LEVEL):
        for row, mean, low, high in zip(
            rows, measured.mean, measured.low, measured.high, strict=True
        ):
            row += [round(float(mean), 1), int(low), int(high)]
    return rows


def _write_table(
    path: Path,
    images: dict[str, Path],
    entries: dict[str, dict[str, Any]],
    model: ImageEstimator,
    ledger: Ledger,
) -> None:
    """Doubts go into the table too, since it outlives the terminal."""
    report = model.validation_
    doubts = list(dict.fromkeys(filter(None, [report.doubt(), report.doubt(of_counts=True)])))
    rows_of = ledger.rows_to_keep(path, images.values())  # it may have been edited meanwhile
    for name, image in images.items():
        entry = entries.get(name)
        if entry is None and os.access(image, os.R_OK):  # an earlier run's rows may still hold
            entry = ledger.finished(Source.of(name, image))
        if entry is not None:
            warning = " ".join([entry["warning"], *doubts]).strip()
            cells = [[name, *row, warning] for row in entry["rows"]]
            rows_of[name] = Rows(str(image.resolve()), entry["source"][1], cells)
    data = outputs.table_file([row for rows in rows_of.values() for row in rows.cells])
    ledger.write_table(path, data, rows_of)
    print(f"Areas in pixels and counts, with their 90% intervals, are in {path}.")
    for doubt in doubts:
        tell(f"Warning: {doubt}")
