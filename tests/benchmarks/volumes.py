"""Volumes in physical units, beside a U-Net on slices, and on other grids than that of training."""

import tempfile
import time
from functools import cache, partial
from pathlib import Path

import nibabel
import numpy as np
from scipy.ndimage import zoom

from pyro_disco import DiscoField
from tests.benchmarks.data import data_folder
from tests.benchmarks.jobs import run_jobs, show
from tests.benchmarks.recalibration import conformal_score, covered, interval_score
from tests.benchmarks.unet import train_unet, unet_probabilities

STEPS = {"hearts": (10, 1.5, 1.5), "hippocampus": (1, 1, 1), "hippocampus, 3 mm": (1, 1, 3)}
OTHER_STEPS = [(0.7, 0.7, 0.7), (1, 1, 2)]


def resampled(volume, steps, order):
    """From 1 mm. It covers the same extent, so its steps are a little off."""
    shape = np.round(np.divide(volume.shape, steps))
    options = {"order": order, "mode": "nearest", "grid_mode": True}
    return zoom(volume, shape / volume.shape, **options), tuple(volume.shape / shape)


def load(name, part):
    data = np.load(data_folder("images") / f"{name.partition(',')[0]}.npz")
    sizes = data[f"depth_{part}"][:, None] if name == "hearts" else data[f"shape_{part}"]
    images, masks = (
        [one[*map(slice, size)] for one, size in zip(data[f"{key}_{part}"], sizes, strict=True)]
        for key in "xy"
    )
    if name != "hippocampus, 3 mm":
        return images, masks

    def in_threes(volume):
        return volume[..., : volume.shape[2] // 3 * 3].reshape(*volume.shape[:2], -1, 3)

    return [in_threes(one).mean(-1) for one in images], [in_threes(one)[..., 1] for one in masks]


@cache
def fitted(name):
    """The model, and the CPU time of its fit."""
    start = time.process_time()
    model = DiscoField(random_state=0, progress=False, spatial_dims=3)
    model.fit(*load(name, "train"), spacing=(*STEPS[name], "mm"))
    return model, time.process_time() - start


def peer_probabilities(name):
    """Its slices are the thickest. They are padded to one size, and each volume is standardised."""
    axis = int(np.argmax(STEPS[name]))
    (images, masks), (new, _) = (
        [[np.moveaxis(one, axis, 0) for one in column] for column in load(name, part)]
        for part in ("train", "test")
    )
    size = np.max([one.shape[1:] for one in images + new], 0)

    def slices(volume, fill):
        margins = [(0, 0), *((0, extra) for extra in size - volume.shape[1:])]
        return list(np.pad(volume, margins, constant_values=fill))

    def inputs(volume):
        return slices(((volume - volume.mean(dtype=float)) / volume.std(dtype=float)), 0)

    labels = [one for mask in masks for one in slices(mask.astype(int), -1)]
    network = train_unet([x for one in images for x in inputs(one)], labels, fitted(name)[1], 0)
    padded = (np.array(unet_probabilities(network, inputs(one))) for one in new)
    pairs = zip(padded, new, strict=True)
    return [np.moveaxis(chances[*map(slice, one.shape)], 0, axis) for chances, one in pairs]


def dice(probabilities, masks):
    """The mean over the volumes and the classes."""
    scores = []
    for chances, mask in zip(probabilities, masks, strict=True):
        for kind in range(1, chances.shape[-1]):
            found, true = chances.argmax(-1) == kind, mask == kind
            scores.append(2 * (found & true).sum() / (found.sum() + true.sum()))
    return np.mean(scores)


def true_areas(masks):
    return np.array([np.bincount(mask.ravel())[1:] for mask in masks])


def ours(name):
    (model, seconds), (images, masks) = fitted(name), load(name, "test")
    area, truth = model.measure(images), true_areas(masks)
    low, high = area.low[:, 1:], area.high[:, 1:]
    figures = {
        "seconds": seconds,
        "Dice": dice(model.predict_proba(images), masks),
        "cover": covered(area.draws[..., 1:].swapaxes(0, 1), truth).mean(),
        "width": np.median((high - low) / truth),
        "interval score": interval_score(low, high, truth),
    }
    show(name, figures)


def peer(name):
    """Each volume's conformal interval rests on all the other test volumes."""
    masks, probabilities = load(name, "test")[1], peer_probabilities(name)
    areas = np.array([chances.sum((0, 1, 2), float)[1:] for chances in probabilities])
    is_new = np.eye(len(masks), dtype=bool)
    scores = [conformal_score(areas, true_areas(masks), ~new, new) for new in is_new]
    show("    the U-Net", {"Dice": dice(probabilities, masks), "interval score": np.mean(scores)})


def other_grids(name):
    model, images = fitted(name)[0], load(name, "test")[0]

    def sizes(scans):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{number}.nii") for number in range(len(scans))]
            for path, (values, steps) in zip(paths, scans, strict=True):
                nibabel.save(nibabel.Nifti1Image(np.float32(values), np.diag([*steps, 1])), path)
            measured = model.measure(paths, "size")
        return measured.mean[:, 1:], np.median(measured.unlikeness)

    original, _ = sizes([(image, (1, 1, 1)) for image in images])
    for steps in OTHER_STEPS:
        found, unlikeness = sizes([resampled(np.float32(image), steps, 3) for image in images])
        changes = abs(found / original - 1)
        figures = {"mean change": changes.mean(), "greatest": changes.max()}
        show(f"    at {steps}", figures | {"unlikeness": unlikeness})


JOBS = {
    "hearts": [partial(ours, "hearts"), partial(peer, "hearts")],
    "hippocampus": [partial(step, "hippocampus") for step in (ours, peer, other_grids)],
    "thick": [partial(ours, "hippocampus, 3 mm")],
}

if __name__ == "__main__":
    run_jobs(__spec__.name, JOBS)
