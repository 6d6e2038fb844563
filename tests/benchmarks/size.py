"""A field that learns from more images than fit in memory, and labels a huge one.

Each part has its own process.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.ndimage import zoom

from pyro_disco import DecisionTreeField, load, save
from pyro_disco.images.data.patches import cut_into_patches
from pyro_disco.runtime.memory import memory_left
from pyro_disco.trees.model import prediction
from tests.benchmarks.timing import megabytes

COLOURS = np.indices((2, 2, 2)).reshape(3, 8).T.astype(np.float32)
NOISE = 2.5


def regions(seed, side):
    """Eight labels in irregular regions about 50 pixels wide."""
    fields = np.random.default_rng(seed).normal(size=(8, side // 64, side // 64)).astype(np.float32)
    return (
        np.argmax([zoom(field, 8, order=1) for field in fields], 0)
        .astype(np.uint8)
        .repeat(8, 0)
        .repeat(8, 1)
    )


def picture(seed, side):
    return COLOURS[regions(seed, side)] + NOISE * np.random.default_rng(seed).standard_normal(
        (side, side, 3), np.float32
    )


class Lazy:
    def __init__(self, make, count):
        self.make = make
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.make(1 + number, 1024)


def train(path):
    count = int(1.15 * memory_left() / picture(0, 1024).nbytes)
    save(
        DecisionTreeField(random_state=0, progress=False, memory_gb=2).fit(
            Lazy(picture, count), Lazy(regions, count)
        ),
        path,
    )
    gigabytes = count * picture(0, 1024).nbytes / 1e9
    return f"Fitting {count:,} images, {gigabytes:.0f} GB, with memory_gb=2"


def predict(_):
    """Few trees and sweeps save time.

    They change neither the planes, the graph nor the chains in memory.
    """
    images, labels = ([make(seed, 128) for seed in (1, 3, 4)] for make in (picture, regions))
    dtf = DecisionTreeField(boosted_stages=1, random_state=0, progress=False, classes=range(8))
    dtf.fit(images, labels)
    probabilities = dtf.predict_proba(picture(0, 4096), num_sweeps=10)
    accuracy = (dtf.classes_[probabilities.argmax(-1)] == regions(0, 4096)).mean()
    return f"Predicting 4096×4096 with {len(dtf.classes_)} labels: {accuracy:.1%} right"


def seams(path):
    """Smaller patches with the usual halo give more seams."""
    dtf = load(path)
    image = picture(0, 640)
    truth = regions(0, 640)
    is_inside = np.zeros((640, 640), bool)
    whole = dtf.predict_proba(image)
    dtf.random_state = 1
    again = dtf.predict_proba(image)
    prediction.LARGEST_WHOLE_IMAGE = 0
    prediction.PATCHES = {2: (320, prediction.PATCHES[2][1])}
    patched = dtf.predict_proba(image)
    for patch in cut_into_patches(truth.shape, 320, 0):
        is_inside[
            tuple(
                slice(part.start and part.start + 4, part.stop - 4 * (part.stop < 640))
                for part in patch.core
            )
        ] = True
    for name, probabilities in (("another seed", again), ("patches", patched)):
        distances = abs(probabilities - whole).sum(2)[~is_inside] / 2
        hits = (probabilities.argmax(2) == truth)[~is_inside]
        print(
            f"Within 4 pixels of a seam, {name}: total variation {distances.mean():.4f}, "
            f"{hits.mean():.1%} right"
        )
    return "Seams"


if __name__ == "__main__":
    if len(sys.argv) == 3:
        start = time.perf_counter()
        result = globals()[sys.argv[1]](sys.argv[2])
        print(
            f"{result}; {time.perf_counter() - start:.0f} s, peak "
            f"{megabytes('VmHWM') * 2**20 / 1e9:.2f} GB"
        )
    else:
        with tempfile.TemporaryDirectory() as folder:
            for part in ("train", "seams", "predict"):
                subprocess.run(
                    [sys.executable, "-m", __spec__.name, part, Path(folder, "field")], check=True
                )
