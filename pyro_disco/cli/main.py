"""The command line."""

import argparse
import io
import os
import re
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

EXPERIMENTS = {
    "toy": "toy",
    "hand-pose": "hands.experiment",
    "snakes": "images.snakes",
    "characters": "images.characters",
    "body-parts": "images.body_parts",
    "scenes": "images.scenes",
}


def main(arguments: Sequence[str] | None = None) -> None:
    # Threads that spin while they wait stall each other when another job shares the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a code page such as cp1252 has no γ or ↑
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="pyro-disco", description="DISCO Nets and Decision Tree Fields in Pyro."
    )
    parser.add_argument("--version", action="version", version=version("pyro-disco"))
    commands = parser.add_subparsers(dest="command", required=True)

    fit = _add_fit(commands)
    _add_predict(commands)
    _add_adapt(commands)

    demo = commands.add_parser("demo", help="complete handwritten digits with both methods")
    demo.add_argument(
        "--output", type=Path, default=Path("demo.png"), help="the figure (default: %(default)s)"
    )
    demo.add_argument(
        "--quick", action="store_true", help="use a tenth of the data and less training"
    )
    demo.set_defaults(run=_demo)

    reproduce = commands.add_parser("reproduce", help="run one of the two papers' experiments")
    reproduce.add_argument("name", choices=EXPERIMENTS)
    scale = reproduce.add_mutually_exclusive_group()
    scale.add_argument(
        "--quick",
        dest="scale",
        action="store_const",
        const="quick",
        help="a trial of under a minute",
    )
    scale.add_argument(
        "--long",
        dest="scale",
        action="store_const",
        const="long",
        help="hand-pose with more epochs and three seeds, in over an hour",
    )
    scale.add_argument(
        "--paper", dest="scale", action="store_const", const="paper", help="the full protocol"
    )
    reproduce.add_argument(
        "--data", type=Path, help="your copy of the data (default: PYRO_DISCO_DATA, or a stand-in)"
    )
    reproduce.add_argument(
        "--output", type=Path, help="the folder for figures and JSON (default: results/NAME)"
    )
    reproduce.set_defaults(run=_reproduce, scale="default")

    for command in (fit, demo, reproduce):
        command.add_argument("--seed", type=_seed, default=0, help="default: %(default)s")
    options = parser.parse_args(arguments)
    options.run(options, commands.choices[options.command])


def _add_pairs(command: argparse.ArgumentParser) -> None:
    command.add_argument("images", type=Path, help="a folder of images, or one file")
    command.add_argument(
        "masks", type=Path, help="their masks, named alike, as in a.tif, a_mask.png"
    )
    command.add_argument("-o", "--output", type=Path, required=True, help="the model file to write")
    _add_spacing(command)


def _add_spacing(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--spacing",
        action=_Spacing,
        nargs="+",
        metavar="STEP",
        help="for files without one: a number or one for each axis, and a unit, as in 2 um",
    )


def _add_groups(command: argparse.ArgumentParser) -> None:
    command.add_argument("--recursive", action="store_true", help="take sub-folders too")
    command.add_argument(
        "--groups",
        metavar="SOURCE",
        help="each file's plate, patient or day: the word folders for its first sub-folder, or a "
        "CSV file with the columns file and group",
    )


def _add_channels(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--channels",
        nargs="+",
        metavar="NAME",
        help="what these files call the model's channels, in the order of training",
    )


def _add_adapt(commands: argparse._SubParsersAction) -> None:
    adapt = commands.add_parser("adapt", help="suit a model to a new batch, from about five masks")
    adapt.add_argument("model", type=Path, help="a file from pyro-disco fit")
    _add_pairs(adapt)
    _add_channels(adapt)
    adapt.set_defaults(run=_on_folders)


