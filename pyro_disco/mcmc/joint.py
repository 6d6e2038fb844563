"""A run of chains over several latents. They take turns, or run in a process for each core."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.chain import Chain
from pyro_disco.mcmc.runs import Run, sweeps_of_step
from pyro_disco.mcmc.sites import (
    BoundModel,
    Sites,
    Values,
    continuous_latents,
    latent_fields,
    latent_values,
)
from pyro_disco.runtime.forks import num_forks, side_by_side

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior
_STEPS_WORTH_FORKS = 100  # over all chains

NewChain = Callable[[BoundModel, Values, dict[str, Any]], Chain]  # from a start and NUTS's options


class _Step(NamedTuple):
    """What one chain has to show after a step."""

    draw: dict[str, np.ndarray]
    statistics: Statistics
    report: Statistics | None = None  # after its last step in another process


class JointRun(Run):
    """Each chain has random numbers of its own, so its draws do not depend on where it runs."""

    def __init__(
        self,
        new_chain: NewChain,
        model: BoundModel,
        sites: Sites,
        num_chains: int,
        warmup_steps: int,
        starts: Values,
        start_temperature: float,
        nuts_options: dict[str, Any],
    ) -> None:
        self._template = latent_values(sites)
        self._graphs = latent_fields(sites)
        self.fields = list(self._graphs)
        self.devices = {name: value.device for name, value in self._template.items()}

        cooling_share = _COOLING_SHARE if continuous_latents(sites) else 1
        self._schedule = cooling(start_temperature, 1.0, int(warmup_steps * cooling_share))

        options = dict(nuts_options)
        init_strategy = options.pop("init_strategy", model.init_strategy)
        model = replace(model, init_strategy=init_strategy)
        starts = self._read_values(starts, num_chains)
        self._chains = [
            new_chain(model, _row(starts, chain), options) for chain in range(num_chains)
        ]
        for chain in self._chains:
            chain.start(self._schedule[0], warmup_steps)
        seeds = torch.randint(2**62, (num_chains,), device="cpu").tolist()
        self._random_states = [torch.Generator().manual_seed(seed).get_state() for seed in seeds]
        self._statistics: list[list[Statistics]] = [[] for _ in self._chains]
        self._latest = [_Step(self._draw_of(chain), {}) for chain in self._chains]

    def advance(self, num_sweeps: int = 1) -> None:
        step = len(self._statistics[0])
        self._record([self._step(chain, step, num_sweeps) for chain in range(len(self._chains))])

    def steps(self, sweeps_by_step: Sequence[int]) -> Generator[None, None, None]:
        num_chains = len(self._chains)
        num_workers = min(num_forks(), num_chains)
        is_on_cpu = all(device.type == "cpu" for device in self.devices.values())
        if (
            num_workers < 2
            or not is_on_cpu
            or num_chains * sum(sweeps_by_step) < _STEPS_WORTH_FORKS
        ):
            yield from super().steps(sweeps_by_step)
            return
        shares = np.array_split(range(num_chains), num_workers)
        workers = [partial(self._steps_of, chains.tolist(), sweeps_by_step) for chains in shares]
        with closing(side_by_side(workers, len(sweeps_by_step))) as results:
            for by_worker in results:
                self._record([step for own in by_worker for step in own])
                yield

    def _steps_of(self, chains: list[int], sweeps_by_step: Sequence[int]) -> Iterator[list[_Step]]:
        first = len(self._statistics[0])
        for done, num_sweeps in enumerate(sweeps_by_step):
            steps = [self._step(chain, first + done, num_sweeps) for chain in chains]
            if done + 1 == len(sweeps_by_step):
                reports = [self._chains[chain].report() for chain in chains]
                steps = [
                    own._replace(report=last) for own, last in zip(steps, reports, strict=True)
                ]
            yield steps

    def _step(self, chain: int, step: int, num_sweeps: int) -> _Step:
        temperature = sweeps_of_step(self._schedule, step, 1)[-1]
        with self._own_random_numbers(chain):
            statistics = [self._chains[chain].step(temperature) for _ in range(num_sweeps)]
        if any(own.get("diverging") for own in statistics):  # thinning must not hide one
            statistics[-1]["diverging"] = True
        return _Step(self._draw_of(self._chains[chain]), statistics[-1])

    @contextmanager
    def _own_random_numbers(self, chain: int) -> Iterator[None]:
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._random_states[chain])
            yield
            self._random_states[chain] = torch.get_rng_state()

    def _draw_of(self, chain: Chain) -> dict[str, np.ndarray]:
        draw = {}
        for name in self._template:
            value = chain.sites[name].value
            draw[name] = (value.byte() if name in self.fields else value).numpy(force=True)
        return draw

    def _record(self, steps: list[_Step]) -> None:
        self._latest = steps
        for record, step in zip(self._statistics, steps, strict=True):
            record.append(step.statistics)

    def draws(self) -> dict[str, np.ndarray]:
        return {name: np.stack([own.draw[name] for own in self._latest]) for name in self._template}

    def report(self, chain: int) -> Statistics:
        record = self._statistics[chain]
        names = record[0] if record else ()
        traces = {name: np.array([step[name] for step in record]) for name in names}
        return traces | (self._latest[chain].report or self._chains[chain].report())

    def logging(self) -> dict[str, str]:
        last = self._statistics[0][-1]
        names = [name for name in ("energy", "step_size") if name in last]
        return {name.replace("_", " "): f"{last[name]:.6g}" for name in names}

    def restart_from(self, values: Values) -> None:
        checked = self._read_values(values, 1)
        self._chains[0].move_to(_row(checked, 0))
        self._latest[0] = _Step(self._draw_of(self._chains[0]), {})

    def _read_values(self, values: Values, num_chains: int) -> Values:
        return {name: self._read_value(name, value, num_chains) for name, value in values.items()}

    def _read_value(self, name: str, value: Tensor, num_chains: int) -> Tensor:
        like = self._template.get(name)
        if like is None or value.shape != (num_chains, *like.shape):
            shapes = {name: tuple(value.shape) for name, value in self._template.items()}
            raise ValueError(
                f"initial_params[{name!r}] fits no latent. Each chain takes any of the shapes "
                f"{shapes}."
            )
        if name in self.fields:
            labels = self._graphs[name]._flat_labels(f"initial_params[{name!r}]", value)
            value = labels.reshape(value.shape)
        return value.detach().to(like.dtype).to(like.device, copy=True)


def _row(values: Values, chain: int) -> Values:
    return {name: value[chain] for name, value in values.items()}
