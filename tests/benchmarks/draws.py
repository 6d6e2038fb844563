"""How honest the draws of label images are, beside a U-Net that gets DiscoField's CPU time.

Each job runs on one thread, in a process of its own, which shows its memory. Two run at once.
"""

import copy
import json
import subprocess
import sys
import time
import timeit
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt, label
from scipy.stats import gmean

from pyro_disco import DecisionTreeField, DiscoField
from pyro_disco.images.draws.noise import BLURS, SmoothNoise
from pyro_disco.images.measures.scores import NUM_DRAWS, report_on, score_image
from tests.benchmarks.data import data_folder
from tests.benchmarks.image_tasks import load_task
from tests.benchmarks.timing import megabytes
from tests.benchmarks.unet import train_unet, unet_probabilities

NAMES = ["membranes", "camvid", "nuclei", "cwfid", "wbc", "lidc"]
FOR_TREES = NAMES[:4]
OTHER_SITES = ["wbc-0", "wbc-1"]
INDEPENDENT = SmoothNoise((1.0,) + (0.0,) * (len(BLURS) - 1))
COLUMNS = ["accuracy", "brier", "cover", "image_cover", "crps", "edges", "pieces", "seconds"]


def figures(report):
    return {
        "accuracy": 100 * report.accuracy,
        "brier": report.brier,
        "cover": report.coverage.value,
        "image_cover": report.image_coverage.value,
        "num_areas": report.image_coverage.num_intervals,
        "crps": report.crps,
        "edges": report.edges,
        "pieces": report.pieces,
    }


