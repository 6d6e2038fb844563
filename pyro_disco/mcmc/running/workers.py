"""A run of chains that step one by one. They take turns, or run in a process for each core."""

import io
import pickle
import pkgutil
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numba.extending import is_jitted

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.running.runs import Run
from pyro_disco.runtime.forks import Job, num_forks, side_by_side

_STEPS_WORTH_FORKS = 100  # over all chains


class Step(NamedTuple):
    """What one chain has to show after a step."""

    draw: dict[str, np.ndarray]
    statistics: Statistics


class SeparateChainsRun(Run):
    """Each chain has random numbers of its own, so its draws do not depend on where it runs."""

    def __init__(self, chains: list[Any], shared: Sequence[object]) -> None:
        """``shared`` holds the user's objects, which a chain keeps when it comes back."""
        self._chains = chains
        self._shared = {id(item): item for item in shared}
        seeds = torch.randint(2**62, (len(chains),), device="cpu").tolist()
        self._random_states = [torch.Generator().manual_seed(seed).get_state() for seed in seeds]
        self._statistics: list[list[Statistics]] = [[] for _ in chains]
        self._latest = [Step(self._draw_of(chain), {}) for chain in chains]
        self._reports: dict[int, Statistics] = {}  # of the chains that another process has moved
        self._packed: dict[int, bytes | None] = {}  # their states; None if one was lost

    @abstractmethod
    def _sweep(self, chain: Any, step: int) -> Statistics: ...

    @abstractmethod
    def _draw_of(self, chain: Any) -> dict[str, np.ndarray]: ...

    def advance(self, num_sweeps: int = 1) -> None:
        step = len(self._statistics[0])
        self._record([self._step(chain, step, num_sweeps) for chain in range(len(self._chains))])

    def steps(self, sweeps_by_step: Sequence[int]) -> Generator[None, None, None]:
        self._unpack()
        num_chains = len(self._chains)
        is_on_cpu = all(device.type == "cpu" for device in self.devices.values())
        is_long = num_chains * sum(sweeps_by_step) >= _STEPS_WORTH_FORKS
        num_workers = (
            min(num_forks(), num_chains) if num_chains > 1 and is_on_cpu and is_long else 1
        )
        if num_workers < 2:
            yield from super().steps(sweeps_by_step)
            return

        shares = [share.tolist() for share in np.array_split(range(num_chains), num_workers)]
        jobs = [
            Job(partial(self._steps_of, chains, sweeps_by_step), partial(self._pack, chains))
            for chains in shares
        ]
        self._packed = dict.fromkeys(range(num_chains))
        with closing(side_by_side(jobs, len(sweeps_by_step), self._take_back)) as results:
            for by_worker in results:
                self._record([step for steps in by_worker for step in steps])
                yield

    def forget_after(self, num_steps: int) -> None:
        for record in self._statistics:
            del record[num_steps:]

    def _steps_of(self, chains: list[int], sweeps_by_step: Sequence[int]) -> Iterator[list[Step]]:
        first = len(self._statistics[0])
        for done, num_sweeps in enumerate(sweeps_by_step):
            yield [self._step(chain, first + done, num_sweeps) for chain in chains]

    def _step(self, chain: int, step: int, num_sweeps: int) -> Step:
        with self._random_numbers_of(chain):
            statistics = [self._sweep(self._chains[chain], step) for _ in range(num_sweeps)]
        if any(sweep.get("diverging") for sweep in statistics):  # thinning must not hide one
            statistics[-1]["diverging"] = True
        return Step(self._draw_of(self._chains[chain]), statistics[-1])

    @contextmanager
    def _random_numbers_of(self, chain: int) -> Iterator[None]:
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._random_states[chain])
            yield
            self._random_states[chain] = torch.get_rng_state()

    def _record(self, steps: list[Step]) -> None:
        self._latest = steps
        for record, step in zip(self._statistics, steps, strict=True):
            record.append(step.statistics)

    def _pack(self, chains: list[int]) -> dict[int, tuple[Statistics, bytes | None]]:
        return {
            chain: (
                self._chains[chain].report(),
                _dumps((self._chains[chain], self._random_states[chain]), self._shared),
            )
            for chain in chains
        }

    def _take_back(self, packed: dict[int, tuple[Statistics, bytes | None]]) -> None:
        for chain, (report, state) in packed.items():
            self._reports[chain] = report
            self._packed[chain] = state

    def _unpack(self) -> None:
        if None in self._packed.values():
            raise RuntimeError(
                "The chains ran in other processes, and their state could not be brought back. "
                "Run again after torch.set_num_threads(1), and they can always be extended."
            )
        for chain, state in self._packed.items():
            assert state is not None
            self._chains[chain], self._random_states[chain] = _loads(state, self._shared)
        self._packed = {}
        self._reports = {}

    def draws(self) -> dict[str, np.ndarray]:
        return {name: np.stack([step.draw[name] for step in self._latest]) for name in self.devices}

    def report(self, chain: int) -> Statistics:
        record = self._statistics[chain]
        names = record[0] if record else ()
        traces = {name: np.array([step[name] for step in record]) for name in names}
        return traces | (self._reports.get(chain) or self._chains[chain].report())

    def logging(self) -> dict[str, str]:
        last = self._statistics[0][-1]
        names = [name for name in ("energy", "step_size") if name in last]
        return {name.replace("_", " "): f"{last[name]:.6g}" for name in names}


def _dumps(value: object, shared: dict[int, object]) -> bytes | None:
    """A fork keeps every address, so an id names the same object in both processes."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return id(item) if id(item) in shared else None

        def reducer_override(self, item: Any) -> Any:
            # numba would send a loop by value, and the copy would be compiled again.
            if is_jitted(item) and item.__module__.startswith("pyro_disco."):
                return pkgutil.resolve_name, (f"{item.__module__}:{item.__name__}",)
            return super().reducer_override(item)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, RuntimeError):  # only extend needs it
        return None
    return file.getvalue()


def _loads(data: bytes, shared: dict[int, object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return shared[key]

    return Unpickler(io.BytesIO(data)).load()
