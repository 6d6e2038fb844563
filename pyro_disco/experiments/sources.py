"""Find and open the experiments' data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


class DataError(ValueError):
    """The data is missing, or is not what the experiment reads.

    The command line prints it without a traceback.
    """


def find_file(data: Path | None, relative: str) -> Path | None:
    """``data`` may be the file, its folder, or the root of the evaluation data, which is
    PYRO_DISCO_DATA by default.
    """
    if data is None:
        if not (root := os.environ.get("PYRO_DISCO_DATA")):
            return None
        if not Path(root).is_dir():
            raise DataError(
                f"PYRO_DISCO_DATA is {root}, which is no folder. Correct it, or unset it."
            )
        return Path(root, relative) if Path(root, relative).is_file() else None
    return next(
        (path for path in (data, data / Path(relative).name, data / relative) if path.is_file()),
        None,
    )


def describe(path: Path, usual_name: str, description: str) -> str:
    """A file under another name may hold anything, so it is known by that name."""
    return description if path.name == usual_name else path.name


def unrecognised(data: Path | None, expected: str) -> DataError:
    if data is None:
        return DataError(f"No data was found. Pass --data with {expected}.")
    problem = "does not hold this experiment's data" if data.exists() else "does not exist"
    return DataError(f"--data {data} {problem}. Expected {expected}.")


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each reader has error types of its own
        raise DataError(f"Cannot read {path} ({error}). Expected {expected}.") from error


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    with reading(path, f"an .npz file with the arrays {', '.join(names)}"), path.open("rb") as file:
        arrays = np.load(file)
        return [arrays[name] for name in names]


def read_image(path: Path, mode: str | None = None) -> np.ndarray:
    with reading(path, "an image"), Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        return np.array(upright.convert(mode) if mode else upright)
