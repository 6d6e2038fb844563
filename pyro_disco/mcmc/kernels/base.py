"""What the field kernels share: Pyro's protocol around a run."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_disco.mcmc.model.bound import BoundModel, Model
from pyro_disco.mcmc.model.sites import Values
from pyro_disco.mcmc.running.kept_draws import MemoryGuard
from pyro_disco.mcmc.running.runs import Run
from pyro_disco.pyro_internals import chain_of_this_worker
from pyro_disco.runtime.checks import as_tensor
from pyro_disco.runtime.workers import SentToWorkers, use_one_thread_in_a_worker


class FieldKernel(SentToWorkers, MCMCKernel):
    """Pyro's runners drive one chain through ``setup`` and ``sample``. ``start`` runs many.

    :param model: a Pyro model with a latent :class:`FactorGraph`.
    """

    draws_are_posterior = True
    _run: Run
    _starts: tuple[Values, ...] = ()
    _is_asked_for_types = False
    _memory_guard: MemoryGuard | None = None  # it outlives a chain, as the chain's draws do

    def __init__(self, model: Model) -> None:
        if isinstance(model, torch.distributions.Distribution) or not callable(model):
            raise TypeError(
                'model must be a Pyro model. Wrap a graph as: lambda: pyro.sample("y", graph).'
            )
        self.model = model
        # So that after parallel chains, Pyro calls setup here too, to learn the latents' types.
        self.transforms = None
        self._save_params: list[str] | None = None
        self._latest: Values = {}

    @abstractmethod
    def start(self, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values) -> Run:
        """Start some chains. The runners call this.

        :param model: the model with its arguments.
        :param num_chains: how many chains to start.
        :param warmup_steps: the steps before the first kept draw.
        :param starts: the initial values of any latents, each (num_chains, *site's shape).
        """

    def setup(self, warmup_steps: int, *args: object, **kwargs: object) -> None:
        """Start one chain, at ``initial_params`` if they are set.

        :param warmup_steps: the steps before the first kept draw.
        :param args: for the model.
        :param kwargs: for the model.
        """
        use_one_thread_in_a_worker()
        start = _start_of_this_chain(self._starts) or {}
        starts = {name: as_tensor("initial_params", value)[None] for name, value in start.items()}
        self._starts = ()  # else the next sequential chain would start there too

        model = BoundModel(self.model, args, kwargs)
        self._run = self.start(model, 1, warmup_steps, starts)
        self._latest = {}
        # Pyro joins all sites in one tensor, which may be of floats.
        integers = [name for name, dtype in self._run.dtypes.items() if not dtype.is_floating_point]
        self.transforms = dict.fromkeys(integers, SimpleNamespace(inv=Tensor.long))
        if not set(self.save_params) <= self._run.devices.keys():
            raise ValueError(
                f"save_params can name only the model's latent sites, {list(self._run.devices)}."
            )
        if self._is_asked_for_types and not warmup_steps:
            self.cleanup()
        self._is_asked_for_types = False

    def sample(self, params: Values) -> Values:
        """Take a step, and return the new values of the latents.

        :param params: the values to step from, each in its site's shape.
        """
        if self._has_caller_moved(params):
            self._run.restart_from({name: value[None] for name, value in params.items()})
        self._run.advance()
        draw = self._params()
        self._count_as_handed_over(draw)
        return draw

    def logging(self) -> dict[str, str]:
        """What the progress bar shows."""
        return self._run.logging()

    def diagnostics(self) -> dict[str, Any]:
        """The chain's traces, warm-up included."""
        return self._run.report(0)

    def cleanup(self) -> None:
        """Drop the chain."""
        vars(self).pop("_run", None)
        self._latest = {}

    @property
    def save_params(self) -> list[str]:
        """Sorted, because Pyro packs the sites in this order and unpacks them in sorted order."""
        return sorted(self._run.devices if self._save_params is None else self._save_params)

    @save_params.setter
    def save_params(self, names: Sequence[str]) -> None:
        self._save_params = list(names)

    @property
    def initial_params(self) -> Values | None:
        """Where the next chain will start; or, once it runs, where it is."""
        start = _start_of_this_chain(self._starts)
        is_running = start is None and hasattr(self, "_run")
        return self._params() if is_running else start

    @initial_params.setter
    def initial_params(self, params: Values) -> None:
        self._starts = _with_start(self._starts, params)

    @property
    def transforms(self) -> dict[str, Any] | None:
        """Pyro reads these when a run ends. A later run must not get its starts or its count."""
        if len(self._starts) > 1:
            self._starts = ()
        self._memory_guard = None
        self._is_asked_for_types = vars(self)["transforms"] is None
        return vars(self)["transforms"]

    @transforms.setter
    def transforms(self, transforms: dict[str, Any] | None) -> None:
        vars(self)["transforms"] = transforms

    def _has_caller_moved(self, params: Values) -> bool:
        """Whether these are other tensors than the last step returned, or were changed in place."""
        if not params:
            return True
        return any(
            value is not self._latest.get(name) or value._version for name, value in params.items()
        )

    def _params(self) -> Values:
        # Inference mode's tensors have no _version.
        is_inference = torch.is_inference_mode_enabled()
        self._latest = {}
        with torch.inference_mode(False) if is_inference else nullcontext():
            for name, values in self._run.draws().items():
                copied = torch.from_numpy(np.array(values[0])).to(self._run.dtypes[name])
                self._latest[name] = copied.to(self._run.devices[name])
        return dict(self._latest)

    def _count_as_handed_over(self, draw: Values) -> None:
        if self._memory_guard is None:
            self._memory_guard = MemoryGuard()
        self._memory_guard.add(sum(draw[name].nbytes for name in self.save_params))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"_latest": {}}
        state.pop("_run", None)
        state.pop("_memory_guard", None)
        return state


def _with_start(starts: tuple[Values, ...], start: Values) -> tuple[Values, ...]:
    """A start that is no further row of the same tensors replaces those before it.

    Pyro's parallel runner sets every chain's start on one kernel, row after row, and only then
    starts the workers. So a kernel keeps all the rows, and each worker takes its own.
    """
    if starts and start and _is_later_row(start, starts[-1]):
        return *starts, start
    return (start,)


def _start_of_this_chain(starts: tuple[Values, ...]) -> Values | None:
    chain = chain_of_this_worker()
    if chain is None or len(starts) < 2:
        return starts[-1] if starts else None
    return starts[chain] if chain < len(starts) else None


def _is_later_row(start: Values, previous: Values | None) -> bool:
    if not previous or start.keys() != previous.keys():
        return False
    for name, value in start.items():
        before = previous[name]
        if not isinstance(value, Tensor) or not isinstance(before, Tensor):
            continue
        is_shared = value.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()
        if not is_shared or value.storage_offset() < before.storage_offset():
            return False
    return True
