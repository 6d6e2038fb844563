"""What a posterior is to learn: which sites of a model are its latents, and which its data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.simulation.model.latents import Support, read_support
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.simulations import check_sites, latents_of, plain, prepare

_MOST_NUMBERS = 64  # in the latents that are inferred by default
_RUNS_FOR_SUPPORTS = 12

Model = Callable[..., object]
Names = list[str] | None


class Task(NamedTuple):
    simulator: Simulator
    example: dict[str, Site]  # one run; after stored simulations, perhaps of the prior alone
    latents: list[str]  # in the model's order
    supports: dict[str, Support]

    @property
    def observed(self) -> list[str]:
        return list(self.simulator.observed or ())

    @property
    def prior(self) -> Simulator:
        return replace(self.simulator, ends_after=self.latents)

    def with_its_simulator(self) -> "Task":
        """It refuses a model that holds only the prior."""
        if set(self.observed) <= self.example.keys():
            return self
        model = self.simulator
        simulator, example = prepare(model.model, model.args, model.kwargs, self.observed)
        return self._replace(simulator=simulator, example=example)


def task_of_model(model: Model, args: Any, kwargs: Any, observed: Names, latents: Names) -> Task:
    return _task(*prepare(model, args, kwargs, observed), latents)


def task_of_stored(
    model: Model, args: Any, kwargs: Any, observed: Names, latents: Names, stored: list[str]
) -> Task:
    """Where the data are named, the model stops before any simulator."""
    if missing := [name for name in [*(observed or ()), *(latents or ())] if name not in stored]:
        raise ValueError(f"simulations has the sites {stored}, and lacks {missing}.")
    ends_after = latents or [name for name in stored if observed and name not in observed]
    simulator = Simulator(plain(model), args, dict(kwargs), observed)
    example = replace(simulator, ends_after=ends_after).run()
    priors = [name for name in latents_of(simulator, example) if not example[name].has_data]
    observed = observed or [name for name in stored if name not in (*priors, *(latents or ()))]
    if not observed:
        raise ValueError(f"Say which of {stored} are the data, as in observed=['x'].")
    devices = {name: site.value.device for name, site in example.items()}
    simulator = replace(simulator, observed=observed, devices=devices)
    if latents is None:
        latents = [name for name in stored if name not in observed]
        _check_size({name: example[name].value.numel() for name in latents if name in example})
    return _task(simulator, example, latents)


def are_alike(first: Any, second: Any) -> bool:
    """Of a model's arguments. Objects other than numbers and their containers must be the same."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return are_alike(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_alike, first, second))
    if isinstance(first, Tensor):
        return first.shape == second.shape and torch.allclose(first, second.to(first), 0, 0, True)
    return isinstance(first, str | int | float | np.generic | np.ndarray) and np.array_equal(
        first, second
    )


def _task(simulator: Simulator, example: dict[str, Site], latents: Names) -> Task:
    if latents is None:
        latents = latents_of(simulator, example)
        _check_size({name: example[name].value.numel() for name in latents})
    if not latents:
        raise ValueError("model has no latent. Give its parameters priors, by pyro.sample.")
    check_sites("latents", latents, example)
    if both := [name for name in latents if name in (simulator.observed or ())]:
        raise ValueError(f"{both} are in both latents and observed. Choose one.")
    names = [name for name in example if name in latents]
    runs = [example, *(simulator.run(until=names[-1]) for _ in range(_RUNS_FOR_SUPPORTS))]
    supports = {
        name: read_support(name, [run[name].distribution for run in runs if name in run])
        for name in names
    }
    return Task(simulator, example, names, supports)


def _check_size(sizes: dict[str, int]) -> None:
    kept = sorted(sizes, key=sizes.__getitem__)
    while len(kept) > 1 and sum(sizes[name] for name in kept) > _MOST_NUMBERS:
        kept.pop()
    if len(kept) < len(sizes):
        raise ValueError(
            f"The latents hold {sum(sizes.values())} numbers, too many to learn well. Say "
            f"which to infer, as in latents={kept}. The others are integrated out."
        )
