"""``pyro-disco predict``: from a model and a folder of images to masks and tables."""

import argparse
import os
from collections import Counter
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.cli import outputs, totals
from pyro_disco.cli.folders import comparable, list_images, masks_among, name_within, stem_of
from pyro_disco.cli.labelling import label_file
from pyro_disco.cli.ledger import FOLDER, Ledger, Rows, Source, digest_of
from pyro_disco.cli.models import load_model
from pyro_disco.cli.naming import FOLDERS, names_of
from pyro_disco.cli.process import ranks_of_torchrun, tell, tell_of
from pyro_disco.images.adaptation import representatives
from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.spacing import read_spacings
from pyro_disco.images.measurer import (
    check_has_totals,
    doubt_of_groups,
    object_columns,
)
from pyro_disco.images.measures.scores import UNLIKE
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.files import is_same_file
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import Team

_SHARE_BY_CHANCE = 0.2  # of unlike files


class _Table(NamedTuple):
    """Of rows that each file has of its own."""

    path: Path
    columns: list[str]
    key: str  # of its rows in the ledger
    content: str


def run(options: argparse.Namespace) -> int:
    with ranks_of_torchrun() as team, ExitStack() as stack:
        with team.failing_together():
            images = _find_images(options, is_told=team.rank == 0)
            groups = names_of("group", options.groups, images)
            wells = names_of("well", options.wells, images)
            model = load_model(options.model, options.channels)
            model.progress = False
            _check_outputs(options, list(images.values()))
            if options.totals:
                check_has_totals(model)
            read_spacings(options.spacing, 1, model._expectations().num_axes)
            tables = _tables_of(options, model)
            reading = f"{options.channels} {options.spacing}"
            recipe = f"{digest_of(options.model)} {reading} {version('pyro-disco')}"
            ledger = Ledger(options.output, recipe)
            if team.rank == 0:
                stack.enter_context(ledger.locked())
                for table in tables:
                    ledger.rows_to_keep(table.path, table.columns, images.values())
                if options.totals:
                    ledger.check_totals(options.totals, images.values())
        entries = _label_all(images, groups, model, ledger, options, team)
        if team.rank > 0:  # torchrun would stop the first rank if another failed before it
            return 0
        print(f"{len(entries)} of {len(images)} files are labelled in {options.output}.")
        doubts = _doubts_of(model, bool(groups)) if tables or options.totals else []
        for table in tables:
            _write_table(table, images, entries, doubts, ledger)
        if options.totals:
            places = {name: (groups.get(name, ""), wells.get(name, "")) for name in images}
            rows = totals.rows_of_totals(places, entries, outputs.class_names(model._code), doubts)
            data = outputs.table_file(totals.COLUMNS, rows)
            ledger.write_totals(options.totals, data, images.values())
            print(f"Totals of areas and counts, with their 90% intervals, are in {options.totals}.")
        _suggest_images({name: entries[name] for name in images if name in entries})
    for doubt in doubts:
        tell(f"Warning: {doubt}")
    failed = [path for name, path in images.items() if name not in entries]
    tell_of(failed, "These files failed:")
    return 1 if failed else 0


def _tables_of(options: argparse.Namespace, model: ImageEstimator) -> list[_Table]:
    tables = []
    if options.table:
        tables.append(_Table(options.table, list(outputs.COLUMNS), "rows", "Areas and counts"))
    if options.objects:
        columns = ["file", "page", *object_columns(model), "warning"]
        tables.append(_Table(options.objects, columns, "objects", "The objects"))
    return tables