def _add_fit(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    fit = commands.add_parser("fit", help="learn to label images from their masks")
    _add_pairs(fit)
    _add_groups(fit)
    fit.add_argument(
        "--method",
        choices=["disco-field", "trees", "probabilities"],
        default="disco-field",
        help="the last is for another tool's maps or masks as the images (default: %(default)s)",
    )
    fit.add_argument(
        "--ignore-label",
        type=_label,
        default=-1,
        metavar="N",
        help="the value of unlabelled pixels; 0 for strokes on black",
    )
    fit.add_argument(
        "--classes",
        type=_class,
        nargs="+",
        metavar="VALUE",
        help="the masks' classes, as in 0 255 or '#000000' '#ff0000', where those are in doubt",
    )
    fit.add_argument(
        "--objects", action="store_true", help="the masks number the objects; learn to part them"
    )
    fit.add_argument("--volumes", action="store_true", help="read a file's pages as one volume")
    fit.add_argument(
        "--encoder",
        default="auto",
        metavar="NAME",
        help="a pretrained backbone's name on the Hugging Face hub, its folder, or none; by "
        "default facebook/dinov2-small, which the first fit downloads",
    )
    fit.add_argument(
        "--normalize",
        action=argparse.BooleanOptionalAction,
        help="scale each image by its own percentiles (default: if held-out images gain by it)",
    )
    fit.set_defaults(run=_on_folders)
    return fit


def _add_predict(commands: argparse._SubParsersAction) -> None:
    predict = commands.add_parser("predict", help="label images, and measure areas and counts")
    predict.add_argument("model", type=Path, help="a file from pyro-disco fit")
    predict.add_argument("images", type=Path, help="a folder of images, or one file")
    predict.add_argument("-o", "--output", type=Path, required=True, help="the folder for masks")
    predict.add_argument(
        "--probabilities", action="store_true", help="write each class's probabilities too"
    )
    predict.add_argument(
        "--table", type=Path, help="a CSV file for areas and counts, with their 90%% intervals"
    )
    predict.add_argument(
        "--objects", type=Path, metavar="TABLE", help="a CSV file with a row for each object"
    )
    predict.add_argument(
        "--overlays", action="store_true", help="draw each image with its outlines and its doubt"
    )
    predict.add_argument("--totals", type=Path, help="a CSV file for their sums by well and in all")
    predict.add_argument(
        "--wells",
        metavar="SOURCE",
        help="each file's well: the word folders for the one that it lies in, or a CSV file with "
        "the columns file and well",
    )
    _add_groups(predict)
    _add_spacing(predict)
    _add_channels(predict)
    predict.set_defaults(run=_on_folders)


def _on_folders(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    command = import_module(f"pyro_disco.cli.{options.command}")
    try:
        status = command.run(options)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: interrupted.\n")
    if status:
        parser.exit(status)


def _label(text: str) -> int:
    text = text.lower().replace("#", "0x")
    return int(text, 16 if text.startswith("0x") else 10)


class _Spacing(argparse.Action):
    def __call__(self, parser: Any, options: Any, words: Any, flag: Any = None) -> None:
        parts = re.findall(r"[\d.]+(?:e-?\d+)?|[^\d.\s]+", " ".join(words))
        try:
            options.spacing = tuple(part if part.isalpha() else float(part) for part in parts)
        except ValueError:
            parser.error("--spacing takes numbers and then a unit, as in 0.65 um or 3 1 1 mm.")


def _class(text: str) -> int | list[int]:
    is_colour = re.fullmatch("(#|0x)[0-9a-f]{6}", text, re.IGNORECASE)
    return list(bytes.fromhex(text[-6:])) if is_colour else _label(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 to 2³¹ − 1.")
    return int(text)


def _demo(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if not options.output.parent.is_dir():
        parser.error(
            f"--output: the folder {options.output.parent} does not exist. Create it first."
        )

    from pyro_disco.experiments.demo import run_demo

    run_demo(options.output, options.seed, options.quick)


def _reproduce(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    folder = options.output or Path("results", options.name)
    start = time.perf_counter()
    if any(place.is_file() for place in (folder, *folder.parents)):
        parser.error(f"--output: {folder} is a file, or lies in one. Name a folder.")
    if options.scale == "long" and options.name != "hand-pose":
        parser.error(f"--long is only for hand-pose. For more of {options.name}, use --paper.")

    import pyro

    from pyro_disco.experiments.report import Report
    from pyro_disco.experiments.sources import DataError

    experiment = import_module(f"pyro_disco.experiments.{EXPERIMENTS[options.name]}")
    pyro.set_rng_seed(options.seed)
    try:
        experiment.run(
            Report(options.name, options.scale, options.seed, folder),
            options.data and options.data.expanduser(),
        )
    except DataError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(
        f"\nTook {time.perf_counter() - start:.0f} s. The figures and results.json are in {folder}."
    )
