"""Choose one prediction from samples."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.dissimilarities import (
    Dissimilarity,
    DistancePower,
    Euclidean,
    JointDissimilarity,
    Variogram,
    magnitude,
)
from pyro_disco.runtime.checks import check_choice
from pyro_disco.runtime.precision import has_own_precision
from pyro_disco.scoring.digits import UNSIGNED_WORDS, narrowed
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, as_numbers, bind, prepare, read_samples
from pyro_disco.scoring.pairs import BLOCK_SIZE, distance_factors, exact_distances, full_precision

_FEW_SAMPLES = 25

Table = Callable[[slice], Tensor]  # the losses (datum, candidate, sample) of some candidates


def decide(
    samples: ArrayLike | Tensor,
    *,
    event_dim: int,
    dissimilarity: Loss = EUCLIDEAN,
    method: str = "meu",
) -> Tensor:
    """One prediction ``(*batch, *event)`` for each datum.

    :param samples: the draws yₖ, ``(K, *batch, *event)``.
    :param event_dim: how many trailing axes make up one outcome; 0 for scalars.
    :param dissimilarity: the loss Δ(prediction, truth), from :mod:`pyro_disco.dissimilarities`, or
        a function that broadcasts two tensors and reduces their event axes.
    :param method: ``"meu"``, the sample of maximum expected utility, argminₖ Σₖ′ Δ(yₖ, yₖ′), which
        is equation (2) of the supplement to DISCO Nets; ``"mean"``; or ``"random"``.

    >>> decide([0.0, 1.0, 10.0], event_dim=0)
    tensor(1.)
    """
    check_choice("method", method, ("meu", "mean", "random"))
    exact = read_samples(samples, event_dim)
    options = exact if has_own_precision(samples) else narrowed(exact)
    if method == "mean":
        return as_numbers(options, 'method="mean"').mean(0)
    if method == "random":
        batch_shape = exact.shape[1 : exact.dim() - event_dim]
        chosen = torch.randint(len(exact), batch_shape, device=exact.device)
    else:
        # A user's function may hold weights of the default type.
        points = exact if isinstance(dissimilarity, Dissimilarity) else options
        points = prepare(dissimilarity, points.detach())
        chosen = _least_summed_loss(points, event_dim, dissimilarity).to(exact.device)
    index = chosen.reshape(1, *chosen.shape, *[1] * event_dim)
    return _take(options, index)[0]


def _take(samples: Tensor, chosen: Tensor) -> Tensor:
    if samples.dtype in UNSIGNED_WORDS:
        return samples.long().take_along_dim(chosen, 0).to(samples.dtype)
    return samples.take_along_dim(chosen, 0)


def _least_summed_loss(samples: Tensor, event_dim: int, dissimilarity: Loss) -> Tensor:
    """In blocks of data and of candidates, so that memory grows with neither K² nor the batch."""
    if not isinstance(dissimilarity, Dissimilarity):
        # A user's function may hold something for each datum, so it gets the whole batch.
        loss = bind(dissimilarity, event_dim)
        sums = [loss(candidate, samples).sum(0) for candidate in samples]
        return _least(torch.stack(sums, -1))

    count = len(samples)
    batch_shape = samples.shape[1 : samples.dim() - event_dim]
    event_shape = samples.shape[samples.dim() - event_dim :]
    by_datum = samples.reshape(count, batch_shape.numel(), *event_shape).transpose(0, 1)
    num_candidates = max(BLOCK_SIZE // (count * _entry_size(dissimilarity, event_shape)), 1)
    tables_in_a_block = num_candidates // count
    data_in_a_block = BLOCK_SIZE // max(count * event_shape.numel(), 1)
    step = max(min(tables_in_a_block, data_in_a_block), 1)

    chosen = samples.new_empty(len(by_datum), dtype=torch.long)
    with full_precision(samples.device):
        for first in range(0, len(by_datum), step):
            table = _table(by_datum[first : first + step].contiguous(), event_dim, dissimilarity)
            starts = range(0, count, num_candidates)
            sums = [table(slice(k, k + num_candidates)).sum(2) for k in starts]
            chosen[first : first + step] = _least(torch.cat(sums, 1))
    return chosen.view(batch_shape)


def _least(sums: Tensor) -> Tensor:
    least, chosen = sums.min(-1)
    if not (least < torch.inf).all():
        raise ValueError(
            "The summed dissimilarity is NaN, or infinite for every sample. Rescale the samples, "
            "and check any function passed as dissimilarity."
        )
    return chosen


def _entry_size(dissimilarity: Dissimilarity, event_shape: torch.Size) -> int:
    """The numbers that working out one loss takes."""
    if isinstance(dissimilarity, DistancePower):
        return 1
    if isinstance(dissimilarity, JointDissimilarity):
        event_shape = event_shape[:-1]
    return max(event_shape.numel(), 1)


def _table(samples: Tensor, event_dim: int, dissimilarity: Dissimilarity) -> Table:
    """Of samples (datum, K, *event). A datum's losses may be off by a common factor."""
    if isinstance(dissimilarity, Euclidean) and dissimilarity.weights is not None:
        samples = samples - samples.median(1, keepdim=True).values  # weighing rounds off an offset
    if isinstance(dissimilarity, Variogram):  # its embedding takes powers
        samples = samples / magnitude(samples, tuple(range(1, samples.dim())))
    if isinstance(dissimilarity, DistancePower):
        points = dissimilarity.embed(samples, event_dim)
        distances = _distance_table(points / _unit(points), exact=dissimilarity.beta < 1)
        return lambda candidates: distances(candidates).pow_(dissimilarity.beta)
    if isinstance(dissimilarity, JointDissimilarity):
        return _joint_table(dissimilarity.as_joints(samples, event_dim), dissimilarity)
    return lambda candidates: dissimilarity(
        samples[:, candidates, None], samples[:, None], event_dim
    )


def _joint_table(poses: Tensor, dissimilarity: JointDissimilarity) -> Table:
    """Of poses (datum, K, joint, coordinate)."""
    joints = poses.transpose(1, 2)
    points = joints.flatten(0, 1)
    unit = _unit(points)
    distances = _distance_table(points / unit, exact=False)

    def table(candidates: slice) -> Tensor:
        by_joint = distances(candidates).mul_(unit).unflatten(0, joints.shape[:2])
        return dissimilarity.from_distances(by_joint, 1)

    return table


def _unit(points: Tensor) -> Tensor:
    """For points (datum, K, D): a length in which no squared distance overflows or underflows."""
    if not points.numel():
        return points.new_ones(())
    return magnitude(points - points[:, :1], (1, 2))


def _distance_table(points: Tensor, exact: bool) -> Table:
    """A product errs only in distances too small for a sum, unless a low power magnifies them."""
    if exact or points.shape[1] <= _FEW_SAMPLES:
        return lambda rows: exact_distances(points[:, rows], points)
    left, right = distance_factors(points - points.median(1, keepdim=True).values)
    return lambda rows: torch.bmm(left[:, rows], right).clamp_(min=0).sqrt_()
