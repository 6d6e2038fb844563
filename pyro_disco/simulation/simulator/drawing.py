"""Run a simulator many times: all at once, one by one, or in several processes."""

import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import joblib
import pyro
import torch
from torch import Tensor

from pyro_disco.runtime.progress import progress_bar
from pyro_disco.simulation.simulator.batching import NUM_REPLAYS, Batcher
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.seeds import GeneratorWatch, reseeded

Rows = dict[str, Any]  # for each site (simulation, *site), or a list if its shape varies
Given = dict[str, Tensor]
_TASKS_PER_WORKER = 25  # an interrupt loses at most one of each


def draw(
    simulator: Simulator,
    example: dict[str, Site],
    names: list[str],
    count: int,
    watch: GeneratorWatch,
    num_workers: int = 1,
) -> Iterator[Rows]:
    """In parts, so that the caller can keep them as they come."""
    batcher = Batcher(simulator, example, count)
    if not (count > NUM_REPLAYS and batcher.size > 1 and batcher.works(watch)):
        yield from draw_given(simulator, names, [{}] * count, num_workers)
        return
    for start in range(0, count, batcher.size):
        yield {name: rows[: count - start].cpu() for name, rows in batcher.draw(names).items()}


def draw_given(
    simulator: Simulator, names: list[str], givens: Sequence[Given], num_workers: int
) -> Iterator[Rows]:
    """One run for each of these values of some sites."""
    if num_workers == 1:
        parts: Any = (_run(simulator, names, given) for given in givens)
    else:
        size = math.ceil(len(givens) / (num_workers * _TASKS_PER_WORKER))
        starts = range(0, len(givens), size)
        seeds = torch.randint(2**62, (len(starts),), device="cpu").tolist()
        state = pyro.get_param_store().get_state(), torch.get_default_dtype()
        results = joblib.Parallel(num_workers, return_as="generator", max_nbytes=None)(
            joblib.delayed(_task)(simulator, names, givens[start : start + size], seed, *state)
            for start, seed in zip(starts, seeds, strict=True)
        )
        parts = _without_shared_noise(results)
    with progress_bar(title="Simulating", total=len(givens)) as bar:
        for part in parts:
            yield part
            bar.update(len(part[names[0]]))


def joined(parts: Sequence[Rows]) -> Rows:
    rows = {}
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        shapes = {piece.shape[1:] if isinstance(piece, Tensor) else None for piece in pieces}
        is_even = len(shapes) == 1 and None not in shapes
        rows[name] = torch.cat(pieces) if is_even else [row for piece in pieces for row in piece]
    return rows


def _task(
    simulator: Simulator,
    names: list[str],
    givens: Sequence[Given],
    seed: int,
    parameters: Any,
    dtype: torch.dtype,
) -> tuple[Rows, set[object]]:
    """The rows, and the states in which the first run left any generators."""
    pyro.get_param_store().set_state(parameters)
    torch.set_default_dtype(dtype)
    with reseeded(seed):
        parts: list[Rows] = []
        states = GeneratorWatch().states_reached(
            lambda: parts.append(_run(simulator, names, givens[0]))
        )
        parts += [_run(simulator, names, given) for given in givens[1:]]
    return joined(parts), {state[1] if isinstance(state, tuple) else state for state in states}


def _without_shared_noise(
    results: Generator[tuple[Rows, set[object]], None, None],
) -> Iterator[Rows]:
    seen: set[object] = set()
    for rows, states in results:
        if not seen.isdisjoint(states):
            with warnings.catch_warnings(action="ignore"):  # of the cancelled tasks
                results.close()
            raise ValueError(
                "model takes its seeds from a counter or by spawn(), of which each worker gets a "
                "copy, so their noise would repeat. Use num_workers=1, or seed each run with "
                "int(torch.randint(2**62, ()))."
            )
        seen |= states
        yield rows


def _run(simulator: Simulator, names: list[str], given: Given) -> Rows:
    sites = simulator.run(given)
    if missing := [name for name in names if name not in sites]:
        raise ValueError(
            f"Site {missing[0]!r} is missing from some runs. Leave it out of latents=, or give it "
            "a value in every run."
        )
    return {name: sites[name].value[None].cpu() for name in names}
