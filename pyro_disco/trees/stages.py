"""Boosted stages: unary trees whose energies the field starts from, and whose marginals later trees can test.

A stage is far more accurate on the images that it learned from than on new ones. Trees that learned from
those outputs would trust it blindly, so it is *cross-fitted*: each of several ensembles leaves one fold of
the images out and labels only that fold. New images get the ensembles' mean.
"""

import numpy as np
from scipy.special import softmax

from pyro_disco.ranks import Team
from pyro_disco.threads import thread_map
from pyro_disco.trees.boosting import Ensemble, Pixels, boost, join_ensembles
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.planes import Bank, box_averages
from pyro_disco.trees.tiles import subsample

NUM_FOLDS = 4
_MOST_IN_ONE_FOLD = 0.9
_TRAINING_PIXELS = 200_000
_HELD_OUT_PIXELS = 40_000
_PIXELS_AT_ONCE = 4096  # their part of the planes stays in the cache from tree to tree
_BAND_PIXELS, _STRIP_WIDTH = 2**16, 64


def _marginal_bank(features: FeatureTests, num_labels: int) -> Bank:
    """The planes that hold a stage's marginals, after those of the image."""
    radii = (0, 1, 4) if num_labels <= 16 else (0, 2)
    return Bank(
        features.banks()[-1][0].end, num_labels, radii, features.max_offset or 0, (0, 0, -1), mixes_channels=True
    )


def num_marginal_planes(features: FeatureTests, num_labels: int) -> int:
    bank = _marginal_bank(features, num_labels)
    return bank.end - bank.first_plane


def banks_after_a_stage(features: FeatureTests, num_labels: int) -> list[tuple[Bank, float]]:
    return [*features.banks(), (_marginal_bank(features, num_labels), 1.5)]


def fit_stage(
    data: Dataset, groups: np.ndarray, features: FeatureTests, is_first: bool, rng: np.random.Generator, team: Team
) -> Ensemble:
    """Fit a stage, and leave its held-out energies and marginals in ``data``."""
    banks = features.banks() if is_first else banks_after_a_stage(features, data.num_labels)
    num_folds = min(NUM_FOLDS, int(groups.max()) + 1)
    folds, is_target = groups % num_folds, data.is_target

    always_trained_on = np.isin(data.labels, _classes_of_one_fold(data, folds)) | (num_folds == 1)

    def fit_fold(task: tuple[int, np.random.Generator]) -> Ensemble:
        inside, own_rng = folds == task[0], task[1]
        train = _draw_pixels(data, is_target & (~inside | always_trained_on), _TRAINING_PIXELS, own_rng)
        held_out = _draw_pixels(data, is_target & inside, _HELD_OUT_PIXELS, own_rng)
        return boost(data.planes, train, held_out, banks, features.num_tests, own_rng)

    ensembles = team.map(fit_fold, enumerate(rng.spawn(num_folds)))
    for fold, ensemble in enumerate(ensembles):
        _set_energies(data, ensemble, np.flatnonzero((folds == fold) & ~data.is_given))
    _show_marginals(data, features)
    return join_ensembles(ensembles, 1 / num_folds)


def _classes_of_one_fold(data: Dataset, folds: np.ndarray) -> np.ndarray:
    """Holding these out would teach later steps that the stage never predicts them, which new images belie."""
    is_target = data.is_target
    cells = data.labels[is_target] * NUM_FOLDS + folds[is_target]
    counts = np.bincount(cells, minlength=data.num_labels * NUM_FOLDS).reshape(-1, NUM_FOLDS)
    return np.flatnonzero(counts.max(1) > _MOST_IN_ONE_FOLD * counts.sum(1))


def apply_stage(data: Dataset, stage: Ensemble, features: FeatureTests) -> None:
    _set_energies(data, stage, np.flatnonzero(~data.is_given))
    _show_marginals(data, features)


def _draw_pixels(data: Dataset, among: np.ndarray, count: int, rng: np.random.Generator) -> Pixels:
    pixels = subsample(np.flatnonzero(among), count, rng)
    return Pixels(data.sites(pixels), data.labels[pixels], data.num_labels)


def _set_energies(data: Dataset, ensemble: Ensemble, pixels: np.ndarray) -> None:
    pixels = _in_strips(data, pixels)

    def work(first: int) -> None:
        part = pixels[first : first + _PIXELS_AT_ONCE]
        energies = np.zeros((len(part), data.num_labels), np.float32)
        ensemble.add_energies(data.planes, data.sites(part), energies)
        data.base[part] = energies

    thread_map(work, range(0, len(pixels), _PIXELS_AT_ONCE))


def _in_strips(data: Dataset, pixels: np.ndarray) -> np.ndarray:
    """The same pixels, with consecutive ones close together. What a wide image's rows read would not fit the cache."""
    bands = np.split(pixels, range(_BAND_PIXELS, len(pixels), _BAND_PIXELS))
    return np.concatenate([band[np.argsort(data.sites(band)[:, -1] // _STRIP_WIDTH, kind="stable")] for band in bands])


def _show_marginals(data: Dataset, features: FeatureTests) -> None:
    bank = _marginal_bank(features, data.num_labels)

    def planes(image: int) -> np.ndarray:
        is_given = data.view(data.is_given, image)
        marginals = (data.view(data.labels, image)[..., None] == np.arange(data.num_labels)).astype(np.float32)
        marginals[~is_given] = softmax(-data.view(data.base, image)[~is_given], -1)
        return box_averages(marginals, bank.radii)

    data.fill_planes(slice(bank.first_plane, bank.end), planes)
