"""Stand-in data: depth images of a capsule hand."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from pyro_disco.experiments.capsules import render, sense
from pyro_disco.experiments.hands.frames import CAMERA, PALM, POSE_SHAPE, Frames, Split, evenly
from pyro_disco.experiments.sources import DataError, describe, read_arrays

_SECOND_PERSON = 2440  # the first frame of theirs
_BOUNDS = (0.7, 0.8)  # of the training, validation and test parts, as shares of a person's frames
_GAP_SHARE = 0.02  # is dropped after each bound, since neighbouring frames are near copies
_KINEMATIC_SIZES = (62_757, 10_000, 8_252)  # those of NYU Hand Pose

# In the palm's own frame, little finger first.
_KNUCKLES = np.array([[-32.0, 22, 0], [-11, 30, 0], [10, 33, 0], [31, 28, 0]])
_FINGER_LENGTHS = np.array([[32, 32], [38, 38], [42, 42], [39, 36]])
_THUMB_ROOT = np.array([48.0, -40, -8])
_WRIST = np.array([[-18.0, -70, 0], [18, -70, 0]])


def render_real_poses(path: Path, sizes: tuple[int | None, ...], rng: np.random.Generator) -> Split:
    (joints,) = read_arrays(path, "joints")
    if joints.shape[1:] != POSE_SHAPE or len(joints) < 20 or not (joints[..., 2] > 200).all():
        raise DataError(
            f"{path} has joints of shape {joints.shape}. Expected (20 or more frames, 14, 3), in "
            "mm."
        )
    train, validation, test = (
        render_frames(joints[evenly(rows, most)], rng)
        for rows, most in zip(split_by_time(len(joints)), sizes, strict=True)
    )
    source = describe(path, "nyu_test.npz", "NYU Hand Pose's test set")
    return Split(
        train, validation, test, f"rendered capsule hands, in the poses of {source}, split by time"
    )


def render_random_poses(sizes: tuple[int | None, ...], rng: np.random.Generator) -> Split:
    train, validation, test = (
        render_frames(np.stack([random_pose(rng) for _ in range(size or full)]), rng)
        for size, full in zip(sizes, _KINEMATIC_SIZES, strict=True)
    )
    return Split(
        train, validation, test, "rendered capsule hands, in random poses of a kinematic model"
    )


def split_by_time(num_frames: int) -> list[np.ndarray]:
    """The training, validation and test frames. Each part has a run of each person's."""
    people = [frames for frames in np.split(np.arange(num_frames), [_SECOND_PERSON]) if len(frames)]
    progress = np.concatenate([np.arange(len(frames)) / len(frames) for frames in people])
    spans = zip((-1, *_BOUNDS), (*_BOUNDS, 1 - _GAP_SHARE), strict=True)
    return [
        np.flatnonzero((progress >= first + _GAP_SHARE) & (progress < last))
        for first, last in spans
    ]


def render_frames(joints: np.ndarray, rng: np.random.Generator) -> Frames:
    depths = (sense(render(CAMERA, *_capsules(pose))[0], rng, drops_edges=True) for pose in joints)
    return Frames.cut(depths, joints)


def random_pose(rng: np.random.Generator) -> np.ndarray:
    """(14, 3). The fingers share a grip, and each has a bend of its own."""
    bends = (rng.uniform(-0.3, 1) + rng.normal(0, 0.35, 5)).clip(0, 1.2)
    joints = []
    for finger, (knuckle, (inner, outer)) in enumerate(
        zip(_KNUCKLES, _FINGER_LENGTHS, strict=True)
    ):
        spread = (1.5 - finger) * rng.uniform(0.03, 0.22)
        middle = knuckle + inner * _direction(spread, bends[finger])
        joints += [middle + outer * _direction(spread, 2.2 * bends[finger]), middle]
    middle = _THUMB_ROOT + 42 * _direction(bends[4] - 0.9, bends[4] / 2)
    joints += [
        middle + 28 * _direction(1.8 * bends[4] - 0.9, bends[4]),
        middle,
        _THUMB_ROOT,
        *_WRIST,
        np.zeros(3),
    ]
    turn = Rotation.from_euler("yxz", rng.normal(0, [0.7, 0.4, 0.4]))
    return rng.uniform(0.9, 1.1) * turn.apply(joints) + rng.normal([0, 0, 750], [70, 50, 50])


def _direction(spread: float, bend: float) -> np.ndarray:
    return np.array([-np.sin(spread) * np.cos(bend), np.cos(spread) * np.cos(bend), -np.sin(bend)])


def _capsules(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The knuckles are no labelled joints, so they are put between the palm and the fingers' middle
    joints.
    """
    palm = joints[PALM]
    wrist = joints[11:13]
    middles = joints[1:8:2]
    knuckles = 0.6 * middles + 0.4 * palm
    forwards = palm - wrist.mean(0)
    knuckles += 0.1 * forwards
    capsules = [
        *((tip, middle, 8.0) for tip, middle in zip(joints[0:8:2], middles, strict=True)),
        *((middle, knuckle, 9.5) for middle, knuckle in zip(middles, knuckles, strict=True)),
        *((knuckle, wrist[finger // 2], 14.0) for finger, knuckle in enumerate(knuckles)),
        (joints[8], joints[9], 9.5),
        (joints[9], joints[10], 11.0),
        (joints[10], wrist[1], 17.0),
        (joints[10], palm, 13.0),
        (palm, palm - 2.4 * forwards, 15.0),
        *((side, side - 1.5 * forwards, 18.0) for side in wrist),
    ]
    return np.array([capsule[:2] for capsule in capsules]), np.array(
        [capsule[2] for capsule in capsules]
    )
