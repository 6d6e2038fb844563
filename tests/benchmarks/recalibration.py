"""One fit has one bias, so a cover of totals is taken over many calibrations of frozen heads."""

from typing import NamedTuple

import numpy as np

from pyro_disco.images.adaptation import heeding, recalibrate
from pyro_disco.images.data.likeness import Likeness
from pyro_disco.images.data.patches import whole
from pyro_disco.images.data.training_set import Example
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import ImageErrors
from pyro_disco.images.measures.scores import NUM_DRAWS

_NUM_SETS = 100
_LEAST_SHARE = 0.01


class Pool(NamedTuple):
    """Images that the heads have not learned from."""

    images: list
    probabilities: list
    labels: list

    def part(self, numbers):
        return Pool(*([column[number] for number in numbers] for column in self))

    @property
    def classes(self):
        """One of two tells all."""
        count = self.probabilities[0].shape[-1]
        return range(int(count == 2), count)

    def true_areas(self):
        return np.array([[(mask == kind).sum() for kind in self.classes] for mask in self.labels])

    def expected_areas(self, probabilities):
        pairs = zip(probabilities, self.labels, strict=True)
        return np.array([chances[mask >= 0].sum(0)[self.classes] for chances, mask in pairs])

    def areas_of(self, number, draws):
        """(draw, class), among the labelled pixels."""
        hidden = np.where(self.labels[number] >= 0, 0, -1).astype(np.int16)
        shown = (draw | hidden for draw in draws)
        return [[np.count_nonzero(draw == kind) for kind in self.classes] for draw in shown]


def covered(draws, truth):
    """How far the truth's rank among the draws is in the central 90%. Ties count in part."""
    low = (draws < truth).sum(0) / (len(draws) + 1)
    high = ((draws <= truth).sum(0) + 1) / (len(draws) + 1)
    return (high.clip(0.05, 0.95) - low.clip(0.05, 0.95)) / (high - low)


def image_cover(draws, pool):
    """Of the areas that are neither nearly none of the image nor nearly all."""
    shares = draws.mean(0) / np.array([(mask >= 0).sum() for mask in pool.labels])[:, None]
    return covered(draws, pool.true_areas())[abs(shares - 0.5) < 0.5 - _LEAST_SHARE].mean()


def total_covers(draws, truth, rng):
    """From draws (draw, image, class)."""

    def of_weights(weights):
        orders = np.array([rng.permutation(weights) for _ in range(_NUM_SETS)])
        return covered(orders @ draws, orders @ truth).mean()

    places = np.arange(len(truth))
    half = len(truth) // 2
    covers = {str(size): of_weights(places < size) for size in (10, 50) if size < len(truth)}
    covers["all"] = covered(draws.sum(1), truth.sum(0)).mean()
    return covers | {"difference": of_weights((places < half) * 1 - (places >= len(truth) - half))}


def interval_score(low, high, truth):
    """The width of a 90% interval, and 20 times any miss."""
    return np.mean(high - low + 20 * (np.maximum(low - truth, 0) + np.maximum(truth - high, 0)))


def conformal_score(predicted, truth, labelled, new):
    """Of split-conformal intervals on the square root of the expected area."""
    roots = np.sqrt(predicted)
    errors = np.sort(abs(roots - np.sqrt(truth))[labelled], 0)
    reach = errors[min(int(np.ceil(0.9 * (len(errors) + 1))), len(errors)) - 1]
    low, high = np.maximum(roots[new] - reach, 0), roots[new] + reach
    return interval_score(low**2, high**2, truth[new])


def recalibrated_draws(labelled, new, rng, earlier):
    """(draw, image, class) areas of the new images, and the share that gets no interval."""
    examples = [
        Example(image, mask.astype(np.int16), np.full(mask.shape, -1), whole(mask.shape), None, n)
        for n, (image, _, mask) in enumerate(zip(*labelled, strict=True))
    ]
    count = labelled.probabilities[0].shape[-1]
    correction, calibration = recalibrate(examples, labelled.probabilities, np.arange(count), rng)
    calibration = heeding(calibration, earlier) if earlier else calibration
    likeness = Likeness.of(labelled.images, range(len(examples)))
    areas, withheld = [], []
    for number, (image, chances, _) in enumerate(zip(*new, strict=True)):
        errors = ImageErrors(count, calibration.errors, unlikeness=likeness.unlikeness(image))
        offsets = errors.offsets(errors.normals(NUM_DRAWS), rng.normal(size=(NUM_DRAWS, count)))
        draws = Drawing(calibration.noise).draws(correction.apply(chances), offsets, rng)
        areas.append(new.areas_of(number, draws))
        withheld.append(errors.is_too_unlike)
    return np.stack(areas, 1), np.mean(withheld)


def over_calibrations(pool, num_labelled, num_calibrations, peers=None, earlier=None):
    """Mean figures, each from other labelled images and for all the rest.

    With the ``earlier`` calibration each stands for an adapted model, and else for a fit.
    """
    rng = np.random.default_rng(num_labelled)
    truth = pool.true_areas()
    rows = []
    for _ in range(num_calibrations):
        labelled, new = np.split(rng.permutation(len(truth)), [num_labelled])
        draws, withheld = recalibrated_draws(pool.part(labelled), pool.part(new), rng, earlier)
        ordered = np.sort(draws, 0)
        row = total_covers(draws, truth[new], rng)
        row |= {"images": image_cover(draws, pool.part(new)), "withheld": withheld}
        row["score"] = interval_score(ordered[1], ordered[-2], truth[new])
        if peers is not None:
            row["peer's"] = conformal_score(pool.expected_areas(peers), truth, labelled, new)
        rows.append(row)
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}
