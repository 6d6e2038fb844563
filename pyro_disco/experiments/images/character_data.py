"""Black and white characters, and boxes that hide parts of them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pyro_disco.experiments.digits import load_split
from pyro_disco.experiments.images.labelled import Images, Labelled
from pyro_disco.experiments.sources import (
    DataError,
    describe,
    find_file,
    read_arrays,
    read_image,
    unrecognised,
)

HIDDEN = 2  # the third category of the input, beside paper and ink
BOX_SIDES = {"small": (5, 20), "large": (10, 40)}
_EXPECTED = "kanji.npz, or a folder of eight or more images that each show one character"
_USUAL_SIDE = 80
_LARGEST_SIDE = 128


class Characters(NamedTuple):
    train: Images  # 1 for ink
    test: Images
    description: str
    test_boxes: dict[str, np.ndarray] | None = (
        None  # (top, left, height, width), where the set has its own
    )

    def occluded(self, size: str, rng: np.random.Generator) -> tuple[Labelled, Labelled]:
        boxes = self.test_boxes[size] if self.test_boxes else random_boxes(self.test, size, rng)
        return occlude(self.train, random_boxes(self.train, size, rng)), occlude(self.test, boxes)


def find_characters(data: Path | None) -> Characters:
    if path := find_file(data, "images/kanji.npz"):
        return read_kanji(path)
    if data is None:
        train, test = load_split()
        return Characters(
            list(train[:300].ink.numpy()),
            list(test[:100].ink.numpy()),
            "scikit-learn's digits at 24×24",
        )
    kinds = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    # Names with a leading dot are the system's, such as macOS's ._ companions.
    paths = sorted(
        path for path in data.rglob("[!.]*") if path.suffix.lower() in kinds and path.is_file()
    )
    if len(paths) < 8:
        raise unrecognised(data, _EXPECTED)
    inks = [
        _read_ink(paths[number])
        for number in np.random.default_rng(0).permutation(len(paths))[:400]
    ]
    return Characters(
        inks[len(inks) // 4 :],
        inks[: len(inks) // 4],
        f"{len(inks)} characters from {data.resolve().name}",
    )


def read_kanji(path: Path) -> Characters:
    train, test, small, large = read_arrays(
        path, "y_train", "y_test", "box_small_test", "box_large_test"
    )
    if any(part.ndim != 3 or not np.isin(part, (0, 1)).all() for part in (train, test)):
        raise DataError(
            f"{path} holds other arrays. Expected y_train and y_test of shape (N, H, W), with 1 "
            "for ink."
        )
    return Characters(
        list(train),
        list(test),
        describe(path, "kanji.npz", "hand-entered kanji from Tomoe"),
        {"small": small, "large": large},
    )


def random_boxes(characters: Images, size: str, rng: np.random.Generator) -> np.ndarray:
    """Centred on ink, and shrunk in proportion for characters smaller than the paper's."""
    boxes = []
    for ink in characters:
        shortest, longest = np.ceil(
            np.array(BOX_SIDES[size]) * min(min(ink.shape) / _USUAL_SIDE, 1)
        ).astype(int)
        sides = rng.integers(shortest, longest + 1, 2)
        boxes.append(
            [*np.clip(rng.choice(np.argwhere(ink == 1)) - sides // 2, 0, ink.shape - sides), *sides]
        )
    return np.array(boxes)


def occlude(characters: Images, boxes: np.ndarray) -> Labelled:
    images = [ink.astype(np.int8) for ink in characters]
    for image, (top, left, height, width) in zip(images, boxes, strict=True):
        image[top : top + height, left : left + width] = HIDDEN
    return Labelled(images, characters, [np.where(image == HIDDEN, -1, image) for image in images])


def _read_ink(path: Path) -> np.ndarray:
    """Ink is what differs from the border: in opacity if that varies, and else in brightness."""
    pixels = read_image(path, "RGBA")
    values = pixels[..., 3] if np.ptp(pixels[..., 3]) > 127 else read_image(path, "F")
    step = -(-max(values.shape) // _LARGEST_SIDE)
    values = np.array(Image.fromarray(values.astype(np.float32)).reduce(step))
    is_bright = values > (values.min() + values.max()) / 2
    if not is_bright.any():
        raise DataError(f"{path} is blank. Expected {_EXPECTED}.")
    border = np.concatenate([is_bright[[0, -1]].ravel(), is_bright[:, [0, -1]].ravel()])
    return (is_bright != (border.mean() > 0.5)).astype(np.int8)
