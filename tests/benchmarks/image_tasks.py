"""The labelled image sets, as lists of images, labels and given labels."""

from typing import NamedTuple

import numpy as np

from pyro_disco import CategoryTests, FactorType, IntensityTests
from tests.benchmarks.data import data_folder

HIDDEN = 2
OCCLUSIONS_PER_CHARACTER = 5
BOX_SIDES = {"small": (5, 20), "large": (10, 40)}


class Part(NamedTuple):
    images: list
    labels: list
    given: list | None = None


class Task(NamedTuple):
    train: Part
    test: Part
    options: dict
    method: str = "mpm"


def load_task(name, seed):
    file, _, size = name.partition("-")
    data = np.load(data_folder("images") / f"{file}.npz")
    if file == "kanji":
        rng = np.random.default_rng(seed)
        characters = data["y_train"].repeat(OCCLUSIONS_PER_CHARACTER, 0)
        train = _occlude(
            characters, [_random_box(character, *BOX_SIDES[size], rng) for character in characters]
        )
        return Task(
            train, _occlude(data["y_test"], data[f"box_{size}_test"]), {"features": CategoryTests()}
        )
    if file == "snakes":
        pairs = [FactorType([(0, 0), step], 4, 15) for step in ((0, 1), (1, 0))]
        features = CategoryTests(max_offset=1, radii=[0], position=False, num_tests=200)
        options = {"factor_types": [FactorType([(0, 0)], 10, 25), *pairs], "features": features}
        return Task(_unpad(data, "train"), _unpad(data, "test"), options, "map")
    train, test = (_part(data, part, size) for part in ("train", "test"))
    return Task(train, test, {"features": IntensityTests()})


def _part(data, part, site):
    """``wbc-0`` is trained on site 0 and tested on site 1. Of several readers, each takes turns."""
    images, labels = data[f"x_{part}"], data[f"y_{part}"]
    if labels.ndim == 4:
        numbers = np.arange(len(labels))
        labels = labels[numbers, numbers % labels.shape[1]]
    if site:
        is_kept = (data[f"site_{part}"] == int(site)) == (part == "train")
        images, labels = images[is_kept], labels[is_kept]
    return Part(list(images), list(labels))


def _unpad(data, part):
    shapes = data[f"shape_{part}"]
    return Part(
        *(
            [
                a[:height, :width]
                for a, (height, width) in zip(data[f"{key}_{part}"], shapes, strict=True)
            ]
            for key in "xy"
        )
    )


def _random_box(character, shortest, longest, rng):
    """Centred on ink, like the boxes of the test set."""
    sides = rng.integers(shortest, longest + 1, 2)
    return *np.clip(
        rng.choice(np.argwhere(character == 1)) - sides // 2, 0, character.shape - sides
    ), *sides


def _occlude(characters, boxes):
    images = characters.copy()
    for image, (top, left, height, width) in zip(images, boxes, strict=True):
        image[top : top + height, left : left + width] = HIDDEN
    return Part(list(images), list(characters), list(np.where(images == HIDDEN, -1, images)))


def targets(part):
    """For each image, the pixels that are scored."""
    return [
        (labels >= 0) & (True if part.given is None else part.given[n] < 0)
        for n, labels in enumerate(part.labels)
    ]
