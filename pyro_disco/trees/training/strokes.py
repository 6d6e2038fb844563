"""Learn from a few strokes, quickly.

Strokes are too few and too alike to hold any out, so nothing is tuned on them. Random trees and a
linear model, which err differently, vote on filters at the pixel itself. Both become trees of ours.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from pyro_disco.images.data.training_set import Example
from pyro_disco.images.measures.report import empty_report
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Ensemble, Stage, join_stages, set_energies
from pyro_disco.trees.training.one_tree import subsample

UNCHECKED = empty_report("Strokes are too few for that. Use evaluate() on fully labelled images.")

_MOST_IMAGES = 7
_LARGEST_SHARE = 0.1
_MOST_LABELS = 100_000
_PIXELS_TO_LEARN = 4000
_PIXELS_TO_SURVEY = 20_000
_NUM_TREES = 50
_FEATURES_PER_NODE = 0.25
_WEIGHT_OF_TREES = 2.4
_WEIGHT_OF_LINEAR = 0.32
_LINEAR_FREEDOM = 0.1  # scikit-learn's C
_NUM_STEPS = 32  # of the staircase that stands for a linear term; a power of two
_SHIFT_ROUNDS = 3


def are_strokes(examples: Sequence[Example]) -> bool:
    """Few labels, on a small share of a few images."""
    counts = np.array([np.count_nonzero(example.labels >= 0) for example in examples])
    num_pixels = sum(
        example.labels.size for example, count in zip(examples, counts, strict=True) if count
    )
    is_few = counts.sum() <= min(_LARGEST_SHARE * num_pixels, _MOST_LABELS)
    return bool(is_few and np.count_nonzero(counts) <= _MOST_IMAGES)


def learn_strokes(
    features: IntensityTests, examples: Sequence[Example], num_labels: int, rng: np.random.Generator
) -> Stage:
    labelled = [example for example in examples if (example.labels >= 0).any()]
    table = PixelTable.of_examples(features, labelled, num_labels)
    by_class = [
        np.flatnonzero(table.is_target & (table.labels == index)) for index in range(num_labels)
    ]
    if not all(map(len, by_class)):
        raise ValueError("A class is painted only where the image has no data. Paint it elsewhere.")
    pixels = np.concatenate(
        [subsample(of_class, 1 + _PIXELS_TO_LEARN // num_labels, rng) for of_class in by_class]
    )
    values = table.planes.values[:, pixels].T.astype(np.float32)
    labels = table.labels[pixels]
    surveyed = subsample(np.flatnonzero(~table.is_given), _PIXELS_TO_SURVEY, rng)
    everywhere = table.planes.values[:, surveyed].T.astype(np.float32)

    num_axes = features.num_axes
    trees = _random_trees(values, labels, num_axes, int(rng.integers(2**31)))
    stage = join_stages(trees + _linear_terms(values, labels, everywhere, num_axes))

    is_surveyed = np.zeros(len(table.labels), bool)
    is_surveyed[surveyed] = True
    set_energies(table, stage, is_surveyed)
    shift = _shift_towards_image(table.boosted[surveyed], np.bincount(labels) / len(labels))
    constant = _tree(np.zeros(1), np.zeros(1), np.zeros(1), shift[None], num_axes)
    return join_stages([stage, constant])


def _random_trees(values: np.ndarray, labels: np.ndarray, num_axes: int, seed: int) -> list[Stage]:
    from sklearn.ensemble import ExtraTreesClassifier  # it takes a second to import

    forest = ExtraTreesClassifier(_NUM_TREES, max_features=_FEATURES_PER_NODE, random_state=seed)
    trees: list[Stage] = []
    for tree in (estimator.tree_ for estimator in forest.fit(values, labels).estimators_):
        # Ours number a node's two children consecutively.
        parents = np.flatnonzero(tree.children_left > 0)
        children = np.column_stack([tree.children_left[parents], tree.children_right[parents]])
        order = np.append(0, children)
        left_children = np.zeros(len(order))
        left_children[parents] = 1 + 2 * np.arange(len(parents))
        tables = -_WEIGHT_OF_TREES / _NUM_TREES * tree.value[order, 0]
        planes = tree.feature[order].clip(min=0)
        trees.append(_tree(planes, tree.threshold[order], left_children[order], tables, num_axes))
    return trees


def _linear_terms(
    values: np.ndarray, labels: np.ndarray, everywhere: np.ndarray, num_axes: int
) -> list[Stage]:
    """A logistic regression, as a staircase in each plane."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    means = everywhere.mean(0)
    spreads = np.maximum(everywhere.std(0), 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=_LINEAR_FREEDOM).fit((values - means) / spreads, labels)
    slopes = np.column_stack([model.coef_, model.intercept_]) * -_WEIGHT_OF_LINEAR
    if len(slopes) == 1:
        slopes = np.vstack([-slopes, slopes]) / 2
    intercept = slopes[:, -1] / len(means)

    # Even steps, between the extremes of the strokes and of nearly all the image.
    ends = np.vstack([values, np.quantile(everywhere, [0.005, 0.995], 0)])
    edges = np.linspace(ends.min(0), ends.max(0), _NUM_STEPS + 1).T
    splits = [
        (2 * place + 1) * _NUM_STEPS // 2 ** (level + 1)
        for level in range(_NUM_STEPS.bit_length() - 1)
        for place in range(2**level)
    ]
    left_children = np.append(2 * np.arange(len(splits)) + 1, np.zeros(_NUM_STEPS))
    trees: list[Stage] = []
    for plane, own_edges in enumerate(edges):
        heights = ((own_edges[1:] + own_edges[:-1]) / 2 - means[plane]) / spreads[plane]
        tables = np.pad(np.outer(heights, slopes[:, plane]) + intercept, ((len(splits), 0), (0, 0)))
        thresholds = np.pad(own_edges[splits], (0, _NUM_STEPS))
        trees.append(
            _tree(np.full(len(tables), plane), thresholds, left_children, tables, num_axes)
        )
    return trees


def _shift_towards_image(energies: np.ndarray, painted_shares: np.ndarray) -> np.ndarray:
    """(label,) energies. People paint the classes about equally, however rare some are.

    This goes part of the way to the image's own shares, by the method of Saerens et al. (2002).
    With many classes, all the way would wipe out those that are hard to tell.
    """
    strength = 1 / len(painted_shares)
    shift = np.zeros(len(painted_shares))
    for _ in range(_SHIFT_ROUNDS):
        shares = softmax(-energies - shift, 1).mean(0)
        shift = -strength * np.log(np.maximum(shares, 1e-6) / painted_shares)
    return shift


def _tree(
    planes: np.ndarray,
    thresholds: np.ndarray,
    left_children: np.ndarray,
    tables: np.ndarray,
    num_axes: int,
) -> Ensemble:
    """Its nodes test one plane each, at the pixel itself."""
    tests = np.zeros((len(planes), 2 * num_axes + 5), np.int32)
    tests[:, num_axes + 1] = planes
    forest = Forest(
        offsets=np.zeros((1, 1, num_axes), np.int64),
        roots=np.zeros(1, np.int64),
        factor_types=np.zeros(1, np.int64),
        tests=tests,
        thresholds=thresholds.astype(np.float32),
        left_children=left_children.astype(np.uint32),
    )
    return Ensemble(forest, tables.astype(np.float32))
