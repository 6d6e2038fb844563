"""A chain that looks for the joint mode of labels and other latents."""

from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.blocks.bridge import BridgeBlock
from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.blocks.continuous import ContinuousBlock
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.blocks.walk import WalkBlock
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.sites import Sites, Values, field_energy
from pyro_disco.runtime.precision import in_float64

_ITERATIONS = 10  # of L-BFGS, in a step
_FAILURE = 1e30


class _ModeBlock(ContinuousBlock):
    """It samples while the labels are hot, and climbs once they are below temperature 1."""

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        if temperature > 1:
            return super().step(sites, step, temperature)[0], {}
        density = self.density
        density.counts_jacobians = False  # the mode is that of the values as the model has them
        best = density.start_from(sites)

        def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            point = density.at(position.copy())
            best = max(best, point, key=lambda one: one.log_density)
            return min(-point.log_density, _FAILURE), -point.gradient

        minimize(cost, best.position, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
        return best.sites, {}

    def report(self) -> Statistics:
        return {}


class AnnealedChain:
    """Its sites are the best that it has seen."""

    def __init__(self, model: BoundModel, start: Values, nuts_options: dict[str, Any]) -> None:
        with torch.no_grad():
            outputs = [site.output.name for site in model.run(start).values() if site.output]
        if outputs:
            raise ValueError(
                f"The Implicit site {outputs[0]!r} has no density, and so no mode. Sample with "
                "Gibbs(model)."
            )
        kinds: Any = [_ModeBlock, WalkBlock, BridgeBlock, SweepBlock]
        self._chain = JointChain(model, start, nuts_options, False, kinds)
        if exchanged := self._chain.routes.exchanged:
            raise ValueError(
                f"The field {exchanged[0]!r} is large and depends on other latents, so its density "
                "is unknown, and no mode can be found. Sample with Gibbs(model), or fix those "
                "latents with poutine.condition."
            )
        self.sites = self._chain.sites
        self._num_steps = 0

    def start(self, temperature: float, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._chain.start(temperature, warmup_steps)
        self.sites, self._least = self._chain.sites, self._energy()

    def step(self, temperature: float) -> Statistics:
        self._chain.step(temperature)
        self._num_steps += 1
        energy = self._energy()
        if energy < self._least:
            self.sites, self._least = self._chain.sites, energy
        has_cooled = self._num_steps > self._warmup_steps
        return {"energy": self._least if has_cooled else energy, "temperature": temperature}

    def move_to(self, values: Values) -> None:
        self._chain.move_to(values)
        self.sites, self._least = self._chain.sites, self._energy()

    def report(self) -> Statistics:
        return self._chain.report()

    @torch.no_grad()
    def _energy(self) -> float:
        """Minus the log density, but for a constant."""
        total = 0.0
        for name, site in self._chain.sites.items():
            if name not in self._chain.routes.constant:
                total -= float(in_float64(site.log_terms()).sum())
            elif site.is_latent:
                total += field_energy(site)
        return total
