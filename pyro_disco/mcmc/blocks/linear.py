"""Compiled proposals below a blur, a pooling or a total, with Normal or Poisson noise.

Their weights are found by trial, which proves nothing. So the model judges each whole proposal,
and if it refuses many, the chain moves cell by cell instead.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Normal, Poisson

from pyro_disco.mcmc.blocks.cells import CellMoves, as_lists
from pyro_disco.mcmc.compiled.cells import choose_cells, choose_partners
from pyro_disco.mcmc.compiled.linear import Linear, sweep_linear
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Site, Sites, within_counts

_MOST_WEIGHTS = 2**24
_MOST_TRIALS = 2**15  # runs of the model, to find the weights
_NEGLIGIBLE = 1e-6  # of the largest effect of a whole image, as is an FFT's rounding
_FEWEST_VISITS = 256
_LEAST_ACCEPTANCE = 0.5
_GRACE = 2  # proposals that count as accepted


class LinearStandIn:
    """Of those coupling sites whose means are found to be weighted sums."""

    def __init__(self, likelihood: FieldLikelihood) -> None:
        self._likelihood = likelihood
        self.names: list[str] = []

    def find(self, cells: CellMoves) -> None:
        """At the likelihood's last probe. A site whose means no label moves there must wait."""
        likelihood = self._likelihood
        found = likelihood.terms.model.memo.setdefault((LinearStandIn, likelihood.terms.name), {})
        for name in cells.sums.bins.keys() - found.keys():
            if _is_known(likelihood.sites_by_label[0][name]):
                weights = _Weights(likelihood, cells, name)
                found |= {name: weights.find()} if weights.respond else {}
        names = [name for name in cells.sums.bins if found.get(name) is not None]
        if len(names) > len(self.names):
            self.names = names
            by_pixel = sparse.csr_array(sparse.vstack([found[name] for name in names]).T)
            self._data_of, self._weights = as_lists(by_pixel), by_pixel.data

    def by_datum(self, by_term: np.ndarray) -> np.ndarray:
        by_site = self._likelihood.terms.split(by_term)
        return np.concatenate([by_site[name] for name in self.names])

    def read(self) -> Linear:
        """At the likelihood's last probe."""
        by_label = self._likelihood.sites_by_label
        parts = []
        for name in self.names:
            site = by_label[0][name]
            levels = [_flat(sites[name], sites[name].distribution.mean) for sites in by_label]
            is_poisson = isinstance(site.distribution, Poisson)
            factors = _flat(site, site.scale) * _flat(site, 1 if site.mask is None else site.mask)
            if not is_poisson:
                factors = factors / _flat(site, site.distribution.scale) ** 2
            data = np.where(factors > 0, _flat(site, site.value), 0)
            parts.append((np.stack(levels, 1), data, factors, np.full(len(data), is_poisson)))
        return Linear(self._data_of, self._weights, *map(np.concatenate, zip(*parts, strict=True)))


