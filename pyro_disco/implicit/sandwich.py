"""The sandwich: how much a score truly knows of the latents (Godambe 1960).

A log likelihood's curvature H equals the variance J of its slope. A score's need not. Its posterior
then has the precision H, where the error of its estimate has the precision H J⁻¹ H. Both are found
here from data that the simulator makes itself.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import linalg, sparse
from torch import Tensor
from torch.distributions import biject_to

from pyro_disco.implicit.directions import Direction, TooManyError, directions_of_latents
from pyro_disco.implicit.observations import Observation
from pyro_disco.implicit.probe import Probe, Run
from pyro_disco.runtime.checks import RefusalError

LogDensity = Callable[[Observation], Tensor]

_MOST_ENTRIES = 1024
_REPLICAS_PER_ENTRY = 4000  # simulated data
_LEAST_REPLICAS_PER_ENTRY = 400
_CHEAP_REPLICAS = 10_000  # in all
_MOST_REPLICATES = 32, 256  # of a large data set, and of a small one
_FEW_REPLICATES = 4
# With this many real data, J is half theirs. A network may have missed what its score does not see.
_DATA_TO_TRUST = 200
_DATA_TO_TRUST_BESIDE_A_NETWORK = 10
_NUMBERS_AT_ONCE = 2_000_000
_RIDGE = 1e-3
_MOST_OVER_MEDIAN = 10


@dataclass(frozen=True)
class Sandwich:
    sizes: dict[str, int]  # of the latents, on their unconstrained scale
    matrix: np.ndarray  # it turns the score's slope into one with the true precision
    factors: np.ndarray  # its eigenvalues: the weights that different directions need

    def surrogate(self, log_density: Tensor, latents: Mapping[str, tuple[Tensor, Any]]) -> Tensor:
        """A zero whose gradient corrects that of ``log_density``, given values and supports."""
        known = {name: latents[name] for name in self.sizes if name in latents}
        known = {name: pair for name, pair in known.items() if pair[0].requires_grad}
        if not known or not log_density.requires_grad:
            return log_density.new_zeros(())
        values = [value for value, _ in known.values()]
        slopes = torch.autograd.grad(
            log_density.sum(), values, retain_graph=True, materialize_grads=True
        )
        free, free_slopes = [], []
        for (name, (value, support)), slope in zip(known.items(), slopes, strict=True):
            transform = biject_to(support)
            unconstrained = transform.inv(value)
            leaf = unconstrained.detach().requires_grad_()
            (slope,) = torch.autograd.grad(transform(leaf), leaf, slope)
            free.append(unconstrained.reshape(-1, self.sizes[name]))  # by particle
            free_slopes.append(slope.reshape(free[-1].shape))

        is_known = np.repeat([name in known for name in self.sizes], list(self.sizes.values()))
        change = self.matrix[np.ix_(is_known, is_known)] - np.eye(is_known.sum())
        position = torch.cat(free, 1)
        correction = torch.cat(free_slopes, 1) @ position.new_tensor(change.T)
        total = (correction.nan_to_num(0, 0, 0) * (position - position.detach()).nan_to_num()).sum()
        return total.to(log_density.dtype)


def find_sandwich(
    probe: Probe,
    log_densities: Mapping[str, LogDensity],
    count: int,
    with_networks: Collection[str] = (),
    *,
    is_optional: bool = False,
    is_at_the_data: bool = True,
    adds_any_shift: bool = False,
) -> Sandwich | None:
    """None if no latent moves the draws. It raises ``TooManyError`` where it would cost too much.

    :param count: the draws that ``log_densities`` take.
    :param with_networks: sites at which a network learns the mean, and so shares it with latents.
    :param is_optional: the score is nearly right, so that only a precise correction helps.
    :param is_at_the_data: whether the latents are near their fit, so that real data can be used.
    :param adds_any_shift: also try shifts that are like the noise, for latents that are discrete.
    """
    most = int(np.clip(_CHEAP_REPLICAS / probe.size, *_MOST_REPLICATES))
    probe = probe.with_draws(2 * count + most)
    base = probe.run({}, with_gradients=False)
    if base is None or base.seen.keys() != log_densities.keys():
        return None
    directions, steps = directions_of_latents(probe, base)
    size = len(steps)
    if adds_any_shift:
        shifts = {
            site: (seen.samples[0] - seen.samples[1]) / 14 for site, seen in base.seen.items()
        }
        directions.append(_shifted(base, shifts, size))
        size += 1
    data_per_entry = _data_per_entry(directions, size)
    entries = np.flatnonzero(data_per_entry)
    if not len(entries):
        return None
    if not is_optional and max(base.scales.values()) > 1:
        _check_minibatch(base, data_per_entry)
    typical = np.median(data_per_entry[entries])
    num_data = sum(map(len, directions[0].owners.values()))
    affordable = max(_CHEAP_REPLICAS / num_data, _LEAST_REPLICAS_PER_ENTRY / typical)
    wanted = min(_REPLICAS_PER_ENTRY / typical, most)
    num_replicates = int(np.ceil(wanted if is_optional else min(wanted, affordable)))
    is_dear = num_replicates > _FEW_REPLICATES and num_replicates * num_data > _CHEAP_REPLICAS
    if size > _MOST_ENTRIES or (is_optional and is_dear):
        raise TooManyError

    offsets = [_mean_shift(one, with_networks) for one in directions if with_networks]
    directions += [_shifted(base, shift, size + number) for number, shift in enumerate(offsets)]
    curvature, simulated, real = np.zeros((3, size + len(offsets), size + len(offsets)))
    for site, log_density in log_densities.items():
        seen = base.seen[site]
        slopes = _Slopes(seen, site, log_density, directions, count, len(real))
        curvature += base.scales[site] * slopes.curvature(num_replicates)
        simulated += base.scales[site] * slopes.variance(seen.samples[-num_replicates:])
        real += base.scales[site] * slopes.variance(seen.target.to(seen.samples)[None])
    variance = simulated
    if is_at_the_data:
        half_trust = _DATA_TO_TRUST_BESIDE_A_NETWORK if with_networks else _DATA_TO_TRUST
        trust = typical / (typical + _DATA_TO_TRUST)
        variance = trust * real + (1 - trust) * _resized(simulated, real, directions, half_trust)

    kept = np.flatnonzero((variance.diagonal() > 0) & (curvature.diagonal() > 0))
    entries = kept[kept < size]
    if not len(entries):
        return None
    block = np.ix_(kept, kept)
    correction, factors = _correction(curvature[block], variance[block], len(entries))
    matrix = np.eye(size)
    matrix[np.ix_(entries, entries)] = correction
    matrix = matrix[: len(steps), : len(steps)] * steps / steps[:, None]
    return Sandwich({name: shift.numel() for name, shift in base.shifts.items()}, matrix, factors)


def _check_minibatch(base: Run, data_per_entry: np.ndarray) -> None:
    ends = np.cumsum([shift.numel() for shift in base.shifts.values()])
    for name, counts in zip(base.shifts, np.split(data_per_entry, ends), strict=False):
        if counts.any() and not counts.all():
            raise RefusalError(
                f"A minibatch has no datum for some entries of {name!r}, so the score's weight for "
                "them cannot be found. Give each batch some data of every entry, or use all."
            )


def _resized(
    simulated: np.ndarray, real: np.ndarray, directions: list[Direction], half_trust: float
) -> np.ndarray:
    """Entries that have too few data alone can tell together by how much the simulator is off."""
    scales = np.ones(len(real))
    for direction in directions:
        owners = np.concatenate(list(direction.owners.values()))
        entries = np.unique(owners[owners >= 0])
        entries = entries[simulated.diagonal()[entries] > 0]
        if len(entries):
            ratio = max((real.diagonal()[entries] / simulated.diagonal()[entries]).mean(), 0)
            trust = (owners >= 0).sum() / ((owners >= 0).sum() + half_trust)
            scales[entries] = np.sqrt(1 + trust * (ratio - 1))
    return simulated * np.outer(scales, scales)


def _data_per_entry(directions: list[Direction], size: int) -> np.ndarray:
    owners = [owners for one in directions for owners in one.owners.values()]
    return np.bincount(1 + np.concatenate([[-1], *owners]), minlength=1 + size)[1:]


def _mean_shift(direction: Direction, sites: Collection[str]) -> dict[str, Tensor]:
    shifts = {}
    for site, above in direction.above.items():
        by_datum = (above - direction.below[site]).mean(0).reshape(len(direction.owners[site]), -1)
        shifts[site] = (
            (by_datum.mean(0) / 2 * (site in sites)).expand(by_datum.shape).reshape(above.shape[1:])
        )
    return shifts


def _shifted(base: Run, shifts: dict[str, Tensor], entry: int) -> Direction:
    """Of all the data at once."""
    owners, below, above = {}, {}, {}
    for site, seen in base.seen.items():
        shift = shifts[site] if seen.is_seen is None else shifts[site] * seen.is_seen
        owners[site] = np.full(base.draws[site].shape[1:-1].numel(), entry)
        below[site], above[site] = seen.samples - shift, seen.samples + shift
    return Direction(owners, below, above)


class _Slopes:
    """Of each datum's log density at one site, in units of the directions' steps.

    The draws are two sets to score on, and then the replicates of the data.
    """

    def __init__(
        self,
        seen: Observation,
        site: str,
        log_density: LogDensity,
        directions: list[Direction],
        count: int,
        size: int,
    ) -> None:
        self._seen, self._log_density, self._count, self._size = seen, log_density, count, size
        moving = [one for one in directions if (one.owners[site] >= 0).any()]
        self._owners = np.array([one.owners[site] for one in moving])  # (direction, datum)
        self._ends = [(one.below[site], one.above[site]) for one in moving]

    def curvature(self, num_replicates: int) -> np.ndarray:
        """How the slopes change with the latents that made the data."""
        total = np.zeros((self._size, self._size))
        for owners, ends in zip(self._owners, self._ends, strict=True):
            below, above = (self._at(draws[-num_replicates:], 0) for draws in ends)
            change = self._by_entry((above - below).mean(1, keepdims=True) / 2)
            moved = np.flatnonzero(owners >= 0)
            movers = np.ones(len(moved)), (moved, owners[moved])
            total += (change.T @ sparse.csr_array(movers, shape=change.shape)).toarray()
        return total

    def variance(self, data: Tensor) -> np.ndarray:
        """The two factors come from different draws, whose own noise then adds nothing."""
        if not self._ends:
            return np.zeros((self._size, self._size))
        first, second = (self._by_entry(self._at(data, half)) for half in range(2))
        return (first.T @ second).toarray() / len(data)

    def _at(self, data: Tensor, half: int) -> np.ndarray:
        """(direction, replicate, datum)"""
        chosen = slice(half * self._count, (half + 1) * self._count)
        draws = self._seen.samples[chosen]
        shape = self._count, self._owners.shape[1], -1
        tangents = torch.stack(
            [(above - below)[chosen].reshape(shape) / 2 for below, above in self._ends]
        )
        parts = []
        for part in data.split(max(_NUMBERS_AT_ONCE // draws.numel(), 1)):
            with torch.enable_grad():
                copies = draws[:, None].expand(-1, *part.shape).clone().requires_grad_()
                total = self._log_density(Observation(copies, part, self._seen.is_seen)).sum()
                (slopes,) = torch.autograd.grad(total, copies)
            slopes = slopes.reshape(self._count, len(part), *tangents.shape[2:]).nan_to_num(0, 0, 0)
            parts.append(torch.einsum("krnd,cknd->crn", slopes, tangents))
        return torch.cat(parts, 1).cpu().double().numpy()

    def _by_entry(self, slopes: np.ndarray) -> sparse.csr_array:
        """(replicate·datum, entry)"""
        rows = np.arange(slopes[0].size).reshape(slopes.shape[1:])
        rows, owners = np.broadcast_arrays(rows, self._owners[:, None])
        places = rows[owners >= 0], owners[owners >= 0]
        return sparse.csr_array((slopes[owners >= 0], places), shape=(slopes[0].size, self._size))


def _correction(
    curvature: np.ndarray, variance: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """For the first entries, with its eigenvalues. The others are fitted, and add their error."""
    scales = np.sqrt(variance.diagonal())
    units = np.outer(scales, scales)
    curvature, variance = _positive(curvature / units), _positive(variance / units)
    inverse = np.linalg.inv(curvature)
    precision = np.linalg.inv((inverse @ variance @ inverse)[:size, :size])
    own = curvature[:size, :size]
    factors, vectors = linalg.eigh(precision, own)
    factors = factors.clip(max=_MOST_OVER_MEDIAN * np.median(factors))
    matrix = own @ (vectors * factors) @ vectors.T
    return matrix * scales[:size, None] / scales[:size], factors


def _positive(matrix: np.ndarray) -> np.ndarray:
    """Symmetric, and with a floor for directions of which the data say nothing."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors * (abs(values) + _RIDGE * np.median(matrix.diagonal()))) @ vectors.T
