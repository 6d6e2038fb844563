"""Draw pairs of latents and data from a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pyro_disco.implicit.handler import ScoredModel
from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.memory import check_fits
from pyro_disco.simulation.simulator.drawing import Rows, draw, joined
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.seeds import GeneratorWatch

Values = dict[str, Tensor]  # each (simulation, *site)
_COPIES_IN_TRAINING = 4
_RUNS_FOR_SEEDS = 4


@dataclass(frozen=True)
class Simulations:
    latents: Values
    data: Values  # with NaN beyond the end of a shorter data set
    num_failed: int
    row_axes: dict[str, int]  # of the sites whose length varies

    def __len__(self) -> int:
        return len(next(iter(self.data.values())))

    def shuffled(self) -> "Simulations":
        """The first ones are held out."""
        order = torch.randperm(len(self))
        latents, data = (
            {name: rows[order] for name, rows in part.items()} for part in (self.latents, self.data)
        )
        return replace(self, latents=latents, data=data)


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
    simulator = Simulator(plain(model), args, dict(kwargs), observed)
    example = simulator.run()
    observed = observed or [name for name, site in example.items() if site.has_data]
    if not observed:
        raise ValueError(
            f"No site has obs=. Say which of {_some(example)} are the data, as in observed=['x']."
        )
    check_sites("observed", observed, example)
    devices = {name: site.value.device for name, site in example.items()}
    return replace(simulator, observed=observed, devices=devices), example


def plain(model: Callable[..., object]) -> Callable[..., object]:
    return model.args[1] if isinstance(model, ScoredModel) else model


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
    rows = joined(list(draw_from_the_prior(simulator, example, latents, count)))
    simulations = as_simulations(rows, latents)
    if simulations.row_axes:
        raise ValueError(
            f"Site {min(simulations.row_axes)!r} changes its shape. Check one size at a time."
        )
    return simulations


def draw_from_the_prior(
    simulator: Simulator,
    example: dict[str, Site],
    latents: list[str],
    count: int,
    num_workers: int = 1,
) -> Iterator[Rows]:
    names = [*latents, *(simulator.observed or ())]
    num_bytes = count * sum(example[name].value.nbytes for name in names)
    check_fits(_COPIES_IN_TRAINING * num_bytes, f"{count} simulations", "Ask for fewer.")
    watch = GeneratorWatch()
    _check_is_not_seeded(simulator, example, latents, watch)
    return draw(simulator, example, names, count, watch, num_workers)


def as_simulations(rows: Rows, latents: list[str]) -> Simulations:
    """Without the runs that failed."""
    is_sound, values, row_axes = {}, {}, {}
    for name, site_rows in rows.items():
        if isinstance(site_rows, Tensor):
            values[name], is_sound[name] = site_rows, _are_sound(site_rows)
            continue
        if name in latents:
            raise ValueError(f"The latent {name!r} changes its shape. Leave it out of latents=.")
        values[name], row_axes[name] = _padded(name, site_rows)
        is_sound[name] = torch.cat([_are_sound(row[None]) for row in site_rows])

    is_kept = torch.stack(list(is_sound.values())).all(0)
    num_failed = int((~is_kept).sum())
    culprits = [name for name in rows if not is_sound[name].all()]
    failure = (
        f"{num_failed} of {len(is_kept)} simulations gave NaN or infinite values at {culprits}"
    )
    if not is_kept.any():
        raise ValueError(
            f"{failure}. Mend the simulator, or narrow the prior. For gaps, simulate whole data "
            "and pass min_rows."
        )
    if num_failed:
        warn(f"{failure}, and are left out. That does not bias the posterior of finite data.")
    return Simulations(
        {name: values[name][is_kept] for name in latents},
        {name: site_rows[is_kept] for name, site_rows in values.items() if name not in latents},
        num_failed,
        row_axes,
    )


def _are_sound(rows: Tensor) -> Tensor:
    return rows.isfinite().reshape(len(rows), rows[0].numel()).all(1)


def _padded(name: str, rows: list[Tensor]) -> tuple[Tensor, int]:
    """With NaN up to the longest, and the axis whose length varies."""
    shapes = {row.shape for row in rows}
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    if len(axes) != 1 or len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"Site {name!r} changes its shape in more than the length of one axis. Pad or "
            "summarise it."
        )
    by_row = [row.double().movedim(axes[0], 0) for row in rows]
    return pad_sequence(by_row, True, torch.nan).movedim(1, axes[0] + 1), axes[0]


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


def _some(example: dict[str, Site]) -> str:
    names = list(example)
    return f"{names[:20]}{' and more' if names[20:] else ''}"