class LinearMoves:
    def __init__(self, likelihood: FieldLikelihood, cells: CellMoves) -> None:
        self.stand_in = LinearStandIn(likelihood)
        self._likelihood = likelihood
        self._cells = cells
        self._chances = [1.0] * _GRACE

    @property
    def is_accepted(self) -> bool:
        recent = self._chances[-20:]
        return bool(self.stand_in.names) and sum(recent) / len(recent) >= _LEAST_ACCEPTANCE

    def move(
        self,
        state: np.ndarray,
        sites: Sites,
        temperature: float,
        rng: np.random.Generator,
        adapts: bool,
    ) -> Sites | None:
        """From flat labels, at which the model has these sites. None if its form has changed."""
        cells, likelihood = self._cells, self._likelihood
        # Every pixel is drawn once, and then the restless ones are drawn and swapped.
        restless = cells.draw_seeds(max(len(state) // 4, _FEWEST_VISITS))
        partners = choose_partners(cells.links, restless, rng.random((len(restless), 2)))
        more = np.stack([restless, restless, restless, partners], 1).reshape(-1, 2)
        pairs = np.concatenate([cells.free[:, None].repeat(2, 1), more])
        if rng.random() < 0.5:  # either order undoes the other
            pairs = pairs[::-1, ::-1].copy()
        new = state.copy()
        changes = sweep_linear(
            *cells.packed,
            self.stand_in.read(),
            new,
            pairs,
            likelihood.beta,
            temperature,
            rng.random(len(pairs)),
        )
        proposed = likelihood.check(torch.from_numpy(new))
        if proposed is None:
            return None
        log_ratio = (cells.sums(proposed) - cells.sums(sites)).sum() + changes.sum()
        chance = float(np.exp(min(log_ratio / temperature, 0)))
        if adapts:
            self._chances.append(chance)
            cells.note_unrest(slice(None), new != state)
        return proposed if rng.random() < chance else sites


def _is_known(site: Site) -> bool:
    return isinstance(site.distribution, Normal | Poisson) and site.given is None


def _flat(site: Site, values: Tensor | float) -> np.ndarray:
    """One for each of the site's terms."""
    array = values.numpy(force=True) if isinstance(values, Tensor) else values
    return np.broadcast_to(np.asarray(array, float), site.log_terms().shape).ravel()


class _Weights:
    """Of one site: each pixel's share in moving a mean, from the first label's to another's."""

    def __init__(self, likelihood: FieldLikelihood, cells: CellMoves, name: str) -> None:
        self._likelihood, self._cells, self._name = likelihood, cells, name
        levels = [
            _flat(sites[name], sites[name].distribution.mean) for sites in likelihood.sites_by_label
        ]
        self._label = int(np.argmax([abs(level - levels[0]).sum() for level in levels]))
        self._first = levels[0]
        self._whole = levels[self._label] - levels[0]
        self.respond = bool(self._whole.any())
        self._groups = likelihood.terms.split(cells.form.groups)[name]
        self._size = cells.form.footprints.shape[1]

    def find(self) -> sparse.csr_array | None:
        """(datum, pixel). None if the means are no such sums, or finding them would take long."""
        half = np.random.default_rng(0).random(self._size) < 0.5
        effects = self._effects(half)
        if not self._agree(effects + self._effects(~half), self._whole):
            return None
        footprints = sparse.vstack([self._cells.form.footprints, np.zeros((1, self._size), bool)])
        footprints = sparse.csr_array(footprints)
        sizes = np.diff(footprints.indptr)[self._groups]
        if sizes.sum() <= _MOST_WEIGHTS:
            even = sparse.diags_array(1 / sizes.clip(min=1)) @ footprints[self._groups]
            if self._agree(self._whole * (even @ half) * (sizes > 0), effects * (sizes > 0)):
                return even
        return self._by_trial() if sizes.max() <= _MOST_TRIALS else None

    def _by_trial(self) -> sparse.csr_array | None:
        """Each run changes pixels that share no term."""
        found = []
        links = self._cells.links_of(np.ones(self._size, bool))
        waiting = np.flatnonzero(np.diff(links.footprints.starts)).astype(np.uint32)
        is_moved = abs(self._whole) > _NEGLIGIBLE * abs(self._whole).max()
        num_weights = 0
        while len(waiting):
            cells, cell_of = choose_cells(links, waiting, np.zeros((len(waiting), 3)), 1, False)
            is_chosen = np.zeros(self._size, bool)
            is_chosen[cells.items] = True
            effects = self._effects(is_chosen)
            numbers = np.append(cell_of, -1)[self._groups]
            is_felt = abs(effects) > _NEGLIGIBLE * abs(self._whole).max()
            data = np.flatnonzero(is_felt & is_moved & (numbers >= 0))
            found.append((effects[data] / self._whole[data], data, cells.items[numbers[data]]))
            waiting = waiting[~is_chosen[waiting]]
            num_weights += len(data)
            if num_weights > _MOST_WEIGHTS:
                return None
        weights, *places = map(np.concatenate, zip(*found, strict=True))
        return sparse.csr_array((weights, places), shape=(len(self._whole), self._size))

    def _effects(self, is_changed: np.ndarray) -> np.ndarray:
        labels = within_counts(self._likelihood.graph, torch.from_numpy(is_changed * self._label))
        site = self._likelihood.run_at(labels)[self._name]
        return _flat(site, site.distribution.mean) - self._first

    def _agree(self, first: np.ndarray, second: np.ndarray) -> bool:
        largest = abs(self._whole).max() + abs(self._first).max()
        return bool(abs(first - second).max() <= 10 * _NEGLIGIBLE * largest)
