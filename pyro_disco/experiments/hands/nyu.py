"""Read NYU Hand Pose (Tompson et al. 2014), from its first camera."""

from pathlib import Path

import numpy as np
from scipy.io import loadmat

from pyro_disco.experiments.hands.frames import CAMERA, Frames, Split, evenly
from pyro_disco.experiments.sources import DataError, read_image, reading

JOINTS = [0, 3, 6, 9, 12, 15, 18, 21, 24, 25, 27, 30, 31, 32]
EXPECTED = (
    "train/ and test/, each with joint_data.mat and depth_1_0000001.png, depth_1_0000002.png, …"
)
_VALIDATION_SHARE = 10_000 / 72_757


def read_nyu(folder: Path, sizes: tuple[int | None, ...]) -> Split:
    """At most ``sizes`` frames of each part.

    As in the paper, the validation frames are random training frames.
    """
    joints = {part: _read_joints(folder / part / "joint_data.mat") for part in ("train", "test")}
    order = np.random.default_rng(0).permutation(len(joints["train"]))
    validation, train = map(
        np.sort, np.split(order, [max(round(_VALIDATION_SHARE * len(order)), 1)])
    )
    parts = [("train", train), ("train", validation), ("test", np.arange(len(joints["test"])))]
    chosen = [(part, evenly(rows, most)) for (part, rows), most in zip(parts, sizes, strict=True)]
    train_frames, validation_frames, test_frames = (
        Frames.cut((_read_depth(folder / part, row) for row in rows), joints[part][rows])
        for part, rows in chosen
    )
    return Split(train_frames, validation_frames, test_frames, "NYU Hand Pose", is_original=True)


def _read_joints(path: Path) -> np.ndarray:
    with reading(path, "a MATLAB file with joint_xyz"):
        joints = loadmat(path)["joint_xyz"]
    if (
        joints.ndim != 4
        or joints.shape[2:] != (36, 3)
        or joints.shape[1] < 2
        or not (joints[0, ..., 2] > 0).all()
    ):
        raise DataError(
            f"{path} has joint_xyz of shape {joints.shape}. Expected (camera, frame, 36, 3), in "
            "mm, with two or more frames and positive depths."
        )
    return joints[0][:, JOINTS]


def _read_depth(folder: Path, frame: int) -> np.ndarray:
    path = folder / f"depth_1_{frame + 1:07d}.png"
    colours = read_image(path)
    if colours.shape[:2] != CAMERA[:2] or colours.ndim != 3 or colours.shape[2] < 3:
        raise DataError(
            f"{path} has shape {colours.shape}. Expected 640×480 RGB, with the depth as 256·green "
            "+ blue."
        )
    return 256 * colours[..., 1].astype(np.float32) + colours[..., 2]
