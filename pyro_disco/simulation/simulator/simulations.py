"""Draw pairs of latents and data from a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_disco.implicit.handler import ScoredModel
from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.simulation.simulator.batching import NUM_REPLAYS, Batcher
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.seeds import GeneratorWatch

Values = dict[str, Tensor]  # each (simulation, *site)
_COPIES_IN_TRAINING = 4
_RUNS_FOR_SEEDS = 4


@dataclass(frozen=True)
class Simulations:
    latents: Values
    data: Values
    num_failed: int

    def __len__(self) -> int:
        return len(next(iter(self.data.values())))


def as_names(argument: str, names: Sequence[str] | str | None) -> list[str] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) else list(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ValueError(f'{argument} must name some sites, as in ["x"], not {names!r}.')
    return list(dict.fromkeys(listed))


def prepare(
    model: Callable[..., object], args: tuple[Any, ...], kwargs: Any, observed: list[str] | None
) -> tuple[Simulator, dict[str, Site]]:
    """The model as a simulator of named data, and one run of it."""
    if isinstance(model, ScoredModel):
        model = model.args[1]
    simulator = Simulator(model, args, dict(kwargs), observed)
    example = simulator.run()
    observed = observed or [name for name, site in example.items() if site.has_data]
    if not observed:
        raise ValueError(
            f"No site has obs=. Say which of {_some(example)} are the data, as in observed=['x']."
        )
    check_sites("observed", observed, example)
    devices = {name: site.value.device for name, site in example.items()}
    return replace(simulator, observed=observed, devices=devices), example


def check_sites(argument: str, names: list[str], example: dict[str, Site]) -> None:
    if unknown := [name for name in names if name not in example]:
        raise ValueError(
            f"{argument} names {unknown}, but the model's sites are {_some(example)}. To name a "
            "value that the model computes, use pyro.deterministic(name, tensor)."
        )


def latents_of(simulator: Simulator, example: dict[str, Site]) -> list[str]:
    """Those that have a prior."""
    return [
        name
        for name, site in example.items()
        if not (site.is_deterministic or site.is_stage or name in (simulator.observed or ()))
    ]


def simulate(
    simulator: Simulator, example: dict[str, Site], latents: list[str], count: int
) -> Simulations:
    """``count`` runs, less those that gave NaN or infinite values."""
    observed = list(simulator.observed or ())
    names = [*latents, *observed]
    num_bytes = count * sum(example[name].value.nbytes for name in names)
    check_fits(_COPIES_IN_TRAINING * num_bytes, f"{count} simulations", "Ask for fewer.")
    watch = GeneratorWatch()
    _check_is_not_seeded(simulator, example, latents, watch)
    parts = list(_draw(simulator, example, names, count, watch))
    values = {name: torch.cat([part[name] for part in parts])[:count].cpu() for name in names}

    is_finite = {name: draws.isfinite().reshape(count, -1).all(1) for name, draws in values.items()}
    is_kept = torch.stack(list(is_finite.values())).all(0)
    num_failed = count - int(is_kept.sum())
    culprits = [name for name in names if not is_finite[name].all()]
    failure = f"{num_failed} of {count} simulations gave NaN or infinite values at {culprits}"
    if num_failed == count:
        raise ValueError(f"{failure}. Mend the simulator, or narrow the prior.")
    if num_failed:
        warn(f"{failure}, and are left out. That does not bias the posterior of finite data.")
    return Simulations(
        {name: values[name][is_kept] for name in latents},
        {name: values[name][is_kept] for name in observed},
        num_failed,
    )


def _check_is_not_seeded(
    simulator: Simulator, example: dict[str, Site], latents: list[str], watch: GeneratorWatch
) -> None:
    def repeats_itself(held: list[str]) -> bool:
        """Sites are held, since they may set how many numbers are drawn after the seed."""
        run = partial(simulator.run, {name: example[name].value for name in held})
        states = [state for _ in range(_RUNS_FOR_SEEDS) for state in watch.states_reached(run)]
        return len(set(states)) < len(states)

    # The seed may itself be drawn at a site that is not inferred.
    drawn = [name for name, site in example.items() if not site.is_stage]
    with torch.random.fork_rng([]):
        is_seeded = repeats_itself(drawn) and repeats_itself(latents)
    if is_seeded:
        raise ValueError(
            "model seeds a random number generator, so every simulation gets the same noise, and "
            "intervals would be far too narrow. Make and seed generators outside the model, or "
            "pass a new seed each time, as in int(torch.randint(2**31, ())). If the numbers are "
            "meant to be constants, draw them once, outside the model."
        )


def _draw(
    simulator: Simulator,
    example: dict[str, Site],
    names: list[str],
    count: int,
    watch: GeneratorWatch,
) -> Iterator[Values]:
    batcher = Batcher(simulator, example, count)
    is_batched = count > NUM_REPLAYS and batcher.size > 1 and batcher.works(watch)
    size = batcher.size if is_batched else 1
    with progress_bar(title="Simulating", total=count) as bar:
        for start in range(0, count, size):
            yield batcher.draw(names) if is_batched else _draw_one(simulator, example, names)
            bar.update(min(size, count - start))


def _draw_one(simulator: Simulator, example: dict[str, Site], names: list[str]) -> Values:
    sites = simulator.run()
    for name in names:
        if name not in sites or sites[name].value.shape != example[name].value.shape:
            raise ValueError(
                f"Site {name!r} is missing from some runs, or changes its shape. Leave it out of "
                "latents=, or pad or summarise it to one shape."
            )
    return {name: sites[name].value[None] for name in names}


def _some(example: dict[str, Site]) -> str:
    names = list(example)
    return f"{names[:20]}{' and more' if names[20:] else ''}"
