"""Change a switch, such as a mixture's component, together with the field whose data it governs.

Given the labels, a switch over a whole image never moves. So the labels follow it, through
densities between the old and the new, and the work on the way decides (Karagiannis and Andrieu
2013).
"""

from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pyro_disco.fields.chains.state import Chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.model.likelihood import FieldLikelihood, ImpossibleError
from pyro_disco.mcmc.model.sites import Sites, latent_fields, latent_values
from pyro_disco.mcmc.model.terms import Terms

_LEAST_PIXELS_PER_SWITCH = 4
_SHARES = np.sin(np.linspace(0, np.pi / 2, 25)[1:-1]) ** 2  # of the new density, on the way
_HIGHEST_ENERGY = 50.0  # on the way, so that a label may pass from forbidden to allowed
_SELDOM = 8  # steps between bridges, where the warm-up's were all but refused
_LEAST_CHANCE = 0.01


class BridgeBlock:
    """It sweeps the switches too. The field has a block of its own."""

    def __init__(self, setup: Setup, name: str, likelihood: FieldLikelihood) -> None:
        self.latents = [name]
        self._name = name
        self._sweep = SweepBlock(setup, name)
        self._likelihood = likelihood
        self._rng = setup.rng
        self._chains: Chains | None = None
        self._chances: list[float] = []
        self._interval = 1
        self._link(self._sweep.likelihood.terms, setup.sites)

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        model, sites, routes = setup.model, setup.sites, setup.routes
        switches = [
            name for name in latents if sites[name].has_labels and name not in routes.movers
        ]
        for field in [name for name in latent_fields(sites) if name in routes.constant]:
            most = sites[field].value.numel() / _LEAST_PIXELS_PER_SWITCH
            for name in switches:
                if sites[name].labels.numel() > most:
                    continue
                terms = Terms(model, sites, name, routes)
                likelihood = FieldLikelihood(model, sites, field, routes)
                follows = terms.split(terms.components()[1] >= 0)
                is_shared = any(
                    (follows[site] & (likelihood.owners_of(site) >= 0)).any()
                    for site in sites.keys() - {name, field, *likelihood.terms.moved, *terms.moved}
                )
                if is_shared and not terms.moved and not likelihood.terms.is_coupled:
                    return cls(setup, name, likelihood)
        return None

    def _link(self, terms: Terms, sites: Sites) -> None:
        """Number the parts: switches and graphs that share no term with those of another."""
        self._form = terms.form
        likelihood = self._likelihood
        graph = sites[likelihood.terms.name].label_graph
        of_switch, of_term = terms.components()
        by_site = terms.split(of_term) | {self._name: of_switch}
        of_term = np.concatenate([by_site[site] for site in likelihood.terms.form.sizes])
        graphs = likelihood.terms.form.owners // graph.event_shape.numel()
        is_shared = (of_term >= 0) & (graphs >= 0)
        size = len(of_switch) + graph.batch_shape.numel()
        pairs = of_term[is_shared], len(of_switch) + graphs[is_shared]
        links = sparse.csr_array((np.ones(is_shared.sum(), bool), pairs), shape=(size, size))
        self._num_parts, parts = connected_components(links, directed=False)
        self._part_of_switch = parts[of_switch]
        self._part_of_graph = parts[len(of_switch) :]
        self._part_of_term = np.append(parts, -1)[of_term]

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        return self._sweep.start(sites, temperature, warmup_steps)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        sites, _ = self._sweep.step(sites, step, temperature)
        if step == self._warmup_steps and self._chances:
            is_rare = np.mean(self._chances[len(self._chances) // 2 :]) < _LEAST_CHANCE
            self._interval = _SELDOM if is_rare else 1
        if step % self._interval or self._likelihood.terms.is_coupled:
            return sites, {}
        if self._sweep.likelihood.terms.form is not self._form:
            self._link(self._sweep.likelihood.terms, sites)
        try:
            return self._bridge(sites, step, temperature), {}
        except ImpossibleError:  # under the proposal
            return sites, {}

    def report(self) -> Statistics:
        return self._sweep.report()

    def _bridge(self, sites: Sites, step: int, temperature: float) -> Sites:
        likelihood, switch = self._likelihood, sites[self._name]
        field = sites[likelihood.terms.name]
        old = switch.labels.numpy(force=True).ravel()
        new = self._propose(old, switch.label_graph._potentials())
        values = latent_values(sites)
        likelihood.posterior(values)
        first, first_best = likelihood.energies, likelihood.best
        likelihood.posterior(values | {self._name: switch.value_of(torch.from_numpy(new))})
        constants = np.bincount(
            self._part_of_term + 1, likelihood.best - first_best, 1 + self._num_parts
        )

        before = (
            field.value.numpy(force=True).astype(np.uint8).reshape(likelihood.prior.fixed.shape)
        )
        after, work = self._anneal(before, first, likelihood.energies, temperature)
        if likelihood.check(torch.from_numpy(after)) is None:
            likelihood.terms.widen()
            return sites
        log_ratios = constants[1:] - np.bincount(self._part_of_graph, work, self._num_parts)
        chances = np.exp(np.minimum(log_ratios / temperature, 0))
        if step < self._warmup_steps:
            self._chances.append(chances[self._part_of_switch].mean())
        is_accepted = self._rng.random(self._num_parts) < chances
        switches = np.where(is_accepted[self._part_of_switch], new, old)
        labels = np.where(is_accepted[self._part_of_graph, None], after, before)
        values[self._name] = switch.value_of(torch.from_numpy(switches))
        values[field.name] = field.value_of(torch.from_numpy(labels))
        return likelihood.terms.model.run(values)

    def _propose(self, old: np.ndarray, prior: Potentials) -> np.ndarray:
        """Another value for one switch of each part."""
        order = self._rng.permutation(len(old))
        chosen = order[np.unique(self._part_of_switch[order], return_index=True)[1]]
        steps = self._rng.integers(1, max(prior.max_labels, 2), len(chosen))
        labels = (old[chosen] + steps) % prior.max_labels
        is_allowed = prior.allowed.reshape(-1, prior.max_labels)[chosen, labels]
        new = old.copy()
        new[chosen[is_allowed]] = labels[is_allowed]
        return new

    def _anneal(
        self, labels: np.ndarray, first: np.ndarray, last: np.ndarray, temperature: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The labels (B, V) at the end of the way between two energies, and each graph's work."""
        prior, beta = self._likelihood.prior, self._likelihood.beta
        ends = np.minimum([first, last], _HIGHEST_ENERGY)
        pixels = np.arange(labels.size)
        work = np.zeros(labels.size)
        energies = first
        for share in _SHARES:
            work -= energies[pixels, labels.ravel()]
            energies = (1 - share) * ends[0] + share * ends[1]
            work += energies[pixels, labels.ravel()]
            unary = prior.unary_array + energies.reshape(prior.unary.shape) / beta
            chains = self._chains_on(prior.with_unary(torch.from_numpy(unary)), labels)
            for backwards in (False, True):  # together they are their own reverse
                chains.sweep(np.full(1, temperature / beta), backwards=backwards)
            labels = chains.labels[0]
        work += last[pixels, labels.ravel()] - energies[pixels, labels.ravel()]
        return labels.copy(), work.reshape(labels.shape).sum(1)

    def _chains_on(self, potentials: Potentials, labels: np.ndarray) -> Chains:
        if self._chains and self._chains.can_set_energies(potentials):
            self._chains.set_energies(potentials)
        else:
            self._chains = Chains(potentials, 1, self._rng)
        self._chains.labels = labels[None]
        return self._chains
