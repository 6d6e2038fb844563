"""Objects that touch: their F1 beside peers, their counts, the table, and a huge image."""

import resource
import time
from functools import cache, partial

import numpy as np
from scipy import ndimage
from skimage.segmentation import find_boundaries, watershed

from pyro_disco import DiscoField
from pyro_disco.images.draws.calibration import calibrate
from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import ImageErrors
from pyro_disco.images.io.objects import with_seams
from pyro_disco.images.measures.measurement import summands
from pyro_disco.images.measures.scores import NUM_DRAWS
from pyro_disco.images.predictor import predict_each
from tests.benchmarks.data import data_folder
from tests.benchmarks.jobs import run_jobs, show
from tests.benchmarks.object_scores import (
    calibration_error,
    count_objects,
    matched_areas,
    object_f1,
)
from tests.benchmarks.recalibration import covered, total_covers
from tests.benchmarks.unet import train_unet, unet_probabilities

NUM_CALIBRATIONS = 20
_FEWEST_PIXELS = 4  # of a seed of the watershed


def load(name, part):
    data = np.load(data_folder("images") / f"{name}.npz")
    return data[f"x_{part}"], data[f"instances_{part}"].astype(np.int32)


@cache
def fitted(name):
    """The model, and the CPU time of its fit."""
    start = time.process_time()
    model = DiscoField(objects=True, random_state=0, progress=False).fit(*load(name, "train"))
    return model, time.process_time() - start


def ours(name):
    (model, seconds), (images, masks) = fitted(name), load(name, "test")
    predicted, truth = model.predict(images), count_objects(masks)
    show(name, {"seconds": seconds, "F1": object_f1(predicted, masks)})
    counts = model.measure(images, "count", label=1)
    total = counts.total()
    covers = total_covers(
        summands(counts)[0].T[..., None], truth[:, None], np.random.default_rng(0)
    )
    figures = {
        "error of the total": total.mean / truth.sum() - 1,
        "its width": (total.high - total.low) / truth.sum(),
        "cover": covered(counts.draws.T, truth).mean(),
        "width": np.median((counts.high - counts.low) / truth.clip(1)),
    }
    show("    counts", figures | covers)
    table = model.measure_objects(images)
    true = np.hstack(list(map(matched_areas, predicted, masks)))
    found = table.assign(true=true)[true > 0]
    figures = {
        "cover": found.true.between(found.area_low, found.area_high).mean(),
        "width": ((found.area_high - found.area_low) / found.true).median(),
        "error of the chances": calibration_error(table.chance.to_numpy(), true > 0),
    }
    show("    single objects", figures)


def recalibrated(name, num_labelled=15):
    """One fit has one bias, so totals are covered over calibrations on some of the test images."""
    images, masks = load(name, "test")
    marginals = [one.marginals for one in predict_each(fitted(name)[0], images)]
    fragments = list(map(Fragments.of, marginals))
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(NUM_CALIBRATIONS):
        labelled, new = np.split(rng.permutation(len(images)), [num_labelled])
        cases = [HeldOut(marginals[n], with_seams(masks[n]), masks[n]) for n in labelled]
        units = Units(labelled.tolist(), num_labelled)
        noise, _, shared, parting = calibrate(cases, units, np.arange(2), rng)
        errors = ImageErrors(2, shared)
        offsets = errors.offsets(errors.normals(NUM_DRAWS), np.zeros((NUM_DRAWS, 3)))
        draws = (
            Drawing(noise, parting).draws(marginals[n], offsets, rng, fragments[n]) for n in new
        )
        counts, truth = np.transpose(list(map(count_objects, draws))), count_objects(masks[new])
        summed = counts * errors.factors("count", NUM_DRAWS)[:, 1:]
        covers = total_covers(summed[..., None], truth[:, None], rng)
        rows.append(covers | {"images": covered(counts, truth).mean()})
    show("    recalibrated", {key: np.mean([row[key] for row in rows]) for key in rows[0]})


def peer(name):
    """The U-Net learns every object's rim as a third class, and a watershed grows the insides."""
    (images, masks), (new, truths) = load(name, "train"), load(name, "test")
    labels = [(mask > 0) * (1 + find_boundaries(mask, mode="inner")) for mask in masks]
    network = train_unet(images, labels, fitted(name)[1], seed=0)
    predicted = []
    for chances in unet_probabilities(network, new):
        seeds = ndimage.label(chances[..., 1] > 0.5)[0]
        seeds[np.bincount(seeds.ravel())[seeds] < _FEWEST_PIXELS] = 0
        predicted.append(watershed(-chances[..., 1], seeds, mask=chances[..., 0] < 0.5))
    error = count_objects(predicted).sum() / count_objects(truths).sum() - 1
    show("    the U-Net", {"F1": object_f1(predicted, truths), "error of the total": error})


def huge(name, sides=(1024, 2048, 4096)):
    """Mosaics of the test images. The peak of memory includes that of any fit in this process."""
    model, images = fitted(name)[0], load(name, "test")[0]
    images = images[images.max((1, 2)) > np.median(images.max((1, 2)))]  # of like exposure
    for side in sides:
        numbers = np.arange((side // 256) ** 2).reshape(side // 256, -1) % len(images)
        start = time.process_time()
        table = model.measure_objects(np.hstack(np.hstack(images[numbers])))
        figures = {
            "objects": len(table),
            "seconds a megapixel": (time.process_time() - start) / (side / 1024) ** 2,
            "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        }
        show(f"    {side} × {side}", figures)


JOBS = {
    "crowded": [partial(step, "crowded") for step in (ours, recalibrated, peer, huge)],
    "nuclei": [partial(ours, "nuclei"), partial(recalibrated, "nuclei", 12)],
}

if __name__ == "__main__":
    run_jobs(__spec__.name, JOBS)
