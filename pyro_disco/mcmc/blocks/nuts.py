"""Pyro's NUTS on some of a model's continuous latents, given all the others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.model.conditional import Conditional
from pyro_disco.mcmc.model.sites import Sites, Values
from pyro_disco.pyro_internals import RecordingNUTS
from pyro_disco.runtime.checks import RefusalError

_WHITENED = "whitened"
_WHITENED_STEP_SIZE = 0.5  # stable until the sd is a quarter of the usual one


def check_nuts_options(options: dict[str, Any]) -> None:
    if options.get("jit_compile"):
        raise ValueError(
            "jit_compile would bake the first labels into NUTS, and give wrong draws. Leave it out."
        )
    if refused := options.keys() & {"model", "potential_fn", "transforms"}:
        raise ValueError(
            f"Gibbs sets {min(refused)!r} for NUTS itself. Leave it out of nuts_options."
        )


class Nuts:
    """It adapts over its first ``num_adapting`` steps."""

    def __init__(
        self, density: Conditional, sites: Sites, num_adapting: int, options: dict[str, Any]
    ) -> None:
        self._density = density
        self._nuts = RecordingNUTS(potential_fn=self._potential, **options)
        self._steps_to_adapt = num_adapting
        self._num_evaluations = 0
        self._nuts.initial_params = self._parameters(density.hold(sites))
        with torch.enable_grad():
            self._nuts.setup(num_adapting)

    @property
    def step_size(self) -> float:
        return float(self._nuts.step_size)

    def step(self, sites: Sites) -> tuple[Sites, Statistics]:
        start = self._parameters(self._density.hold(sites))
        self._num_evaluations = 0
        self._nuts.clear_cache()  # the labels have changed the potential
        with torch.enable_grad():
            moved, statistics = self._nuts.sample_with_statistics(start)
        self._steps_to_adapt -= 1
        del statistics["lp"], statistics["energy"]  # their zero moves with the labels
        with torch.no_grad():
            free = self._free({name: value.detach() for name, value in moved.items()})
            return self._density.run(free), statistics

    def report(self) -> Statistics:
        return self._nuts.report() if self._steps_to_adapt < 0 else {}

    def _parameters(self, free: Values) -> Values:
        """The coordinates that NUTS moves in."""
        return free

    def _free(self, parameters: Values) -> Values:
        return parameters

    def _potential(self, parameters: Values) -> Tensor:
        self._num_evaluations += 1
        is_at_start = self._num_evaluations == 1
        like = next(iter(parameters.values()))
        try:
            totals = self._density.totals(self._density.run(self._free(parameters)))
        except ValueError as error:
            if is_at_start or isinstance(error, RefusalError):
                raise
            # An overflow is a divergence. The sum gives NUTS something to differentiate.
            return torch.inf + torch.stack([value.sum() for value in parameters.values()]).sum()
        if is_at_start:
            # NUTS needs only differences within a step, which float32 can then resolve.
            self._offsets = totals.detach().nan_to_num(0, 0, 0)
        return (self._offsets - totals).sum().to(like.dtype).to(like.device)


class WhitenedNuts(Nuts):
    """It moves in coordinates in which the covariance ``root @ root.T`` is the identity."""

    def __init__(
        self, density: Conditional, sites: Sites, num_adapting: int, root: np.ndarray
    ) -> None:
        self._root = torch.from_numpy(root)
        options = {
            "step_size": _WHITENED_STEP_SIZE,
            "adapt_step_size": num_adapting > 0,
            "adapt_mass_matrix": False,
        }
        super().__init__(density, sites, num_adapting, options)

    def _parameters(self, free: Values) -> Values:
        self._origin = self._density.flatten(free)
        return {_WHITENED: torch.zeros_like(self._origin)}

    def _free(self, parameters: Values) -> Values:
        return self._density.unflatten(self._origin + self._root @ parameters[_WHITENED])
