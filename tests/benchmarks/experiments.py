"""Intervals for totals and differences, on new batches, and with several readers."""

import time
from functools import cache, partial

import numpy as np
from scipy.ndimage import gaussian_filter, zoom

from pyro_disco import DiscoField
from pyro_disco.images.draws.calibration import Calibration
from pyro_disco.images.measures.scores import NUM_DRAWS, brier_scores
from pyro_disco.images.predictor import predict_each
from tests.benchmarks.data import data_folder
from tests.benchmarks.draws import seconds_to_predict
from tests.benchmarks.image_tasks import Part, load_task
from tests.benchmarks.jobs import run_jobs, show
from tests.benchmarks.recalibration import (
    Pool,
    covered,
    image_cover,
    over_calibrations,
    total_covers,
)
from tests.benchmarks.unet import train_unet, unet_probabilities

NUM_CALIBRATIONS = 40
NUM_ADAPTATIONS = 1
NUM_STEPS = dict.fromkeys(
    ["lidc", "wbc", "crowded", "camvid", "nuclei"], 500
)  # short, to save time
_MOST_NEW_IMAGES = 60
_OF_A_TRAINING_FILM = 62  # camvid's first test frames


@cache
def fitted(name):
    """The model, and the CPU time of its fit."""
    start = time.process_time()
    model = DiscoField(random_state=0, progress=False, num_steps=NUM_STEPS.get(name))
    model.fit(*load_task(name, 0).train)
    return model, time.process_time() - start


@cache
def peer(name):
    images, labels, _ = load_task(name, 0).train
    return partial(unet_probabilities, train_unet(images, labels, fitted(name)[1], seed=0))


def like_training(name):
    images, labels, _ = load_task(name, 0).test
    if name != "camvid":
        return images, labels
    data = np.load(data_folder("images") / "camvid.npz")
    own = slice(_OF_A_TRAINING_FILM)
    return [*data["x_val"], *images[own]], [*data["y_val"], *labels[own]]


def quarters(arrays):
    return [part for one in arrays for half in np.split(one, 2) for part in np.split(half, 2, 1)]


def totals(name, counts=(15, 60)):
    images, labels = like_training(name)
    model = fitted(name)[0]
    columns = list(map(np.atleast_3d, images)), model.predict_proba(images), labels
    peers = peer(name)(images)
    for count in counts:
        if count >= len(images):
            columns, peers = list(map(quarters, columns)), quarters(peers)
        show(
            f"{name} from {count}",
            over_calibrations(Pool(*columns), count, NUM_CALIBRATIONS, peers),
        )


def changed(name, change):
    images, labels, _ = load_task(name, 0).test
    if change == "new film":
        return images[_OF_A_TRAINING_FILM:], labels[_OF_A_TRAINING_FILM:]
    if change == "blurred":
        images = [gaussian_filter(one.astype(float), 2).round().astype(one.dtype) for one in images]
    if change == "half exposure":
        images = [one // 2 for one in images]
    if change == "twice the scale":
        enlarge = partial(zoom, zoom=2, mode="nearest", grid_mode=True)
        images = [enlarge(one, order=1) for one in quarters(images)[::4]]
        labels = [enlarge(one, order=0) for one in quarters(labels)[::4]]
    return images, labels


def figures_on(model, images, labels, rng):
    """And the predictions."""
    step = -(-len(images) // _MOST_NEW_IMAGES)
    images, labels = images[::step], labels[::step]
    predictions = list(predict_each(model, images))
    pool = Pool(
        [one.image for one in predictions], [one.probabilities for one in predictions], labels
    )
    kept = [n for n, one in enumerate(predictions) if not one.errors.is_too_unlike]
    draws = np.stack([pool.areas_of(n, predictions[n].draws(NUM_DRAWS)) for n in kept], 1)
    covers = total_covers(draws, pool.true_areas()[kept], rng)
    pairs = zip(pool.probabilities, labels, strict=True)
    return {
        "brier": np.hstack([brier_scores(p[y >= 0], y[y >= 0]) for p, y in pairs]).mean(),
        "unlikeness": np.median([one.errors.unlikeness for one in predictions]),
        "withheld": 1 - len(kept) / len(images),
        "images": image_cover(draws, pool.part(kept)),
        "totals of 10": covers["10"],
        "of all": covers["all"],
    }, pool


def new_batch(name, *changes):
    model = fitted(name)[0]
    earlier = Calibration(model._noise, model.validation_, model._errors)
    rng = np.random.default_rng(0)
    for change in changes:
        images, labels = changed(name, change)
        figures, pool = figures_on(model, images, labels, rng)
        show(f"{name}, {change}", figures)
        show("    recalibrated", over_calibrations(pool, 5, NUM_CALIBRATIONS, earlier=earlier))
        rows = []
        for _ in range(NUM_ADAPTATIONS):
            parts = np.split(rng.permutation(len(images)), [5])
            few, rest = (([images[n] for n in part], [labels[n] for n in part]) for part in parts)
            start = time.process_time()
            adapted = model.adapt(*few)
            seconds = time.process_time() - start
            rows.append(figures_on(adapted, *rest, rng)[0] | {"seconds": seconds})
        show("    adapted", {key: np.mean([row[key] for row in rows]) for key in rows[0]})


def energy_distance(draws, masks):
    """The generalised one, under 1 - IoU."""

    def distance(first, second):
        both = (first[:, None] & second).sum((-1, -2))
        either = (first[:, None] | second).sum((-1, -2))
        return np.mean((either - both) / either.clip(1))

    return 2 * distance(draws, masks) - distance(draws, draws) - distance(masks, masks)


def readers():
    data = np.load(data_folder("images") / "lidc.npz")
    images, masks = data["x_train"].repeat(4, 0), np.concatenate(data["y_train"])
    model = DiscoField(random_state=0, progress=False, num_steps=NUM_STEPS["lidc"])
    model.fit(images, masks)
    draws, truths = model.sample(data["x_test"], NUM_DRAWS) == 1, data["y_test"] == 1
    cover = covered(draws.sum((2, 3)).T[..., None], truths.sum((2, 3))).mean()
    distance = np.mean(list(map(energy_distance, draws[:, :16], truths)))
    show("lidc, four readers", {"cover": cover, "GED": distance})


def speed(name):
    model, test = fitted(name)[0], Part(*like_training(name))
    ours, theirs = (seconds_to_predict(run, test) for run in (model.predict_proba, peer(name)))
    measures = (partial(model.measure, quantity=quantity) for quantity in ("area", "count"))
    beyond = sum(seconds_to_predict(run, test) - ours for run in measures)
    show(f"{name}, area and count", {"seconds": beyond, "over the U-Net's": beyond / theirs})


JOBS = {
    "lidc": [partial(totals, "lidc")],
    "wbc": [partial(totals, "wbc"), partial(speed, "wbc")],
    "crowded": [partial(totals, "crowded"), partial(speed, "crowded")],
    "camvid": [partial(totals, "camvid"), partial(new_batch, "camvid", "new film")],
    "wbc-0": [partial(new_batch, "wbc-0", "other site")],
    "wbc-1": [partial(new_batch, "wbc-1", "other site")],
    "nuclei": [partial(new_batch, "nuclei", "blurred", "half exposure", "twice the scale")],
    "readers": [readers],
}

if __name__ == "__main__":
    run_jobs(__spec__.name, JOBS)
