"""Small data sets, written in their owners' formats."""

import numpy as np
from PIL import Image
from scipy.io import savemat

from pyro_disco.experiments.capsules import render
from pyro_disco.experiments.hands.frames import CAMERA
from pyro_disco.experiments.hands.rendered import _capsules, random_pose
from tests.trees.toys import blocks

NYU_JOINTS = [0, 3, 6, 9, 12, 15, 18, 21, 24, 25, 27, 30, 31, 32]


def write_nyu(folder, counts=(12, 4)):
    """Returns the test part's depths and poses."""
    rng = np.random.default_rng(0)
    for part, count in zip(("train", "test"), counts, strict=True):
        (folder / part).mkdir(parents=True)
        poses = np.stack([random_pose(rng) for _ in range(count)])
        joints = np.full((3, count, 36, 3), 5000.0)
        joints[0][:, NYU_JOINTS] = poses
        savemat(folder / part / "joint_data.mat", {"joint_xyz": joints})
        depths = [render(CAMERA, *_capsules(pose))[0].round() for pose in poses]
        for number, depth in enumerate(depths, 1):
            colours = np.dstack([depth * 0 + 9, depth // 256, depth % 256]).astype(np.uint8)
            Image.fromarray(colours).save(folder / part / f"depth_1_{number:07d}.png")
    return depths, poses


def write_stanford(folder, count=10):
    images, labels = blocks(count, 3, noise=10, side=16)
    labels[:, 0] = -1
    images = images.repeat(8, 1).repeat(8, 2)
    labels = labels.repeat(8, 1).repeat(8, 2)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for number, (image, truth) in enumerate(zip(images, labels, strict=True)):
        width = 128 - 9 * (number % 2)
        Image.fromarray(image[:, :width]).save(folder / "images" / f"{number:07d}.jpg")
        np.savetxt(
            folder / "labels" / f"{number:07d}.regions.txt", truth[:, :width], "%d", newline="\r\n"
        )
        np.savetxt(folder / "labels" / f"{number:07d}.layers.txt", truth[:, :width] * 0, "%d")
    return labels
