"""Decision Tree Fields against random forests.

Each fit runs in a process of its own, to measure its memory.
"""

import json
import subprocess
import sys
import time

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import accuracy_score, brier_score_loss, jaccard_score

from pyro_disco import DecisionTreeField
from tests.benchmarks.data import data_folder
from tests.benchmarks.image_tasks import load_task, targets
from tests.benchmarks.timing import megabytes

NAMES = ["snakes", "kanji-small", "kanji-large", "membranes", "camvid"]
NUM_SEEDS = 3
FOREST_PIXELS = 100_000


def scores(part, probabilities, predicted=None):
    truth = np.concatenate(
        [labels[mask] for labels, mask in zip(part.labels, targets(part), strict=True)]
    )
    predicted = probabilities.argmax(1) if predicted is None else predicted
    brier = brier_score_loss(
        truth, probabilities, labels=np.arange(probabilities.shape[1]), scale_by_half=False
    )
    return [
        100 * accuracy_score(truth, predicted),
        100 * jaccard_score(truth, predicted, average="macro"),
        brier,
    ]


def run_field(task, seed):
    start = time.perf_counter()
    dtf = DecisionTreeField(**task.options, random_state=seed, progress=False).fit(*task.train)
    seconds = time.perf_counter() - start
    gigabytes = megabytes("VmHWM") / 1024

    def scored(images):
        return np.concatenate(
            [image[mask] for image, mask in zip(images, targets(task.test), strict=True)]
        )

    predicted = (
        scored(dtf.predict(task.test.images, task.test.given, "map"))
        if task.method == "map"
        else None
    )
    probabilities = scored(dtf.predict_proba(task.test.images, task.test.given))
    return [*scores(task.test, probabilities, predicted), seconds, gigabytes]


def neighbourhood(image, mask, planes, probes):
    """Each pixel's planes at the ``probes`` (plane, row, column), and its position."""
    rows, columns = np.nonzero(mask)
    places = (
        np.clip(along[:, None] + probes[:, 1 + axis], 0, mask.shape[axis] - 1)
        for axis, along in enumerate((rows, columns))
    )
    return np.column_stack(
        [planes(np.atleast_3d(image))[*places, probes[:, 0]], rows, columns]
    ).astype(np.float32)


def run_forest(task, seed, same_channels):
    """On the raw pixels nearby; or on the field's planes, at the pixel and at offsets drawn as the
    field draws them.
    """
    rng = np.random.default_rng(seed)
    first = np.atleast_3d(task.train.images[0])
    features = task.options["features"].calibrate(
        [np.atleast_3d(image) for image in task.train.images]
    )
    if same_channels:
        bank = features.banks()[0][0]
        planes = features.planes
        drawn = bank.propose(200, (1, 2), rng)[:, [3, 1, 2]]
        probes = np.unique(np.vstack([drawn, [(plane, 0, 0) for plane in range(bank.end)]]), axis=0)
    else:
        steps = (-12, -6, -3, -1, 0, 1, 3, 6, 12) if min(first.shape[:2]) > 12 else range(-2, 3)
        planes = np.asarray
        probes = np.array(
            [
                (plane, down, across)
                for plane in range(first.shape[2])
                for down in steps
                for across in steps
            ]
        )
    masks = targets(task.train)
    share = FOREST_PIXELS / sum(mask.sum() for mask in masks)
    masks = [mask & (rng.random(mask.shape) < share) for mask in masks]
    x = np.vstack(
        [
            neighbourhood(image, mask, planes, probes)
            for image, mask in zip(task.train.images, masks, strict=True)
        ]
    )
    y = np.concatenate(
        [labels[mask] for labels, mask in zip(task.train.labels, masks, strict=True)]
    )
    forest = RandomForestClassifier(50, min_samples_leaf=2, n_jobs=-1, random_state=seed).fit(x, y)
    rows = [
        neighbourhood(image, mask, planes, probes)
        for image, mask in zip(task.test.images, targets(task.test), strict=True)
    ]
    return scores(
        task.test,
        np.vstack(
            [forest.predict_proba(np.vstack(rows[n : n + 20])) for n in range(0, len(rows), 20)]
        ),
    )


def report(name):
    DecisionTreeField(progress=False).fit(
        np.random.default_rng(0).random((8, 8)), np.eye(8)
    )  # compiles most loops
    command = [sys.executable, "-m", __spec__.name, name]
    runs = np.array(
        [json.loads(subprocess.check_output([*command, str(seed)])) for seed in range(NUM_SEEDS)]
    )
    task = load_task(name, 0)
    rows = {
        "field": runs.mean(0),
        "forest, raw pixels": run_forest(task, 0, False),
        "forest, the field's channels": run_forest(task, 0, True),
    }
    for method, (accuracy, iou, brier, *_) in rows.items():
        print(
            f"{name:<13}{method:<30}accuracy {accuracy:6.2f}  mean IoU {iou:5.1f}  Brier "
            f"{brier:.4f}"
        )
    seconds, gigabytes = runs[:, 3:].max(0)
    print(
        f"{'':<13}seeds {runs[:, 0].round(2)}; slowest fit {seconds:.0f} s, largest "
        f"{gigabytes:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    data_folder("images")
    if len(sys.argv) == 3 and sys.argv[2].isdigit():
        print(json.dumps(run_field(load_task(sys.argv[1], int(sys.argv[2])), int(sys.argv[2]))))
    else:
        for name in sys.argv[1:] or NAMES:
            report(name)