def _find_images(options: argparse.Namespace, is_told: bool) -> dict[str, Path]:
    """By their names from the folder that the user named."""

    def holds_results(folder: Path) -> bool:
        return (folder / FOLDER).exists() or is_same_file(folder, options.output)

    recursive = options.recursive or FOLDERS in (options.groups, options.wells)
    listing = list_images(options.images, lambda path: recursive and not holds_results(path))
    masks = masks_among(listing.images)
    if is_told:
        folders = [folder for folder in listing.folders if not holds_results(folder)]
        results = [path for path in listing.folders if not is_same_file(path, options.output)]
        tell_of(list(filter(holds_results, results)), "These hold results, and are left out:")
        tell_of(folders, "These sub-folders are left out. --recursive labels them too:")
        tell_of(listing.others, "These are no image files, and are left out:")
        tell_of(masks, "These are named as masks, and are left out. To label one, name it alone:")
    left_out = set(masks)
    paths = [path for path in listing.images if path not in left_out]
    return {name_within(options.images, path): path for path in paths}


def _check_outputs(options: argparse.Namespace, paths: list[Path]) -> None:
    if options.output.is_file():
        raise ValueError(f"{options.output} is a file. Name a folder for the masks.")
    if options.images.is_dir() and is_same_file(options.output, options.images):
        raise ValueError(f"{options.output} holds the images. Name another folder for the masks.")
    if options.wells and not options.totals:
        raise ValueError("--wells says what to sum. Name a file for the sums with --totals.")
    sources = [Path(source) for source in (options.groups, options.wells) if source]
    tables = [table for table in (options.table, options.totals, options.objects) if table]
    for table in tables:
        if any(is_same_file(table, path) for path in (options.model, *sources, *paths)):
            raise ValueError(f"{table} is one of the inputs. Name another file for the table.")
    if len({table.resolve() for table in tables}) < len(tables):
        raise ValueError("Two of --table, --totals and --objects name one file. Give each its own.")


def _label_all(
    images: dict[str, Path],
    groups: dict[str, str],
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
            source = Source.of(name, path)
            entries[name] = label_file(
                source, path, start, groups.get(name), model, ledger, options
            )
        except Exception as error:  # a damaged file can make a decoder raise anything
            tell(f"{path} failed: {error}")
            continue
        if entries[name]["warning"]:
            tell(f"Warning: {name}: {entries[name]['warning']}")
    return {name: entry for share in team.gather(entries) for name, entry in share.items()}


def _doubts_of(model: ImageEstimator, has_groups: bool) -> list[str]:
    """They go into the tables too, since those outlive the terminal."""
    report = model.validation_
    doubts = [report.doubt(), report.doubt(of_counts=True), doubt_of_groups(model) * has_groups]
    return list(dict.fromkeys(filter(None, doubts)))


def _suggest_images(entries: dict[str, dict[str, Any]]) -> None:
    unlike = [
        name for name, entry in entries.items() if any(one > UNLIKE for one in entry["unlikeness"])
    ]
    if len(unlike) > max(_SHARE_BY_CHANCE * len(entries), 1):
        doubts = [np.mean(entry["doubts"]) for entry in entries.values()]
        chosen = [list(entries)[number] for number in representatives(doubts, 5, new_rng(0))]
        print(
            f"{len(unlike)} files are unlike those of training, so their intervals are wide. For "
            f"narrow ones, label {', '.join(chosen)}, and pass them to pyro-disco adapt."
        )


def _write_table(
    table: _Table,
    images: dict[str, Path],
    entries: dict[str, dict[str, Any]],
    doubts: list[str],
    ledger: Ledger,
) -> None:
    rows_of = ledger.rows_to_keep(
        table.path, table.columns, images.values()
    )  # it may have been edited meanwhile
    for name, image in images.items():
        entry = entries.get(name)
        if entry is None and os.access(image, os.R_OK):  # an earlier run's rows may still hold
            entry = ledger.finished(Source.of(name, image))
        if entry is not None and table.key in entry:
            warning = " ".join([entry["warning"], *doubts]).strip()
            place = table.columns.index("warning") - 1
            cells = [[name, *row[:place], warning, *row[place:]] for row in entry[table.key]]
            rows_of[name] = Rows(str(image.resolve()), entry["source"][1], cells)
    data = outputs.table_file(
        table.columns, [row for rows in rows_of.values() for row in rows.cells]
    )
    ledger.write_table(table.path, table.columns, data, rows_of)
    print(f"{table.content}, with their 90% intervals, are in {table.path}.")
