"""Train the members on the energy score, each on all rows but its own held-out ones."""

import math

import torch
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_BRANCHES, Ensemble
from pyro_disco.regression.training.batches import Examples, draw_batches
from pyro_disco.regression.training.calibration import HeldOut
from pyro_disco.runtime.optim import EarlyStopping, Schedule, WeightAverage, cosine_decay
from pyro_disco.scoring.mixtures import mixture_score

_RATE = 0.02
_WAVE_RATE = 0.1
_DECAY = 0.05
_BARRIER = 2e-3
_WARM_STEPS = 30
_NUM_CHECKPOINTS = 12
_AVERAGED_SHARE = 0.05  # of the steps so far


def train(
    members: Ensemble,
    data: Examples,
    held_out: HeldOut,
    num_steps: int,
    batch_size: int,
    generator: torch.Generator,
) -> None:
    """Start afresh, and leave ``members`` at the best running average of their weights."""
    starts, logits = _branch_starts(data.targets, held_out.bounds)
    members.randomize(starts, logits, generator)
    optimizer = _new_optimizer(list(members.parameters()))
    schedule = Schedule([optimizer], cosine_decay(num_steps, _WARM_STEPS))
    average = WeightAverage(members, lambda step: 1 / (1 + _AVERAGED_SHARE * step))
    # Only once it has been overfitting for long.
    stopping = EarlyStopping(lambda best_step: 3 * best_step + 101, rise=1.05)
    batches = draw_batches(data, held_out.is_unseen, batch_size, generator)
    checkpoints = _checkpoints(num_steps)

    for step in range(1, num_steps + 1):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        _loss(members, inputs, targets, held_out.bounds, generator).backward()
        schedule.step()
        average.update()
        if step in checkpoints and stopping.should_stop(
            average.module, step, held_out.score(average.module)
        ):
            break
    if stopping.best_state is None:
        raise FloatingPointError(
            "Training diverged. Look for extreme values in X, y and sample_weight."
        )
    members.load_state_dict(stopping.best_state)


def _loss(
    members: Ensemble,
    inputs: Tensor,
    targets: Tensor,
    bounds: Tensor | None,
    generator: torch.Generator,
) -> Tensor:
    """The sum of the members' mean scores, from two draws of each branch."""
    encoded = members(inputs)
    num_rows = targets.shape[2]
    shape = (members.noise_size, 2 * NUM_BRANCHES, num_rows)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32)
    deviations = members.deviations(encoded.hidden, noise).unflatten(1, (NUM_BRANCHES, 2))

    # The errors are (member, branch, draw, output, row).
    offsets = encoded.locs - targets[:, None]
    errors = torch.addcmul(offsets[:, :, None], encoded.scales[:, :, None], deviations)
    if bounds is not None:  # a whole share of the draws may lie beyond one, and end up on it
        low, high = bounds[:, None, :, None] - targets
        errors = errors.clamp(low[:, None, None], high[:, None, None])

    scores = mixture_score(errors.permute(1, 2, 0, 4, 3), encoded.shares.transpose(0, 1))
    loss = scores.sum() / num_rows
    if bounds is None:
        return loss
    # A rare branch's share would overshoot to 0, where it has no gradient.
    return loss - _BARRIER * (encoded.shares + 1e-30).log().mean(2).sum()


def _new_optimizer(weights: list[Tensor]) -> torch.optim.AdamW:
    """The first two weights are the waves' frequencies and phases."""
    waves = {"params": weights[:2], "lr": _WAVE_RATE, "weight_decay": 0}
    layers = {"params": weights[2:], "lr": _RATE, "weight_decay": _DECAY}
    return torch.optim.AdamW([waves, layers], betas=(0.9, 0.99), fused=True)


def _checkpoints(num_steps: int) -> set[int]:
    """Closer together early on, where a small table is at its best."""
    shares = [number / _NUM_CHECKPOINTS for number in range(1, _NUM_CHECKPOINTS + 1)]
    return {math.ceil(num_steps * share**2) for share in shares}


def _branch_starts(targets: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Locations (branch, output) and log shares (branch,).

    A branch that is dragged beyond a bound never returns, so with bounds they must start well.
    """
    spread_out = torch.linspace(-0.5, 0.5, NUM_BRANCHES, dtype=torch.float32)
    starts = spread_out[:, None].repeat(1, targets.shape[1])
    if bounds is None:
        return starts, torch.zeros_like(spread_out)
    for output, (low, high) in enumerate(bounds.T):
        if low.isfinite() or high.isfinite():
            values = targets[:, output].unique()
            starts[:, output] = values[[len(values) // 6, len(values) // 2, 5 * len(values) // 6]]
        if low.isfinite():
            starts[0, output] = low - 0.5
        if high.isfinite():
            starts[-1, output] = high + 0.5
    nearest = torch.cdist(targets, starts).argmin(1)
    shares = nearest.bincount(minlength=NUM_BRANCHES) / len(targets)
    return starts, (shares + 0.003).log()
