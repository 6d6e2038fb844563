"""Snakes: ten cells numbered from head to tail, each coloured by the direction to the next."""

from pathlib import Path

import numpy as np

from pyro_disco.experiments.images.labelled import Labelled
from pyro_disco.experiments.sources import read_arrays

LENGTH = 10
STEPS = np.array([(-1, 0), (1, 0), (0, 1), (0, -1)])  # of the colours 1 to 4; 0 is the background


def generate_snakes(count: int, rng: np.random.Generator) -> Labelled:
    images, labels = zip(*(_draw_snake(rng) for _ in range(count)), strict=True)
    return Labelled(images, labels)


def read_snakes(path: Path, part: str) -> Labelled:
    padded = Labelled.read(path, part)
    (shapes,) = read_arrays(path, f"shape_{part}")
    images, labels = (
        [array[:height, :width] for array, (height, width) in zip(arrays, shapes, strict=True)]
        for arrays in (padded.images, padded.labels)
    )
    return Labelled(images, labels)


def _draw_snake(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    while True:
        directions = rng.integers(len(STEPS), size=LENGTH)
        cells = STEPS[directions].cumsum(0) - STEPS[directions]
        points_back = not STEPS[directions[-2:]].sum(0).any()
        if len(set(map(tuple, cells.tolist()))) == LENGTH and not points_back:
            break
    cells += 1 - cells.min(0)
    image, labels = np.zeros((2, *cells.max(0) + 2), np.int8)
    image[*cells.T] = directions + 1
    labels[*cells.T] = np.arange(1, LENGTH + 1)
    return image, labels
