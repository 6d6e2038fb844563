"""Keep draws inside bounds that other sites set, as in Uniform(0, other)."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_disco.simulation.model.latents import Latent, bounds_of, same_bound
from pyro_disco.simulation.simulator.runs import Simulator

Values = dict[str, Tensor]
_NUM_REPEATS = 5
_MOST_ROUNDS = 20


def checkable(simulator: Simulator, latents: list[Latent], given: Values) -> list[str]:
    """The latents whose bounds follow from ``given``, and from no site that is left out."""
    names = []
    for name in (latent.name for latent in latents if latent.support.moves):
        runs = [simulator.run(given, until=name) for _ in range(_NUM_REPEATS)]
        first, *others = (bounds_of(run[name].distribution.support) for run in runs)
        if all(all(map(same_bound, first, other)) for other in others):
            names.append(name)
    return names


def draw_inside(
    draw: Callable[[], Values], simulator: Simulator, names: list[str], data: Values
) -> Values:
    """As many draws as ``draw`` gives. The model says which to reject."""
    kept: list[Values] = []
    for _ in range(_MOST_ROUNDS):
        draws = draw()
        count = len(draws[names[0]])
        for index in range(count):
            one = {name: values[index] for name, values in draws.items()}
            if all(_is_inside(simulator, name, one | data) for name in names):
                kept.append(one)
            if len(kept) == count:
                return {name: torch.stack([sample[name] for sample in kept]) for name in draws}
    raise ValueError(
        f"Nearly all draws of {names} fall outside the bounds that other sites set. Check that the "
        "model could have made these data."
    )


def _is_inside(simulator: Simulator, name: str, given: Values) -> bool:
    support = simulator.run(given, until=name)[name].distribution.support
    return bool(support.check(given[name]).all())
