"""Depth crops with their poses, prepared as in the paper."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.experiments.capsules import Camera
from pyro_disco.runtime.progress import progress_bar

CAMERA = Camera(480, 640, 588.03, 587.07)
HALF_CUBE = 150.0  # mm; the unit of the crops and the poses
SIDE = 128
POSE_SHAPE = (14, 3)
PALM = 13
BONES = [
    (0, 1),
    (2, 3),
    (4, 5),
    (6, 7),
    (8, 9),
    (9, 10),
    *((joint, PALM) for joint in (1, 3, 5, 7, 10, 11, 12)),
]


@dataclass(frozen=True)
class Frames:
    crops: Tensor  # (frame, SIDE, SIDE), from −1 to 1
    poses: Tensor  # (frame, 14, 3)
    centres: Tensor  # (frame, 3) of the cubes, in mm

    @classmethod
    def cut(cls, depths: Iterable[np.ndarray], joints: np.ndarray) -> "Frames":
        crops = np.empty((len(joints), SIDE, SIDE), np.float32)
        centres = np.empty((len(joints), 3), np.float32)
        for number, depth in enumerate(
            progress_bar(depths, "Preparing frames", total=len(joints), leave=False)
        ):
            centres[number] = centre_of_mass(depth, joints[number, PALM])
            crops[number] = crop(depth, centres[number])
        poses = ((joints - centres[:, None]) / HALF_CUBE).astype(np.float32)
        return cls(*map(torch.from_numpy, (crops, poses, centres)))

    def __getitem__(self, rows: Any) -> "Frames":
        return Frames(self.crops[rows], self.poses[rows], self.centres[rows])

    def __len__(self) -> int:
        return len(self.poses)


class Split(NamedTuple):
    train: Frames
    validation: Frames
    test: Frames
    description: str
    is_original: bool = False


def evenly(rows: np.ndarray, most: int | None) -> np.ndarray:
    return (
        rows
        if most is None or len(rows) <= most
        else rows[np.linspace(0, len(rows) - 1, most).astype(int)]
    )


def crop(depth: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The cube around ``centre``, by nearest neighbour.

    What has no reading lies on the far plane.
    """
    values = _look_up(depth, *_grid(centre))
    return np.where(values > 0, (values - centre[2]) / HALF_CUBE, 1).clip(-1, 1)


def centre_of_mass(depth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Of the readings in the cube around ``guess``."""
    columns, rows = _grid(guess)
    values = _look_up(depth, columns, rows)
    inside = np.nonzero((values > 0) & (abs(values - guess[2]) < HALF_CUBE))
    if not len(inside[0]):
        return guess
    return CAMERA.unproject(
        columns[inside[1]].mean(), rows[inside[0]].mean(), values[inside].mean()
    )


def place_in_crop(poses: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """(…, 2): the (column, row) of each joint."""
    first, last = np.array(_grid(centre))[:, [0, -1]].T
    return (CAMERA.project(poses * HALF_CUBE + centre) - first) / (last - first) * (SIDE - 1)


def _grid(centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1) * HALF_CUBE
    columns, rows = CAMERA.project(centre + steps[:, None] * [1, -1, 0]).T
    return columns, rows


def _look_up(depth: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    columns = np.rint(columns).astype(int)
    rows = np.rint(rows).astype(int)
    is_inside = np.outer(
        (rows >= 0) & (rows < CAMERA.height), (columns >= 0) & (columns < CAMERA.width)
    )
    return depth.take(rows, 0, mode="clip").take(columns, 1, mode="clip") * is_inside
