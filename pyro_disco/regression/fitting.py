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

_NUM_STEPS, _BATCH_SIZE = 1700, 128
_MUCH_DATA = (
    20_000  # rows, past which training grows and the smoother has too small a share of them to help
)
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
    count = len(matrix)
    num_anchors = min(count, MOST_ANCHORS) if count <= _MUCH_DATA else 0
    predictor = Predictor(columns, targets.shape[1], num_anchors)
    predictor.inputs.learn(matrix)
    predictor.targets.learn(targets)
    predictor.bounds = _bounds(targets)
    compact = torch.cat(
        [predictor.inputs.compact(rows).float() for rows in matrix.split(_ROWS_AT_ONCE)]
    )
    data = Rows(compact, predictor.targets(targets).float(), weights, predictor.inputs.expand)

    order = torch.randperm(count, generator=generator)
    size = min(max(count // 10, min(count // NUM_MEMBERS, 40), 1), _MOST_HELD_OUT)
    places = (
        (num_anchors or count)
        - 1
        - torch.arange(NUM_MEMBERS * size).view(NUM_MEMBERS, size) % count
    )
    rows, anchors, smoothed = order[places], order[:num_anchors], None
    bounds = (
        predictor.targets(predictor.bounds)
        .where(predictor.bounds.isfinite(), predictor.bounds)
        .float()
    )
    held_out = HeldOut(rows, data, bounds, predictor.members.noise_size, generator)
    if num_anchors:  # they include every held-out row
        inputs = data.expand(compact[anchors])
        smoothed = predictor.smoother.learn(
            inputs, data.targets[anchors], weights[anchors], places, generator
        ).float()

    growth = min(max(count / _MUCH_DATA, 1), 16) ** 0.5
    train(
        predictor.members,
        data,
        held_out,
        num_steps or int(_NUM_STEPS * growth),
        int(_BATCH_SIZE * growth),
        generator,
    )
    correction, predictor.extra_noise = held_out.calibrate(predictor.members, smoothed)
    # That share suits a single member. If averaging members halves the error that is theirs alone, it becomes:
    predictor.smoother_share.fill_(correction.smoother_share / (2 - correction.smoother_share))
    predictor.stretch.fill_(correction.stretch)
    return predictor.double().requires_grad_(False)


def _bounds(targets: Tensor) -> Tensor:
    """Many ties at an extreme, as with zeros or a censored measurement, show that nothing lies beyond it."""
    extremes = torch.stack([targets.amin(0), targets.amax(0)])
    is_bound = (targets == extremes[:, None]).sum(1) >= max(0.03 * len(targets), 5)
    return extremes.where(is_bound, extremes.new_tensor([[-torch.inf], [torch.inf]]))
