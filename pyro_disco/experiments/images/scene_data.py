"""Street scenes from CamVid, or the Stanford background set (Gould, Fulton and Koller 2009) in five
folds.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.model_selection import KFold

from pyro_disco.experiments.images.labelled import Labelled
from pyro_disco.experiments.sources import (
    DataError,
    describe,
    find_file,
    read_image,
    reading,
    unrecognised,
)

NUM_FOLDS = 5
_EXPECTED = (
    "camvid.npz, or the Stanford background set's folder, with images/NAME.jpg and "
    "labels/NAME.regions.txt"
)


class Scenes(NamedTuple):
    folds: list[tuple[Labelled, Labelled]]  # training and test images
    description: str
    is_stanford: bool


def find_scenes(data: Path | None, shrink: int) -> Scenes:
    """``shrink`` divides the sides of the Stanford images."""
    if path := find_file(data, "images/camvid.npz"):
        train = Labelled.read(path, "train")
        test = Labelled.read(path, "test")
        if train.images[0].shape[2:] != (3,):
            raise DataError(
                f"{path} has images of shape {train.images[0].shape}. Expected RGB, (H, W, 3)."
            )
        return Scenes(
            [(train, test)], describe(path, "camvid.npz", "CamVid's street scenes, reduced"), False
        )
    paths = (
        []
        if data is None
        else sorted(
            path for place in ("", "*/") for path in data.glob(f"{place}labels/[!.]*.regions.txt")
        )
    )
    if len(paths) < 2 * NUM_FOLDS:
        raise unrecognised(data, _EXPECTED)
    images, labels = zip(*(_read_scene(path, shrink) for path in paths), strict=True)
    scenes = Labelled(images, labels)
    splits = KFold(NUM_FOLDS, shuffle=True, random_state=0).split(paths)
    description = f"the Stanford background set, {len(paths)} images in five random folds"
    return Scenes(
        [(scenes.select(train), scenes.select(test)) for train, test in splits], description, True
    )


def _read_scene(path: Path, shrink: int) -> tuple[np.ndarray, np.ndarray]:
    image = read_image(
        path.parents[1] / "images" / path.name.replace(".regions.txt", ".jpg"), "RGB"
    )
    with reading(path, "a whole number for each pixel, and a line for each row"):
        labels = np.loadtxt(path, np.int16, encoding="utf-8-sig", ndmin=2).clip(min=-1)
    if labels.shape != image.shape[:2]:
        raise DataError(
            f"{path} has {labels.shape} labels for an image of {image.shape[:2]}. Expected one "
            "for each pixel."
        )
    labels = labels[shrink // 2 :: shrink, shrink // 2 :: shrink]
    return np.array(Image.fromarray(image).reduce(shrink))[
        : labels.shape[0], : labels.shape[1]
    ], labels
