"""Elliptical slice sampling (Murray, Adams and MacKay 2010) of an implicit distribution's noise.

It needs no gradient and no tuning. Entries of a batch that share no term slice side by side.
"""

from typing import Self

import numpy as np
import torch

from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.parts import Parts
from pyro_disco.mcmc.model.sites import Sites

_MOST_SHRINKS = 50  # by then the angle is below float32's steps


class SliceBlock:
    def __init__(self, setup: Setup, name: str) -> None:
        self.latents = [name]
        self._name = name
        self._parts = Parts(setup, name)
        self._rng = setup.rng

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        names = [name for name in latents if setup.sites[name].is_white]
        return cls(setup, names[0]) if names else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        return sites

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        """It ignores the temperature, as the prior is not tempered."""
        parts, rng = self._parts, self._rng
        white = sites[self._name].value
        here = white.reshape(len(parts.of_entry), -1)
        across = torch.randn_like(here)
        totals = parts.sums(sites)
        levels = totals - rng.exponential(size=len(totals))
        angles = rng.uniform(0, 2 * np.pi, len(totals))
        lowest, highest = angles - 2 * np.pi, angles
        is_open = np.ones(len(totals), bool)
        for shrinks in range(_MOST_SHRINKS + 1):
            angles = np.where(is_open & (shrinks == _MOST_SHRINKS), 0, angles)
            turns = torch.from_numpy(angles[parts.of_entry, None]).to(here.dtype).to(here.device)
            moved = parts.run(sites, (here * turns.cos() + across * turns.sin()).view(white.shape))
            found = parts.sums(moved)
            if not parts.are_apart(found[~is_open], totals[~is_open]):
                return self.step(sites, step, temperature)
            totals = found
            is_open &= totals < levels
            if not is_open.any():
                break
            lowest = np.where(angles < 0, angles, lowest)
            highest = np.where(angles < 0, highest, angles)
            angles = np.where(is_open, rng.uniform(lowest, highest), angles)
        parts.terms.check_fields(sites, moved)
        return moved, {}

    def report(self) -> Statistics:
        return {}
