"""Moves of labels under a likelihood that couples them, such as a blur or a measured total.

One run of the model judges a proposal in many cells of pixels at once, since no two share a term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pyro_disco.fields.chains.sweepers import LabelLaneSweeper
from pyro_disco.fields.compiled.layout import HigherOrder, Pairwise
from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.blocks.normalisers import Normalisers
from pyro_disco.mcmc.blocks.stand_ins import Fitted, Proposal, Tilt
from pyro_disco.mcmc.compiled.cells import (
    Links,
    Lists,
    choose_cells,
    relabel_cells,
    sum_losses,
    sweep_cells,
)
from pyro_disco.mcmc.model.sites import Sites
from pyro_disco.mcmc.model.terms import Sums, Terms

_FEWEST_RUNS = 4  # of the model in a step
_MOST_RUNS = 32
_SEEDS_PER_CELL = 4
_LEAST_SHARE_OF_FLIPS = 0.15
_EXPLORATION = 0.25  # of the warm-up's proposals are of any kind
_MEMORY = 0.9  # of a kind's gains, from one of its proposals to the next


class _Kind(NamedTuple):
    name: str  # "flip", "swap", or the stand-in of a sweep
    size: int  # of a cell


class CellMoves:
    """The warm-up finds which kinds of proposal change most labels, and where."""

    potentials: Potentials
    _sweeper: LabelLaneSweeper

    def __init__(self, terms: Terms, posterior: Potentials, rng: np.random.Generator) -> None:
        self.form = terms.form
        self.sums = Sums(terms, terms.form.groups, terms.form.footprints.shape[0])
        self.normalisers = Normalisers(terms.exchanged, rng)
        self._rng = rng
        self._pack(posterior)

        footprints, num_labels = self.form.footprints, posterior.max_labels
        self._tilt = Tilt(footprints, num_labels)
        self._fitted = Fitted(footprints.shape[1], num_labels)
        self._no_stand_in = np.zeros_like(self._fitted.energies)
        widest = int(np.diff(footprints.indptr).max())
        self.num_runs = min(max(widest, _FEWEST_RUNS), _MOST_RUNS)
        sizes = [size for size in 4 ** np.arange(1, 16) if 2 * size < widest] + [widest]
        self._kinds = [_Kind("flip", 1), _Kind("swap", 2)]
        self._kinds += [_Kind(name, int(size)) for name in ("tilt", "fitted") for size in sizes]
        self._gains = np.ones(len(self._kinds))
        self._chances = np.zeros((2, footprints.shape[1]))  # of flips: their sum and their number
        self.plan(gain=1.0)

    def set_energies(self, posterior: Potentials) -> None:
        if posterior is self.potentials:
            return
        if posterior.packs_like(self.potentials):
            self.potentials = posterior
            self._sweeper.set_energies(posterior)
        else:
            self._pack(posterior)
            self.plan(self._gain)

    @property
    def packed(self) -> tuple[Pairwise, HigherOrder | None]:
        return self._sweeper.graph, self._sweeper.higher

    def links_of(self, is_free: np.ndarray) -> Links:
        only_free = sparse.diags_array(is_free, dtype=bool)
        footprints = self.form.footprints @ only_free
        return Links(*map(as_lists, (footprints.T, footprints, self._neighbours @ only_free)))

    def _pack(self, posterior: Potentials) -> None:
        self.potentials = posterior
        self._sweeper = LabelLaneSweeper(posterior)
        in_graph = posterior.adjacency(np.ones(posterior.num_variables, bool))
        graphs = sparse.eye_array(posterior.num_graphs, dtype=bool)
        self._neighbours = sparse.csr_array(sparse.kron(graphs, in_graph))
        is_free = posterior.fixed.ravel() < 0
        self.links = self.links_of(is_free)
        self.free = np.flatnonzero(is_free).astype(np.uint32)
        is_coupled = np.diff(self.links.footprints.starts)[self.free] > 0
        self.coupled, self._uncoupled = self.free[is_coupled], self.free[~is_coupled]
        # About as many cells fit as each pixel's widest footprint has room for.
        widths = sparse.diags_array(np.diff(self.links.pixels.starts), dtype=float)
        widest = (widths @ self.form.footprints).max(0).toarray().ravel()
        self._room = (1 / widest[self.coupled]).sum()

    def plan(self, gain: float) -> None:
        """Choose how often to make each proposal, and where. A ``gain`` of 0 ends the adapting."""
        self._gain = gain
        shares = self._gains**2 + 1e-12
        shares = (1 - _LEAST_SHARE_OF_FLIPS) * shares / shares.sum()
        shares[0] += _LEAST_SHARE_OF_FLIPS
        exploration = _EXPLORATION if gain else _EXPLORATION / 5
        self._shares = (1 - exploration) * shares + exploration / len(shares)

        total, count = self._chances[:, self.coupled]
        unrest = np.sqrt((total + 0.01) / (count + 0.05))
        repeats = 1 + (8 * unrest / unrest.sum() * len(unrest)).astype(int)
        self._seeds = self.coupled.repeat(repeats)
        if gain:
            self._chances *= 0.97

    def draw_seeds(self, count: int) -> np.ndarray:
        """Pixels that a term couples, and more often those whose labels are restless."""
        return self._seeds[self._rng.integers(len(self._seeds), size=count)]

    def note_unrest(self, pixels: np.ndarray | slice, chances: np.ndarray) -> None:
        self._chances[0, pixels] += chances
        self._chances[1, pixels] += 1

    def move(
        self,
        state: np.ndarray,
        sites: Sites,
        run: Callable[[np.ndarray], Sites],
        temperature: float,
        beta: float,
        responses: np.ndarray | None = None,
    ) -> np.ndarray:
        """Change the flat labels, at which the model has these sites.

        Returns each footprint's log density at the end. ``responses`` gets the most that a proposal
        changed it. ``beta`` multiplies the field's energy.
        """
        self._sweep(state, self._uncoupled, self._no_stand_in, temperature, beta)
        totals = self.sums(sites)
        num_runs = self.num_runs if len(self._seeds) else 0
        for number in self._rng.choice(len(self._kinds), num_runs, p=self._shares):
            kind = self._kinds[number]
            num_seeds = math.ceil(_SEEDS_PER_CELL * self._room / math.sqrt(kind.size))
            seeds = self.draw_seeds(num_seeds)
            uniforms = self._rng.random((len(seeds), 3))
            cells, cell_of = choose_cells(
                self.links, seeds, uniforms, kind.size, kind.name == "swap"
            )
            proposal, energies = self._propose(kind, state, cells, temperature, beta)
            if not len(proposal.pixels):
                self._learn(number, proposal, cells, *np.zeros((2, len(energies))))
                continue

            proposed = run(state)
            new_totals = self.sums(proposed)
            if responses is not None:
                np.maximum(responses, abs(totals - new_totals), out=responses)
            changes = sum_losses(totals, new_totals, cell_of, len(energies))
            changes -= self.normalisers.log_ratio(sites, proposed)
            chances = np.exp(np.minimum(-(energies + changes) / temperature, 0))
            is_accepted = self._rng.random(len(chances)) < chances

            is_refused = ~is_accepted[proposal.cells]
            state[proposal.pixels[is_refused]] = proposal.old[is_refused]
            totals = np.where(np.append(is_accepted, False).take(cell_of), new_totals, totals)
            if is_accepted.all():  # with normalisers there is one cell
                sites = proposed
                self.normalisers.accept()
            self._learn(number, proposal, cells, changes, chances)
        return totals

    def _propose(
        self, kind: _Kind, state: np.ndarray, cells: Lists, temperature: float, beta: float
    ) -> tuple[Proposal, np.ndarray]:
        """In place. With each cell's energy, which the test adds to that of the coupling terms."""
        pixels, num_cells = cells.items, len(cells.starts) - 1
        old = state[pixels]
        stand_in = {"tilt": self._tilt, "fitted": self._fitted}.get(kind.name)
        if stand_in:
            self._sweep(state, pixels, stand_in.energies, temperature, beta)
        else:
            num_labels = self.potentials.max_labels
            if kind.name == "swap":
                wanted = old.reshape(-1, 2)[:, ::-1].flatten()
            else:
                steps = self._rng.integers(1, max(num_labels, 2), len(old))
                wanted = ((old + steps) % num_labels).astype(np.uint8)
            energies = beta * relabel_cells(*self.packed, state, cells, wanted)
        changed = np.flatnonzero(state[pixels] != old)
        numbers = np.searchsorted(cells.starts, changed, "right") - 1
        proposal = Proposal(pixels[changed], numbers, old[changed], state[pixels[changed]])
        return proposal, -stand_in.changes(proposal, num_cells) if stand_in else energies

    def _sweep(
        self, state: np.ndarray, pixels: np.ndarray, stand_in: np.ndarray, heat: float, beta: float
    ) -> None:
        uniforms = self._rng.random(len(pixels))
        sweep_cells(*self.packed, state, pixels, stand_in, 1 / beta, heat / beta, uniforms)

    def _learn(
        self,
        number: int,
        proposal: Proposal,
        cells: Lists,
        changes: np.ndarray,
        chances: np.ndarray,
    ) -> None:
        if not self._gain:
            return
        moved = chances[proposal.cells].sum()
        self._gains[number] = _MEMORY * self._gains[number] + (1 - _MEMORY) * moved
        self._fitted.learn(proposal, changes, self._gain)
        if self._kinds[number].name == "tilt":
            self._tilt.learn(proposal, self._gain)
        elif self._kinds[number].name == "flip":
            self.note_unrest(cells.items, chances)


def as_lists(matrix: sparse.sparray) -> Lists:
    """In place, if it is in rows already."""
    rows = matrix.tocsr()
    rows.eliminate_zeros()
    rows.sort_indices()
    return Lists(rows.indptr.astype(np.uint32), rows.indices.astype(np.uint32))
