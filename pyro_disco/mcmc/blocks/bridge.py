"""Change a switch, such as a mixture's component, together with the field whose data it governs.

Given the labels, a switch over a whole image never moves. So the data let go of the labels step by
step, the switch changes, and the data take hold again. The work on the way decides (Karagiannis and
Andrieu 2013). The model itself is asked at both ends, so the steps between may be approximate.
"""

from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.melting import Melting
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.model.likelihood import FieldLikelihood, ImpossibleError
from pyro_disco.mcmc.model.sites import Sites, latent_fields, latent_values
from pyro_disco.mcmc.model.terms import Sums, Terms
from pyro_disco.runtime.checks import RefusalError

_LEAST_PIXELS_PER_SWITCH = 4
_SHARES = np.linspace(0, 1, 21)[1:-1] ** 2.5  # of the data's energy, on the way up
_SELDOM = 8  # steps between bridges, where the warm-up's were all but refused
_LEAST_CHANCE = 0.01
_PATIENCE = 100  # steps, or the warm-up, for a switch that no bridge can carry


class BridgeBlock:
    """It sweeps the switches too. The field has a block of its own."""

    def __init__(self, setup: Setup, name: str, likelihood: FieldLikelihood) -> None:
        self.latents = [name]
        self._name = name
        self._sweep = SweepBlock(setup, name)
        self._likelihood = likelihood
        self._melting = Melting(likelihood, setup.rng)
        self._rng = setup.rng
        self._heat = setup.model.heat
        self._chances: list[float] = []
        self._interval = 1
        self._link(setup.sites)
        self._has_moved = np.zeros(len(self._part_of_switch), bool)
        by_site = likelihood.terms.split(self._is_switched)
        setup.bridged.update(site for site, follows in by_site.items() if follows.any())

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        model, sites, routes = setup.model, setup.sites, setup.routes
        moving = {name for movers in routes.movers.values() for name in movers}
        switches = [name for name in latents if sites[name].has_labels]
        for field in [name for name in latent_fields(sites) if name in routes.constant]:
            most = sites[field].value.numel() / _LEAST_PIXELS_PER_SWITCH
            for name in switches:
                if sites[name].labels.numel() > most or name in {*moving, *routes.movers}:
                    continue
                likelihood = FieldLikelihood(model, sites, field, routes)
                if likelihood.terms.moved:
                    continue
                of_switch = _switch_of_terms(Terms(model, sites, name, routes), likelihood.terms)
                if ((of_switch >= 0) & (likelihood.terms.components()[1] >= 0)).any():
                    return cls(setup, name, likelihood)
        return None

    def _link(self, sites: Sites) -> None:
        """Number the parts: switches and graphs that share no term with those of another."""
        switches, terms = self._sweep.likelihood.terms, self._likelihood.terms
        self._forms = switches.form, terms.form
        of_switch, _ = switches.components()
        switch_of_term = _switch_of_terms(switches, terms)
        of_pixel, pixel_of_term = terms.components()
        self._is_switched = switch_of_term >= 0
        is_shared = self._is_switched & (pixel_of_term >= 0)

        # The nodes are the pixels' components, then the graphs, and then the switches' components.
        graphs = (
            len(of_pixel)
            + np.arange(len(of_pixel)) // sites[terms.name].label_graph.event_shape.numel()
        )
        first_switch = graphs[-1] + 1
        ends = np.append(of_pixel, pixel_of_term[is_shared])
        other_ends = np.append(graphs, first_switch + switch_of_term[is_shared])
        size = first_switch + len(of_switch)
        links = sparse.csr_array((np.ones(len(ends), bool), (ends, other_ends)), shape=(size, size))
        parts = connected_components(links, directed=False)[1]
        used, numbers = np.unique(
            np.append(parts[graphs], parts[first_switch + of_switch]), return_inverse=True
        )
        self._num_parts = len(used)
        self._part_of_pixel, self._part_of_switch = np.split(numbers, [len(graphs)])
        nodes = np.where(self._is_switched, first_switch + switch_of_term, pixel_of_term)
        part_of_term = np.where(nodes >= 0, np.searchsorted(used, parts[nodes]), -1)
        self._sums = Sums(terms, part_of_term, self._num_parts)

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        return self._sweep.start(sites, temperature, warmup_steps)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        before = sites[self._name].labels
        sites, _ = self._sweep.step(sites, step, temperature)
        if step == self._warmup_steps and self._chances:
            is_rare = np.mean(self._chances[len(self._chances) // 2 :]) < _LEAST_CHANCE
            self._interval = _SELDOM if is_rare else 1
        if self._sweep.likelihood.terms.form is not self._forms[0]:
            self._link(sites)
        if step % self._interval == 0:
            try:
                sites = self._bridge(sites, step < self._warmup_steps, temperature)
            except ImpossibleError:  # under the proposal
                self._chances.append(0.0)
        if temperature == 1 and self._heat.beta == 1:
            self._has_moved |= (sites[self._name].labels != before).flatten().numpy(force=True)
            if step == max(self._warmup_steps, _PATIENCE):
                self._check_is_weighed()
        return sites, {}

    def report(self) -> Statistics:
        return self._sweep.report()

    def _check_is_weighed(self) -> None:
        """Without sweeps below all its data, a bridge is no evidence against the other values."""
        terms = self._likelihood.terms
        by_site = terms.split(self._is_switched & (terms.form.groups >= 0))
        known = self._melting.linear_sites
        sites = [
            site for site, is_coupled in by_site.items() if is_coupled.any() and site not in known
        ]
        if sites and not self._has_moved.all():
            raise RefusalError(
                f"The switch {self._name!r} never moves, and below site {sites[0]!r} the labels of "
                f"{terms.name!r} cannot follow it, so its chances are unknown. Give that site "
                "Normal or Poisson noise about weighted sums of the pixels; or fix the switch with "
                "poutine.condition, and sample each case."
            )

    def _bridge(self, sites: Sites, adapts: bool, temperature: float) -> Sites:
        likelihood, melting, switch = self._likelihood, self._melting, sites[self._name]
        field = sites[likelihood.terms.name]
        old = switch.labels.numpy(force=True).ravel()
        new = self._propose(old, switch.label_graph._potentials())
        values = latent_values(sites)
        proposed = values | {self._name: switch.value_of(torch.from_numpy(new))}
        known = melting.linear_sites
        ends = [melting.end_at(one, self._is_switched, adapts) for one in (values, proposed)]
        if melting.linear_sites != known:  # the first end lacks what the second has found
            return sites

        before = field.value.numpy(force=True).astype(np.uint8).ravel()
        after = before.copy()
        way = [(ends[0], share) for share in _SHARES[::-1]] + [
            (ends[1], share) for share in _SHARES
        ]
        work = sum(melting.sweep(after, end, share, temperature) for end, share in way)
        arrived = likelihood.check(torch.from_numpy(after))
        if arrived is None:
            likelihood.terms.widen()
            self._link(sites)
            return sites
        log_ratios = self._sums(arrived) - self._sums(sites)
        log_ratios += np.bincount(self._part_of_pixel, work, self._num_parts)
        chances = np.exp(np.minimum(log_ratios / temperature, 0))
        if adapts:
            self._chances.append(chances[self._part_of_switch].mean())
        is_accepted = self._rng.random(self._num_parts) < chances
        switches = np.where(is_accepted[self._part_of_switch], new, old)
        labels = np.where(is_accepted[self._part_of_pixel], after, before)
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


def _switch_of_terms(switches: Terms, field: Terms) -> np.ndarray:
    """For each of the field's terms, the component of the switches that it follows, or −1."""
    of_switch, of_term = switches.components()
    by_site = switches.split(of_term) | {switches.name: of_switch}
    return np.concatenate([by_site[site] for site in field.form.sizes])
