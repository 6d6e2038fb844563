"""Choose one prediction from samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyro_disco.checks import check_choice
from pyro_disco.dissimilarities import Dissimilarity, DistancePower, JointDissimilarity
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, as_numbers, bind, prepare, read_samples
from pyro_disco.scoring.pairs import BLOCK_SIZE, distance_factors, exact_distances

_FEW_SAMPLES = 25

Table = Callable[[slice], Tensor]  # the losses (datum, candidate, sample) of some candidates


def decide(samples: Any, *, event_dim: int, dissimilarity: Loss = EUCLIDEAN, method: str = "meu") -> Tensor:
    """One prediction (*batch, *event) from samples (K, *batch, *event).

    :param method: ``"meu"``, the sample of maximum expected utility, argminₖ Σₖ′ Δ(yₖ, yₖ′), which is
        equation (2) of the supplement to DISCO Nets; ``"mean"``; or ``"random"``.

    >>> decide([0.0, 1.0, 10.0], event_dim=0)
    tensor(1.)
    """
    check_choice("method", method, ("meu", "mean", "random"))
    samples = read_samples(samples, event_dim)
    if method == "mean":
        return as_numbers(samples, 'method="mean"').mean(0)
    if method == "random":
        chosen = torch.randint(len(samples), samples.shape[1 : samples.dim() - event_dim], device=samples.device)
    else:
        chosen = _least_summed_loss(prepare(dissimilarity, samples.detach()), event_dim, dissimilarity)
    return samples.take_along_dim(chosen.reshape(1, *chosen.shape, *[1] * event_dim), 0)[0]


def _least_summed_loss(samples: Tensor, event_dim: int, dissimilarity: Loss) -> Tensor:
    """In blocks of data and of candidates, so that memory grows neither with K² nor with the batch."""
    if not isinstance(dissimilarity, Dissimilarity):  # a user's function may hold something for each datum
        loss = bind(dissimilarity, event_dim)
        return torch.stack([loss(candidate, samples).sum(0) for candidate in samples]).argmin(0)
    count, batch_shape = len(samples), samples.shape[1 : samples.dim() - event_dim]
    event_shape = samples.shape[samples.dim() - event_dim :]
    by_datum = samples.reshape(count, batch_shape.numel(), *event_shape).transpose(0, 1)
    num_candidates = max(BLOCK_SIZE // (count * _entry_size(dissimilarity, event_shape)), 1)
    step = max(min(num_candidates // count, BLOCK_SIZE // max(count * event_shape.numel(), 1)), 1)
    chosen = samples.new_empty(len(by_datum), dtype=torch.long)
    for first in range(0, len(by_datum), step):
        table = _table(by_datum[first : first + step].contiguous(), event_dim, dissimilarity)
        sums = [table(slice(k, k + num_candidates)).sum(2) for k in range(0, count, num_candidates)]
        chosen[first : first + step] = torch.cat(sums, 1).argmin(1)
    return chosen.view(batch_shape)


def _entry_size(dissimilarity: Dissimilarity, event_shape: torch.Size) -> int:
    """The numbers that working out one loss takes."""
    if isinstance(dissimilarity, DistancePower):
        return 1
    return max((event_shape[:-1] if isinstance(dissimilarity, JointDissimilarity) else event_shape).numel(), 1)


def _table(samples: Tensor, event_dim: int, dissimilarity: Dissimilarity) -> Table:
    """Of samples (datum, K, *event)."""
    if isinstance(dissimilarity, DistancePower):
        distances = _distance_table(dissimilarity.embed(samples, event_dim), exact=dissimilarity.beta < 1)
        return lambda candidates: distances(candidates).pow_(dissimilarity.beta)
    if isinstance(dissimilarity, JointDissimilarity):
        joints = dissimilarity.as_joints(samples, event_dim).transpose(1, 2)
        distances = _distance_table(joints.flatten(0, 1), exact=False)
        return lambda candidates: dissimilarity.from_distances(distances(candidates).unflatten(0, joints.shape[:2]), 1)
    return lambda candidates: dissimilarity(samples[:, candidates, None], samples[:, None], event_dim)


def _distance_table(points: Tensor, exact: bool) -> Table:
    """A product errs only in distances too small to matter to a sum, unless a low power magnifies them."""
    if exact or points.shape[1] <= _FEW_SAMPLES:
        return lambda rows: exact_distances(points[:, rows], points)
    left, right = distance_factors(points - points.median(1, keepdim=True).values)
    return lambda rows: torch.bmm(left[:, rows], right).clamp_(min=0).sqrt_()
