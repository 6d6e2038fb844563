"""The log density of a site under the automatic weight, where the model has latents."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_disco.dissimilarities import Euclidean, flatten_event
from pyro_disco.implicit.observations import Observation
from pyro_disco.scoring.spacings import spacing_score

_GOLDEN = (5**0.5 - 1) / 2


def are_counts(seen: Observation) -> bool:
    parts = seen.samples[0], seen.samples[-1], seen.target
    return all(bool((part == part.round()).all()) for part in parts if part.is_floating_point())


def scaled_log_density(seen: Observation, event_dim: int, loss: Euclidean, order: int) -> Tensor:
    """(*batch). Hidden coordinates, and those of weight 0, add nothing."""
    if are_counts(seen):  # draws are spread over their units, where density then equals chance
        evenly = torch.arange(len(seen.samples), device=seen.samples.device) * _GOLDEN % 1 - 0.5
        seen = seen._replace(samples=(seen.samples.movedim(0, -1) + evenly).movedim(-1, 0))
    is_counted = loss.roots_for(seen.samples, event_dim) > 0
    if seen.is_seen is not None:
        is_counted = is_counted & seen.is_seen
    dtype = torch.promote_types(seen.samples.dtype, torch.float32)
    samples = loss.embed(seen.samples, event_dim).to(dtype)
    target = loss.embed(seen.target, event_dim).to(dtype)

    by_datum = target.reshape(-1, target.shape[-1])
    draws_by_datum = samples.movedim(0, -1).reshape(*by_datum.shape, len(samples))
    counted = flatten_event(is_counted, event_dim).expand(target.shape).reshape(by_datum.shape)

    score = _Score(counted, order)
    if torch.is_grad_enabled() and (samples.requires_grad or target.requires_grad):
        return _WithCurvature.apply(score, draws_by_datum, by_datum).view(target.shape[:-1])
    return score.log_density(draws_by_datum, by_datum).view(target.shape[:-1])


class _Score(NamedTuple):
    is_counted: Tensor
    order: int

    def log_density(self, draws: Tensor, data: Tensor) -> Tensor:
        return -(spacing_score(draws, data, self.order) * self.is_counted).sum(-1)

    def with_slopes(self, draws: Tensor, data: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in (draws, data)]
        with torch.enable_grad():
            values = self.log_density(*leaves)
            return values.detach(), *torch.autograd.grad(values.sum(), leaves)


class _WithCurvature(torch.autograd.Function):
    """The score has kinks in place of curvature, which would mislead a Laplace approximation.

    So each datum's Hessian is minus the square of its gradient, as in the Fisher information. The
    two factors come from different draws, whose noise then adds nothing to it.
    """

    @staticmethod
    def forward(ctx: Any, score: _Score, draws: Tensor, data: Tensor) -> Tensor:
        values, *ctx.slopes = score.with_slopes(draws, data)
        ctx.score = score
        ctx.save_for_backward(draws, data)
        return values

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        by_draws, by_data = ctx.slopes
        if torch.is_grad_enabled():  # only if this gradient will be differentiated again
            zeros_by_draws, zeros_by_data = _bends(ctx.score, *ctx.saved_tensors)
            by_draws = by_draws + zeros_by_draws
            by_data = by_data + zeros_by_data
        return None, incoming[:, None, None] * by_draws, incoming[:, None] * by_data


def _bends(score: _Score, draws: Tensor, data: Tensor) -> tuple[Tensor, ...]:
    """Zeros, whose derivatives are the Hessian."""
    of_half = score._replace(order=max(score.order // 2, 2))
    moves = [tensor - tensor.detach() for tensor in (draws, data)]
    moves = [move if move.requires_grad else move.requires_grad_() for move in moves]
    changes = []
    for half, moved in zip(draws.chunk(2, -1), moves[0].chunk(2, -1), strict=True):
        _, by_draws, by_data = of_half.with_slopes(half, data)
        changes.append((by_draws * moved).sum((1, 2)) + (by_data * moves[1]).sum(1))
    return torch.autograd.grad(-(changes[0] * changes[1]).sum() / 2, moves, create_graph=True)
