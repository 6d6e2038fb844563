"""Find latents that change a simulator's draws in a way that its gradient does not show."""

import torch
from torch import Tensor

from pyro_disco.implicit.probe import Probe, Run, standardize, unit_shift

_SMALL_MOVE = 0.05  # of the standardised draws, over which they are nearly linear
_STANDARD_ERRORS = 6
_LEAST_MISSED_SHARE = 0.3


def misses_gradient(probe: Probe, base: Run, name: str) -> bool:
    if not _is_repeatable(probe, base):  # so a change in the draws would prove nothing
        return not any(draws.requires_grad for draws in base.draws.values())
    return _has_flat_entries(probe, base, name) or _has_jumps(probe, base, name)


def moves_draws(first: Run, second: Run, site: str) -> bool:
    return site in second.draws and not torch.equal(first.draws[site], second.draws[site])


def _is_repeatable(probe: Probe, base: Run) -> bool:
    again = probe.run({})
    return again is not None and not any(moves_draws(base, again, site) for site in base.draws)


def _has_flat_entries(probe: Probe, base: Run, name: str) -> bool:
    """Whether entries with no slope, before or after a long move, change the draws all the same."""
    is_flat = _is_flat(base, name)
    for _ in range(3):
        if not is_flat.any():
            return False
        moved = probe.run({name: is_flat * unit_shift(base.shifts[name])})
        if moved is None or not any(moves_draws(base, moved, site) for site in base.draws):
            return False
        still_flat = is_flat & _is_flat(moved, name)
        if torch.equal(still_flat, is_flat):
            return True
        is_flat = still_flat  # the others were behind a ReLU, or the like
    return False


def _has_jumps(probe: Probe, base: Run, name: str) -> bool:
    """Whether a short move changes the draws' mean or spread by more than the slopes explain."""
    direction = unit_shift(base.shifts[name])
    for length in 0.1 ** torch.arange(1, 5):
        ends = [probe.run({name: sign * length * direction}) for sign in (-1, 1)]
        low, high = ends
        if low is None or high is None:
            continue
        if not low.draws.keys() == base.draws.keys() == high.draws.keys():
            return False
        moves = (_points(high, base) - _points(low, base)).detach().abs()
        if not moves.any():
            return False
        if moves[:, moves.any(0)].mean(0).median() < 2 * _SMALL_MOVE:
            step = 2 * length * direction
            return any(_slopes_fall_short(base, low, high, name, step, power) for power in (1, 2))
    return False


def _slopes_fall_short(base: Run, low: Run, high: Run, name: str, step: Tensor, power: int) -> bool:
    totals = [_points(run, base).pow(power).sum(1) for run in (low, base, high)]  # each (K)
    slopes = [
        float((_gradient(total.mean(), run.shifts[name]) * step).sum())
        for total, run in zip(totals, (low, base, high), strict=True)
    ]
    predicted = (slopes[0] + 4 * slopes[1] + slopes[2]) / 6
    changes = (totals[2] - totals[0]).detach()
    found = float(changes.mean())
    rounding = 1e-5 * float(totals[1].detach().abs().mean())
    error = float(changes.std()) / len(changes) ** 0.5 + rounding
    tolerance = _LEAST_MISSED_SHARE * max(abs(found), abs(predicted))
    return abs(found - predicted) > max(_STANDARD_ERRORS * error, tolerance)


def _points(run: Run, base: Run) -> Tensor:
    """(K, all data and coordinates), on the scale of the base run."""
    parts = [standardize(run.draws[site], draws).flatten(1) for site, draws in base.draws.items()]
    return torch.cat(parts, 1)


def _is_flat(run: Run, name: str) -> Tensor:
    # Unequal factors keep the slopes of different draws from cancelling.
    total = sum((unit_shift(draws) * draws).sum() for draws in run.draws.values())
    return _gradient(torch.as_tensor(total), run.shifts[name]) == 0


def _gradient(value: Tensor, shift: Tensor) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(shift)
    return torch.autograd.grad(value, shift, retain_graph=True, materialize_grads=True)[0]