def seconds_to_predict(predict, part):
    """The better of two runs, on test images side by side in 1024×1024."""
    rows, columns = (-(-1024 // size) for size in part.labels[0].shape)
    images = cycle(part.images)
    mosaic = np.vstack([np.hstack(list(islice(images, columns))) for _ in range(rows)])
    run = partial(predict, [mosaic[:1024, :1024]])
    with warnings.catch_warnings(action="ignore"):
        return min(timeit.repeat(run, timer=time.process_time, repeat=2, number=1))


def run_estimator(model, task, name):
    start = time.process_time()
    model.fit(*task.train)
    row = {"fit": time.process_time() - start, "gigabytes": megabytes("VmHWM") / 1024}
    row |= figures(model.evaluate(*task.test))
    row["seconds"] = seconds_to_predict(model.predict_proba, task.test)
    row["remarks"] = [
        f"fit {row['fit']:.0f} CPU s, {row['gigabytes']:.2f} GB",
        f"own validation: cover {model.validation_.coverage}, Brier {model.validation_.brier:.4f}",
    ]
    if isinstance(model, DiscoField):
        row["remarks"].append(f"encoder: {model.encoder_}; heads alone: {heads_alone(model, task)}")
    row["remarks"] += [corrections(model, task.test), f"normalises: {model.normalizes_}"]
    if name == "nuclei":
        row["remarks"] += [counts(model, task.test)]
    return row


def heads_alone(model, task):
    """The time that a model with ``encoder=None`` takes."""
    bare = copy.deepcopy(model)
    bare.marginals.encoder = None
    return f"{seconds_to_predict(bare.predict_proba, task.test):.2f} s"


def counts(model, part):
    """The truth is the mask's number of pieces, in which nuclei that touch are one."""
    measured = model.measure(part.images, "count", label=1)
    truths = np.array([label(mask == 1)[1] for mask in part.labels])
    cover = np.mean((measured.low <= truths) & (truths <= measured.high))
    return f"counts: cover {cover:.2f}, mean {measured.mean.mean():.1f} for {truths.mean():.1f}"


def corrections(model, part):
    """One stroke, of up to 36 pixels, in the largest wrong region of each image."""
    counts = []
    for image, truth in list(zip(part.images, part.labels, strict=True))[
        :: 1 + len(part.images) // 24
    ]:
        is_wrong = (model.predict(image) != truth) & (truth >= 0)
        depths = distance_transform_edt(is_wrong)
        centre = np.unravel_index(depths.argmax(), truth.shape)
        is_given = np.zeros_like(is_wrong)
        is_given[max(centre[0] - 1, 0) : centre[0] + 2, max(centre[1] - 6, 0) : centre[1] + 6] = (
            True
        )
        is_given &= truth == truth[centre]
        corrected = model.predict(image, np.where(is_given, truth.astype(int), -1))
        is_still_wrong = (corrected != truth) & (truth >= 0)
        mended = is_wrong & ~is_still_wrong & ~is_given
        counts.append([is_given.sum(), mended.sum(), (is_still_wrong & ~is_wrong).sum()])
    return "a stroke of {:.0f} pixels mends {:.0f} more, spoils {:.0f}".format(*np.mean(counts, 0))


def run_unet(task, seconds):
    network = train_unet(task.train.images, task.train.labels, seconds, seed=0)
    rng = np.random.default_rng(0)
    offsets = np.zeros((NUM_DRAWS, network.head.out_channels))
    findings = [
        score_image(probabilities, truth, INDEPENDENT.draws(probabilities, offsets, rng))
        for probabilities, truth in zip(
            unet_probabilities(network, task.test.images), task.test.labels, strict=True
        )
    ]
    classes = np.arange(network.head.out_channels)
    speed = seconds_to_predict(partial(unet_probabilities, network), task.test)
    return figures(report_on(findings, classes, len(findings))) | {"seconds": speed, "remarks": []}


def compile_loops(model, task):
    """On a tiny task with as many classes, so that compiling is not timed."""
    labels = np.arange(8 * 12 * 12).reshape(8, 12, 12) // 5 % (np.max(task.train.labels) + 1)
    with warnings.catch_warnings(action="ignore"):
        model.fit(np.random.default_rng(0).normal(labels), labels)


def run_job(kind, name):
    torch.set_num_threads(1)
    task = load_task(name, 0)
    if kind == "trees":
        compile_loops(DecisionTreeField(boosted_stages=1, progress=False), task)
        model = DecisionTreeField(random_state=0, progress=False)
        return {"DecisionTreeField": run_estimator(model, task, name)}
    compile_loops(DiscoField(num_steps=2, progress=False, encoder=None), task)
    ours = run_estimator(DiscoField(random_state=0, progress=False), task, name)
    if name in OTHER_SITES:
        return {"DiscoField": ours}
    return {"DiscoField": ours, "U-Net": run_unet(task, ours["fit"])}


def seconds_to_fit(name, num_cores):
    """Alone, since a busy neighbour slows a core."""
    task = load_task(name, 0)
    torch.set_num_threads(num_cores)
    compile_loops(DiscoField(num_steps=2, progress=False, encoder=None), task)
    start = time.perf_counter()
    DiscoField(random_state=0, progress=False).fit(*task.train)
    return time.perf_counter() - start


def in_a_process(job):
    rows = json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, "job", *job]))
    for method, row in rows.items():
        cells = "  ".join(f"{column} {row[column]:.4g}" for column in COLUMNS)
        print(f"{job[1]:<10}{method:<18}{cells}", *row["remarks"], sep="\n    ", flush=True)
    return {(method, job[1]): row for method, row in rows.items()}


def summarise(rows, names):
    for method in ("DiscoField", "DecisionTreeField"):
        pairs = [(rows[method, n], rows["U-Net", n]) for n in names if (method, n) in rows]
        if not pairs:
            continue
        covers, weights = zip(
            *((ours["image_cover"], ours["num_areas"]) for ours, _ in pairs), strict=True
        )
        print(f"{method}: whole-image cover, pooled {np.average(covers, weights=weights):.3f}")
        for column in ("brier", "crps", "seconds"):
            ratios = np.array([ours[column] / peer[column] for ours, peer in pairs])
            print(f"    {column} over the U-Net's: {ratios.round(3)}, mean {gmean(ratios):.3f}")


if __name__ == "__main__":
    data_folder("images")
    if sys.argv[1:2] == ["job"]:
        print(json.dumps(run_job(*sys.argv[2:])))
    else:
        names = sys.argv[1:] or NAMES + OTHER_SITES
        jobs = [("disco", name) for name in names] + [("trees", n) for n in names if n in FOR_TREES]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(in_a_process, jobs))
        rows = {key: row for rows in results for key, row in rows.items()}
        summarise(rows, [name for name in names if name in NAMES])
        gain = seconds_to_fit(names[0], 1) / seconds_to_fit(names[0], 2)
        print(f"A fit of {names[0]} on two cores is {gain:.2f} times as fast as on one")
