"""See which random number generators a model uses, whether or not their numbers show."""

import gc
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# NumPy is compiled, but seeds each new generator under this decorator, which a profiler sees.
_NUMPY_SEEDS = np.errstate()(lambda: None).__code__


class GeneratorWatch:
    """Of NumPy, ``random`` and torch: their global generators, the user's, and any that are new."""

    def __init__(self) -> None:
        torchs = [torch.default_generator, *torch.cuda.default_generators]
        self._generators = [*torchs, *_generators_among(gc.get_objects())]

    def states_reached(self, run: Callable[[], object]) -> set[object]:
        """The states to which ``run`` moves generators. Only a seed leads to a state twice."""
        originals = list(map(_state, self._generators))
        for generator in self._generators:  # else a seed might lead to where it already is
            _advance(generator)
        starts = [_fingerprint(generator) for generator in self._generators]
        reached: set[object] = set()
        try:
            with _new_generators(reached), _GivenGenerators(reached):
                run()
        finally:
            for generator, original, start in zip(self._generators, originals, starts, strict=True):
                if (end := _fingerprint(generator)) == start:
                    _set_state(generator, original)
                else:
                    reached.add((id(generator), end))
        return reached


@contextmanager
def reseeded(seed: int) -> Iterator[None]:
    """For a worker process, in which the user's generators are copies that would all agree."""
    rng = np.random.default_rng(seed)
    for generator in _generators_among(gc.get_objects()):
        own_seed = int(rng.integers(2**62))
        if generator is not rng.bit_generator:
            _set_state(generator, _state(type(generator)(own_seed)))
    torch.manual_seed(int(rng.integers(2**62)))
    with _SeedsGivenGenerators(rng):
        yield


class _SeedsGivenGenerators(TorchFunctionMode):
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._seen: list[torch.Generator] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        generator = (kwargs or {}).get("generator")
        if isinstance(generator, torch.Generator) and generator not in self._seen:
            self._seen.append(generator.manual_seed(int(self._rng.integers(2**62))))
        return function(*args, **(kwargs or {}))


@contextmanager
def _new_generators(reached: set[object]) -> Iterator[None]:
    """A generator that is made and dropped within a run can only be caught while it is seeded."""
    made = []

    def notice(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code in (_NUMPY_SEEDS, random.Random.seed.__code__):
            made.extend(_generators_among(gc.get_objects(0)))
        elif event == "c_return" and function is os.urandom:
            reached.add(object())
        elif event == "c_return" and _seeds_torch(function):  # fork_rng may hide it afterwards
            reached.add(_fingerprint(function.__self__))

    profiler: Any = sys.getprofile()
    was_collecting = gc.isenabled()
    gc.disable()
    gc.collect(0)  # from here on, the youngest generation holds just what the run makes
    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(None)
        if hasattr(profiler, "enable"):  # cProfile's cannot be called
            profiler.enable()
        else:
            sys.setprofile(profiler)
        if was_collecting:
            gc.enable()
    reached.update(map(_fingerprint, set(made)))


class _GivenGenerators(TorchFunctionMode):
    """The garbage collector does not list torch's, but each is passed as ``generator=``."""

    def __init__(self, reached: set[object]) -> None:
        self._reached = reached

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if kwargs and isinstance(kwargs.get("generator"), torch.Generator):
            self._reached.add(_fingerprint(kwargs["generator"]))
        return result


def _seeds_torch(function: Any) -> bool:
    return function.__name__ == "manual_seed" and isinstance(function.__self__, torch.Generator)


def _generators_among(objects: list[Any]) -> list[Any]:
    # isinstance would wake lazy modules and proxies, and a subclass of Random may have no state.
    return [
        item
        for item in objects
        if type(item) is random.Random or issubclass(type(item), np.random.BitGenerator)
    ]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.state = state


def _advance(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    elif isinstance(generator, random.Random):
        generator.random()
    else:
        generator.random_raw()


def _fingerprint(generator: Any) -> bytes:
    state = _state(generator)
    return bytes(state.numpy()) if isinstance(state, torch.Tensor) else pickle.dumps(state)
