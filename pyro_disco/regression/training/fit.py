"""The whole of a regressor's fit: scales, trees, smoother, members, calibration."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_disco.regression.model.gaussian_process import MOST_ANCHORS
from pyro_disco.regression.model.predictor import Predictor
from pyro_disco.regression.reading.training_set import TrainingSet
from pyro_disco.regression.support import has_many_ties, infer_support
from pyro_disco.regression.training.batches import Examples
from pyro_disco.regression.training.boosting import boost
from pyro_disco.regression.training.calibration import HeldOut
from pyro_disco.regression.training.folds import (
    Folds,
    blocks_of_neighbours,
    folds_of_groups,
    folds_of_rows,
    held_out_places,
    neighbours_leak,
)
from pyro_disco.regression.training.loop import train
from pyro_disco.regression.training.quantile_mapping import match_extremes, match_frequencies

_NUM_STEPS = 1700
_BATCH_SIZE = 128
# Past this many rows training grows, and the smoother has too small a share of them to help.
_MUCH_DATA = 20_000
_FEWEST_FOR_TREES = 500
_MOST_BOOSTED = 4  # outputs
_MOST_LAG = 1.25  # the trees' error over the smoother's
_ROWS_AT_ONCE = 2**16
_FARTHEST_FOR_TREES = 20  # sds


def fit_predictor(
    training_set: TrainingSet, num_steps: int | None, generator: torch.Generator
) -> Predictor:
    num_rows, num_outputs = training_set.targets.shape
    # The smoother would follow each group's own level, which a new group does not share.
    has_smoother = num_rows <= _MUCH_DATA and training_set.groups is None
    num_anchors = min(num_rows, MOST_ANCHORS) if has_smoother else 0
    has_trees = num_rows >= _FEWEST_FOR_TREES and num_outputs <= _MOST_BOOSTED
    predictor = Predictor(training_set.columns, num_outputs, num_anchors)
    _learn_scales(predictor, training_set)
    data = _standardised(predictor, training_set)
    if training_set.groups is None and neighbours_leak(
        data.inputs.numpy(), data.targets[:, 0].numpy()
    ):
        blocks = torch.from_numpy(blocks_of_neighbours(num_rows))
        return fit_predictor(training_set._replace(groups=blocks), num_steps, generator)

    order = torch.randperm(num_rows, generator=generator)
    places = held_out_places(num_rows, end=num_anchors or num_rows)
    if training_set.groups is None:
        folds = folds_of_rows(order, places)
    else:
        folds = folds_of_groups(order, training_set.groups)

    smoothed = None
    if num_anchors:
        anchors = order[:num_anchors]  # they include every held-out row
        inputs = data.expand(data.inputs[anchors])
        smoothed = predictor.smoother.learn(
            inputs, data.targets[anchors], data.weights[anchors], places, generator
        ).float()

    boosted = None
    if has_trees:
        by_trees = _learn_trees(predictor, data, folds, generator)
        boosted = by_trees[folds.held_out]
        # Members lean on trees that they read. That pays only if the trees know more.
        have_seen_more = num_rows > MOST_ANCHORS or predictor.inputs.leaves_categories_out
        if have_seen_more and _trees_keep_up(boosted, smoothed, data.targets[folds.held_out]):
            predictor.feed_trees_to_members()
            data = data._replace(boosted=by_trees)

    is_bound = predictor.bounds.isfinite()
    bounds = predictor.to_standard(predictor.bounds).where(is_bound, predictor.bounds).float()
    conform = partial(_conform, predictor)
    held_out = HeldOut(folds, data, bounds, conform, predictor.members.noise_size, generator)
    growth = min(max(num_rows / _MUCH_DATA, 1), 16) ** 0.5
    num_steps = num_steps or int(_NUM_STEPS * growth)
    batch_size = int(_BATCH_SIZE * growth)
    train(predictor.members, data, held_out, num_steps, batch_size, generator)

    correction, extra_noise = held_out.calibrate(predictor.members, smoothed, boosted)
    predictor.extra_noise = extra_noise
    predictor.stretch.fill_(correction.stretch)
    # That share suits a single member. Averaging members halves the error that is theirs alone.
    predictor.smoother_share.fill_(correction.smoother_share / (2 - correction.smoother_share))
    predictor.trees_share.fill_(correction.trees_share / (2 - correction.trees_share))
    predictor.double().requires_grad_(False)
    match_frequencies(predictor, training_set, generator)
    match_extremes(predictor, training_set, generator)
    return predictor


def _trees_keep_up(boosted: Tensor, smoothed: Tensor | None, targets: Tensor) -> bool:
    if smoothed is None:
        return True
    return bool((boosted - targets).norm() < _MOST_LAG * (smoothed - targets).norm())


def _learn_scales(predictor: Predictor, training_set: TrainingSet) -> None:
    outcomes = predictor.outcomes
    rows = training_set.rows_in_proportion()
    predictor.inputs.learn(training_set.matrix[rows])
    targets = training_set.targets[rows]
    for output, given in enumerate(training_set.supports):
        support = given or infer_support(training_set.targets[:, output].numpy())
        values = targets[:, output].numpy()
        outcomes.learn(output, values, support, is_inferred=given is None)
        low = support.low if has_many_ties(values, support.low) else -np.inf
        high = support.high if has_many_ties(values, support.high) else np.inf
        predictor.bounds[:, output] = targets.new_tensor([low, high])
    predictor.targets.learn(outcomes(targets), is_light=outcomes.is_logarithmic)


def _standardised(predictor: Predictor, training_set: TrainingSet) -> Examples:
    blocks = [
        predictor.inputs.compact(rows).float() for rows in training_set.matrix.split(_ROWS_AT_ONCE)
    ]
    targets = predictor.to_standard(training_set.targets).float()
    no_predictions = targets[:, :0]
    return Examples(
        torch.cat(blocks), no_predictions, targets, training_set.weights, predictor.inputs.expand
    )


def _conform(predictor: Predictor, standard: Tensor) -> Tensor:
    return predictor.to_standard(predictor.from_standard(standard.double())).float()


def _learn_trees(
    predictor: Predictor, data: Examples, folds: Folds, generator: torch.Generator
) -> Tensor:
    """Return each row's predictions, by trees that did not see it."""
    rng = np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))
    compact = data.inputs.numpy()
    num_categorical = predictor.inputs.num_categorical
    by_trees = []
    for target in data.targets.clamp(-_FARTHEST_FOR_TREES, _FARTHEST_FOR_TREES).T.double().numpy():
        forests, predictions = boost(
            compact, num_categorical, target, data.weights.numpy(), folds.of_rows.numpy(), rng
        )
        predictor.forests.append(forests)
        by_trees.append(torch.from_numpy(predictions).float())
    return torch.stack(by_trees, 1)
