"""Fit a DiscoField to a few strokes, from which a network has too little to learn.

Nothing can be held out of them, so the weights here are fixed. They were fitted to simulated
strokes on the training images of four public sets.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn.functional import interpolate

from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.images.draws.calibration import Calibration
from pyro_disco.images.draws.noise_fit import USUAL_NOISE
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.encoder.backbone import Backbone
from pyro_disco.segmentation.encoder.encoder import Encoder, digest_of
from pyro_disco.segmentation.encoder.feature_map import FeatureMap
from pyro_disco.segmentation.marginals import Marginals
from pyro_disco.segmentation.parts.base import Task
from pyro_disco.segmentation.parts.probe import Probe
from pyro_disco.segmentation.parts.trees import BoostedTrees
from pyro_disco.segmentation.scene import Scene, patch_by_patch
from pyro_disco.trees.training.one_tree import subsample
from pyro_disco.trees.training.strokes import UNCHECKED, learn_strokes

_CELLS_ACROSS = 45
_FINEST_CELL = 3.5  # pixels
_PIXELS_TO_LEARN = 4000
_FREEDOM = 0.006  # scikit-learn's C
_WEIGHT_OF_STROKES = 0.7
_WEIGHT_OF_TREES_VIEW = 0.6
_WEIGHTS_OF_SHARES = (0.9, 0.2)
_SAME_SHARES = 0.06
_LEAST_CHANCE = 0.03
_LEAST_SHARE = 0.01  # so that a rare class is not wiped out
_SHRINKAGE = 0.1

_last_encoder: dict[object, Encoder] = {}  # of the last round, by its backbone and images


def fit_to_strokes(
    task: Task, examples: TrainingSet, backbone: Backbone | None, rng: np.random.Generator
) -> tuple[Marginals, Calibration]:
    team = current_team()
    stage = learn_strokes(task.features, examples.shared, task.num_labels, rng)
    trees = team.gather(BoostedTrees(task.features, stage, task.num_labels))[0]
    if backbone is None:
        marginals = Marginals({"trees": trees}, Blend({"trees": 1.0}, (0.0,) * task.num_labels))
    else:
        encoder = _encoder_for(task, examples.shared, backbone).of_first_rank()
        painted = [example for example in examples.shared if (example.labels >= 0).any()]
        maps = [encoder(example.image) for example in painted]
        terms = _WEIGHT_OF_STROKES * _from_strokes(painted, maps, task.num_labels, rng)
        terms += _from_trees(painted, maps, trees)
        terms = team.gather(terms)[0]
        probe = Probe(trees, terms[:-1].astype(np.float32))
        blend = Blend({"probe": 1.0}, tuple(terms[-1].tolist()))
        marginals = Marginals({"probe": probe}, blend, encoder)
    return marginals, Calibration(USUAL_NOISE, UNCHECKED)


def _encoder_for(task: Task, examples: Sequence[Example], backbone: Backbone) -> Encoder:
    """A later round on the same images gets the same one, which remembers their features."""
    images = [example.image for example in examples]
    key = backbone, *map(digest_of, images)
    if (encoder := _last_encoder.get(key)) is None:
        sizes = _CELLS_ACROSS, _FINEST_CELL
        encoder = Encoder.fit(backbone, task.features.standardization, images, *sizes).remembering()
        _last_encoder.clear()
        _last_encoder[key] = encoder
    return encoder


def _from_strokes(
    painted: Sequence[Example], maps: Sequence[FeatureMap], count: int, rng: np.random.Generator
) -> np.ndarray:
    """(feature + 1, L): a logistic regression's slopes and intercepts, for equal classes."""
    rows = []
    labels = []
    for example, features in zip(painted, maps, strict=True):
        for index in range(count):
            most = 1 + _PIXELS_TO_LEARN // count // len(painted)
            pixels = subsample(np.flatnonzero(example.labels == index), most, rng)
            rows.append(features.at_pixels(np.unravel_index(pixels, example.labels.shape)))
            labels += [index] * len(pixels)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=_FREEDOM, class_weight="balanced").fit(np.vstack(rows), labels)
    terms = np.vstack([model.coef_.T, model.intercept_])
    return np.hstack([-terms, terms]) / 2 if count == 2 else terms


def _from_trees(
    painted: Sequence[Example], maps: Sequence[FeatureMap], trees: BoostedTrees
) -> np.ndarray:
    """(feature + 1, L): what the trees say of all the cells, as far as the features explain it.

    The intercepts also get the classes' shares of the images.
    """
    by_image = []
    for example, features in zip(painted, maps, strict=True):
        logits = patch_by_patch(trees.logits, Scene(example.image, example.given, example.patch))
        chances = torch.from_numpy(softmax(logits, -1)).movedim(-1, 0)[None]
        by_image.append(interpolate(chances, features.values.shape[:-1], mode="area")[0].flatten(1))
    by_cell = torch.cat(by_image, 1).T.numpy()
    rows = torch.cat([features.values.flatten(0, -2) for features in maps]).float().numpy()
    model = Ridge(_SHRINKAGE * len(rows)).fit(rows, np.log(by_cell + _LEAST_CHANCE))
    terms = _WEIGHT_OF_TREES_VIEW * np.vstack([model.coef_.T, model.intercept_])
    shares = by_cell.mean(0) + _LEAST_SHARE
    terms[-1] += _weight_of_shares(painted, shares) * np.log(shares)
    return terms


def _weight_of_shares(painted: Sequence[Example], shares: np.ndarray) -> float:
    """Most people paint the classes about equally. Lines right across an image have its shares,
    which the trees then know already.
    """
    labels = np.concatenate([example.labels[example.labels >= 0] for example in painted])
    from_painted = entropy(shares, np.bincount(labels, minlength=len(shares)))
    from_equal = entropy(shares, np.ones_like(shares))
    likeness = math.exp(-from_painted / (_SAME_SHARES * from_equal + 1e-9))
    return float(np.interp(likeness, (0, 1), _WEIGHTS_OF_SHARES))
