"""Train the members on the energy score, each on all rows but its own held-out ones."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyro_disco.dissimilarities import norm_power
from pyro_disco.regression.calibration import HeldOut
from pyro_disco.regression.members import NUM_BRANCHES, NUM_MEMBERS, Encoded, Members
from pyro_disco.regression.rows import Rows

_RATE, _WAVE_RATE, _DECAY = 0.02, 0.1, 0.05
_BARRIER = 2e-3
_WARM_STEPS = 30
_NUM_CHECKPOINTS = 12
_AVERAGED_SHARE = 0.05  # of the steps so far
_BATCHES_AT_ONCE = 64


class BranchScore:
    """The energy score of a mixture from two draws of each branch. Their shares weigh them, and so get a gradient."""

    def __init__(self, bounds: Tensor | None = None) -> None:
        self._bounds = bounds
        each = torch.eye(2 * NUM_BRANCHES, dtype=torch.float32)
        first, second = torch.triu_indices(len(each), len(each), 1)
        branch_of = each.view(-1, NUM_BRANCHES, 2).sum(2)
        self._contrasts = torch.cat([each, each[first] - each[second]])
        # A term's weight is a product of two sums of shares, of which a sum over all branches is 1.
        pair_weights = torch.where(first // 2 == second // 2, -0.5, -0.25)[:, None]
        self._left = torch.cat([branch_of / 2, pair_weights * branch_of[first]])
        self._right = torch.cat([torch.ones_like(branch_of), branch_of[second]])

    def __call__(self, encoded: Encoded, deviations: Tensor, targets: Tensor) -> Tensor:
        """(member,) mean scores."""
        offsets = (encoded.locs - targets[:, None])[:, :, None]
        errors = torch.addcmul(
            offsets, encoded.scales[:, :, None], deviations.unflatten(1, (NUM_BRANCHES, 2))
        )
        if (
            self._bounds is not None
        ):  # so that a whole share of the draws can lie beyond a bound, and end up on it
            errors = errors.clamp(*(self._bounds[:, None, :, None] - targets)[:, :, None, None])
        vectors = _mix(self._contrasts, errors.flatten(1, 2).flatten(2)).unflatten(
            2, targets.shape[1:]
        )
        norms = (
            (vectors.square().sum(2) + 1e-12).sqrt()
            if targets.shape[1] > 1
            else norm_power(vectors.mT, 1)
        )
        return (norms * _mix(self._left, encoded.shares) * _mix(self._right, encoded.shares)).sum(
            (1, 2)
        ) / norms.shape[2]


def _mix(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def train(
    members: Members,
    data: Rows,
    held_out: HeldOut,
    num_steps: int,
    batch_size: int,
    generator: torch.Generator,
) -> None:
    """Start afresh, and leave ``members`` at the running average of their weights with the best held-out score."""
    members.randomize(*_branch_starts(data.targets, held_out.bounds), generator)
    learner, average, score = (
        copy.deepcopy(members),
        copy.deepcopy(members).requires_grad_(False),
        BranchScore(held_out.bounds),
    )
    weights, averages = list(learner.parameters()), list(average.parameters())
    waves: dict[str, Any] = {"params": weights[:2], "weight_decay": 0}
    optimizer = torch.optim.AdamW(
        [waves, {"params": weights[2:]}], betas=(0.9, 0.99), weight_decay=_DECAY, fused=True
    )
    checkpoints = {
        math.ceil(num_steps * (n / _NUM_CHECKPOINTS) ** 2) for n in range(1, _NUM_CHECKPOINTS + 1)
    }
    batches, best_score, best_step = (
        _batches(data, held_out.rows, batch_size, generator),
        math.inf,
        0,
    )
    for step, (inputs, targets) in zip(range(1, num_steps + 1), batches, strict=False):
        for group, rate in zip(optimizer.param_groups, (_WAVE_RATE, _RATE), strict=True):
            group["lr"] = (
                rate
                * min(step / _WARM_STEPS, 1)
                * math.cos(math.pi / 2 * step / (num_steps + 1)) ** 2
            )
        encoded = learner(inputs)
        noise = torch.randn(
            members.noise_size,
            2 * NUM_BRANCHES,
            batch_size,
            generator=generator,
            dtype=torch.float32,
        )
        optimizer.zero_grad()
        loss = score(encoded, learner.deviations(encoded.hidden, noise), targets).sum()
        if (
            held_out.bounds is not None
        ):  # a rare branch's share would overshoot to 0, where it has no gradient
            loss = loss - _BARRIER * (encoded.shares + 1e-30).log().mean(2).sum()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 1 / (1 + _AVERAGED_SHARE * step))  # type: ignore[arg-type]
        if step in checkpoints:
            if (found := held_out.score(average)) < best_score:
                best_score, best_step = found, step
                members.load_state_dict(average.state_dict())
            elif (
                step > 4 * best_step + 100 and found > 1.05 * best_score
            ):  # it has been overfitting for long
                break
    if not best_step:
        raise FloatingPointError(
            "Training diverged. Look for extreme values in X, y and sample_weight."
        )


def _branch_starts(targets: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Locations and log shares. A branch that is dragged beyond a bound never returns, so there they start well."""
    starts = torch.linspace(-0.5, 0.5, NUM_BRANCHES, dtype=torch.float32)[:, None].repeat(
        1, targets.shape[1]
    )
    if bounds is None:
        return starts, torch.zeros_like(starts[:, 0])
    for output, (low, high) in enumerate(bounds.T):
        if low.isfinite() or high.isfinite():
            values = targets[:, output].unique()
            starts[:, output] = values[[len(values) // 6, len(values) // 2, 5 * len(values) // 6]]
            starts[0, output] = low - 0.5 if low.isfinite() else starts[0, output]
            starts[-1, output] = high + 0.5 if high.isfinite() else starts[-1, output]
    nearest = torch.cdist(targets, starts).argmin(1)
    return starts, (nearest.bincount(minlength=NUM_BRANCHES) / len(targets) + 0.003).log()


def _batches(
    data: Rows, held_out: Tensor, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows drawn by their weights."""
    totals = data.weights.expand(NUM_MEMBERS, -1).scatter(1, held_out, 0).cumsum(1)
    while True:
        places = torch.rand(
            NUM_MEMBERS, _BATCHES_AT_ONCE * size, generator=generator, dtype=torch.float64
        )
        rows = torch.searchsorted(totals, places * totals[:, -1:], right=True).clamp(
            max=totals.shape[1] - 1
        )
        yield from map(data.take, rows.split(size, 1))
