"""Metropolis steps of counts, and of noise that changes a field whose normaliser is unknown."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.normalisers import Normalisers, steps_of_tests
from pyro_disco.mcmc.blocks.parts import Parts
from pyro_disco.mcmc.model.sites import Site, Sites

_PROPOSALS = 6  # in a step
_TARGET_ACCEPTANCE = 0.3
_GAIN = 0.3
_LONGEST_STEP = 24  # as a power of 2


class WalkBlock:
    """One count of each part takes a step; or all the noise turns, as by Crank and Nicolson's rule.

    The steps' sizes adapt over the warm-up.
    """

    def __init__(self, setup: Setup, name: str) -> None:
        self.latents = [name]
        self._name = name
        self._parts = Parts(setup, name)
        self._normalisers = Normalisers(self._parts.terms.exchanged, setup.rng)
        self._rng = setup.rng
        self._log_sizes = np.zeros(len(self._parts.of_entry))

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        moving = {name for field in setup.routes.exchanged for name in setup.routes.movers[field]}
        for name in latents:
            site = setup.sites[name]
            if (site.is_white and name in moving) or (site.is_discrete and not site.has_labels):
                return cls(setup, name)
        return None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        self._tests = steps_of_tests(warmup_steps)
        return sites if sites[self._name].is_white else self._at_possible_counts(sites)

    def _at_possible_counts(self, sites: Sites) -> Sites:
        """A draw from the prior may be fewer than were seen, say."""
        parts, site = self._parts, sites[self._name]
        best, totals = site.value, parts.sums(sites)
        for step in [sign * 2**power for power in range(_LONGEST_STEP) for sign in (1, -1)]:
            if totals.min() > -FORBIDDEN / 2:
                break
            moved = site.value + step
            moved = moved.where(site.distribution.support.check(moved), site.value)
            found = parts.sums(parts.run(sites, moved))
            is_better = (found > totals) & (totals < -FORBIDDEN / 2)
            totals = np.where(is_better, found, totals)
            best = moved.where(self._by_entry(is_better, best), best)
        return parts.run(sites, best)

    def _by_entry(self, by_part: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(by_part[self._parts.of_entry]).to(like.device).view(like.shape)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        parts, start = self._parts, sites
        if self._normalisers.fields and step in self._tests:
            nearby = parts.run(sites, sites[self._name].distribution.sample())
            self._normalisers.test(sites, [nearby], step, self._warmup_steps)
        totals = parts.sums(sites)
        for _ in range(_PROPOSALS):
            old = sites[self._name].value
            new, entries, is_allowed = self._propose(sites[self._name])
            proposed = parts.run(sites, new)
            found = parts.sums(proposed)
            log_ratios = found - totals + self._normalisers.log_ratio(sites, proposed)
            chances = np.exp(np.minimum(log_ratios / temperature, 0))
            is_accepted = self._rng.random(len(chances)) < chances
            totals = np.where(is_accepted, found, totals)
            if is_accepted.all():  # with normalisers there is one part
                sites = proposed
                self._normalisers.accept()
            elif is_accepted.any():
                sites = parts.run(sites, new.where(self._by_entry(is_accepted, old), old))
                if not parts.are_apart(parts.sums(sites), totals):
                    return self.step(start, step, temperature)
            if step < self._warmup_steps:
                rates = chances[parts.of_entry[entries]] * is_allowed
                self._log_sizes[entries] += _GAIN * (rates - _TARGET_ACCEPTANCE)
                self._log_sizes = self._log_sizes.clip(-20, 0 if start[self._name].is_white else 15)
        parts.terms.check_fields(start, sites)
        return sites, {}

    def report(self) -> Statistics:
        return {}

    def _propose(self, site: Site) -> tuple[Tensor, np.ndarray, np.ndarray | bool]:
        """The value, the entries that were to change, and whether each could."""
        old, rng = site.value, self._rng
        if site.is_white:
            angle = np.pi / 2 * np.exp(self._log_sizes[0]) * rng.random()
            new = old * np.cos(angle) + torch.randn_like(old) * np.sin(angle)
            return new, np.arange(len(self._log_sizes)), True
        order = rng.permutation(old.numel())
        entries = order[np.unique(self._parts.of_entry[order], return_index=True)[1]]
        sizes = np.ceil(np.exp(self._log_sizes[entries]) * rng.exponential(size=len(entries)))
        steps = np.zeros(old.numel())
        steps[entries] = sizes * rng.choice([-1, 1], len(entries))
        new = old + torch.from_numpy(steps).to(old.dtype).to(old.device).view(old.shape)
        is_allowed = site.distribution.support.check(new)
        return new.where(is_allowed, old), entries, is_allowed.flatten().numpy(force=True)[entries]
