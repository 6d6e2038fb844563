"""The whole of a regressor's fit: scales, smoother, members, calibration."""

import torch
from torch import Tensor

from pyro_disco.regression.calibration import HeldOut
from pyro_disco.regression.columns import Columns
from pyro_disco.regression.members import NUM_MEMBERS
from pyro_disco.regression.predictor import Predictor
from pyro_disco.regression.rows import Rows
from pyro_disco.regression.smoother import MOST_ANCHORS
from pyro_disco.regression.training import train

_NUM_STEPS = 1700
_BATCH_SIZE = 128
# Past this many rows training grows, and the smoother has too small a share of them to help.
_MUCH_DATA = 20_000
_MOST_HELD_OUT = 400
_ROWS_AT_ONCE = 2**16


def fit_predictor(
    columns: Columns,
    matrix: Tensor,
    targets: Tensor,
    weights: Tensor,
    num_steps: int | None,
    generator: torch.Generator,
) -> Predictor:
    """From a matrix (row, column), targets (row, output) and weights (row,)."""
    num_rows = len(matrix)
    num_anchors = min(num_rows, MOST_ANCHORS) if num_rows <= _MUCH_DATA else 0
    predictor = Predictor(columns, targets.shape[1], num_anchors)
    predictor.inputs.learn(matrix)
    predictor.targets.learn(targets)
    predictor.bounds = _bounds(targets)
    data = _standardised(predictor, matrix, targets, weights)

    order = torch.randperm(num_rows, generator=generator)
    places = _held_out_places(num_rows, end=num_anchors or num_rows)
    is_bound = predictor.bounds.isfinite()
    bounds = predictor.targets(predictor.bounds).where(is_bound, predictor.bounds).float()
    held_out = HeldOut(order[places], data, bounds, predictor.members.noise_size, generator)

    smoothed = None
    if num_anchors:
        anchors = order[:num_anchors]  # they include every held-out row
        inputs = data.expand(data.inputs[anchors])
        smoothed = predictor.smoother.learn(
            inputs, data.targets[anchors], weights[anchors], places, generator
        ).float()

    growth = min(max(num_rows / _MUCH_DATA, 1), 16) ** 0.5
    num_steps = num_steps or int(_NUM_STEPS * growth)
    batch_size = int(_BATCH_SIZE * growth)
    train(predictor.members, data, held_out, num_steps, batch_size, generator)

    correction, extra_noise = held_out.calibrate(predictor.members, smoothed)
    predictor.extra_noise = extra_noise
    predictor.stretch.fill_(correction.stretch)
    # That share suits a single member. Averaging members halves the error that is theirs alone.
    predictor.smoother_share.fill_(correction.smoother_share / (2 - correction.smoother_share))
    return predictor.double().requires_grad_(False)


def _bounds(targets: Tensor) -> Tensor:
    """Many ties at an extreme, as with zeros or censoring, show that nothing lies beyond it."""
    extremes = torch.stack([targets.amin(0), targets.amax(0)])
    num_ties = (targets == extremes[:, None]).sum(1)
    is_bound = num_ties >= max(0.03 * len(targets), 5)
    return extremes.where(is_bound, extremes.new_tensor([[-torch.inf], [torch.inf]]))


def _standardised(predictor: Predictor, matrix: Tensor, targets: Tensor, weights: Tensor) -> Rows:
    blocks = [predictor.inputs.compact(rows).float() for rows in matrix.split(_ROWS_AT_ONCE)]
    standard_targets = predictor.targets(targets).float()
    return Rows(torch.cat(blocks), standard_targets, weights, predictor.inputs.expand)


def _held_out_places(num_rows: int, end: int) -> Tensor:
    """(member, row): the last places before ``end``, where the smoother predicts most cheaply."""
    small_share = min(num_rows // NUM_MEMBERS, 40)
    size = min(max(num_rows // 10, small_share, 1), _MOST_HELD_OUT)
    from_the_end = torch.arange(NUM_MEMBERS * size).view(NUM_MEMBERS, size) % num_rows
    return end - 1 - from_the_end
