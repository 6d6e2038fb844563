"""What the field kernels share: Pyro's protocol around a run."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_disco.mcmc.runs import Run
from pyro_disco.mcmc.sites import BoundModel, Values
from pyro_disco.mcmc.starts import own_start, with_start
from pyro_disco.runtime.checks import as_tensor
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.workers import SentToWorkers, use_one_thread_in_a_worker

_BACK_TO_LABELS = SimpleNamespace(
    inv=Tensor.long
)  # Pyro joins all sites in one tensor, which may be of floats


KEEP_FEWER = 'Keep fewer with the thinning of VectorizedMCMC, or use graph.marginals("gibbs"), which keeps none.'
_BYTES_PER_STOCK_VALUE = 24  # three int64 copies, at the peak


class FieldKernel(SentToWorkers, MCMCKernel):
    """Pyro's runners drive one chain through ``setup`` and ``sample``; ``start`` gives a run of many."""

    draws_are_posterior = True
    _run: Run
    _starts: tuple[Values, ...] = ()

    def __init__(self, model: Callable[..., Any]) -> None:
        if isinstance(model, torch.distributions.Distribution) or not callable(model):
            raise TypeError(
                'model must be a Pyro model. Wrap a graph as: lambda: pyro.sample("y", graph).'
            )
        self.model = model
        self.transforms = {}
        self._save_params: list[str] | None = None
        self._latest: Values = {}

    @abstractmethod
    def start(self, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values) -> Run:
        """``starts`` holds initial values with a leading axis of chains."""

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        use_one_thread_in_a_worker()
        start = own_start(self._starts) or {}
        starts = {name: as_tensor("initial_params", value)[None] for name, value in start.items()}
        self._starts = ()  # else the next sequential chain would start there too
        self._run, self._latest = (
            self.start(BoundModel(self.model, args, kwargs), 1, warmup_steps, starts),
            {},
        )
        self.transforms = dict.fromkeys(self._run.fields, _BACK_TO_LABELS)
        if not set(self._save_params or ()) <= self._run.devices.keys():
            raise ValueError(
                f"save_params can name only the model's latent sites, {list(self._run.devices)}."
            )
        size = _BYTES_PER_STOCK_VALUE * sum(
            self._run.draws()[name].size for name in self.save_params
        )
        check_fits(size * _draws_kept_by_caller(), "The draws that Pyro's MCMC keeps", KEEP_FEWER)

    @property
    def save_params(self) -> list[str]:
        """Sorted, because Pyro packs the sites in this order and unpacks them in sorted order."""
        return sorted(self._run.devices if self._save_params is None else self._save_params)

    @save_params.setter
    def save_params(self, names: Sequence[str]) -> None:
        self._save_params = list(names)

    @property
    def initial_params(self) -> Values | None:
        start = own_start(self._starts)
        is_running = start is None and hasattr(self, "_run")
        return self._params() if is_running else start

    @initial_params.setter
    def initial_params(self, params: Values) -> None:
        self._starts = with_start(self._starts, params)

    @property
    def transforms(self) -> dict[str, Any] | None:
        """Pyro reads these when a run ends, and a later run must not get its workers' starts."""
        if len(self._starts) > 1:
            self._starts = ()
        return vars(self)["transforms"]

    @transforms.setter
    def transforms(self, transforms: dict[str, Any] | None) -> None:
        vars(self)["transforms"] = transforms

    def sample(self, params: Values) -> Values:
        if not params or any(
            value is not self._latest.get(name) or value._version for name, value in params.items()
        ):
            self._run.restart_from(
                {name: value[None] for name, value in params.items()}
            )  # the caller moved the chain
        self._run.advance()
        return self._params()

    def _params(self) -> Values:
        with (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        ):  # for _version
            self._latest = {
                name: torch.from_numpy(
                    np.array(values[0], np.int64 if name in self._run.fields else None)
                ).to(self._run.devices[name])
                for name, values in self._run.draws().items()
            }
        return dict(self._latest)

    def logging(self) -> dict[str, str]:
        return self._run.logging()

    def diagnostics(self) -> dict[str, Any]:
        return self._run.report(0)

    def cleanup(self) -> None:
        vars(self).pop("_run", None)
        self._latest = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_run"} | {
            "_latest": {}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if start := vars(self).pop("_initial_params", None):  # as older pickles name it
            self.initial_params = start


def _draws_kept_by_caller() -> int:
    """Pyro does not tell a kernel how long its run is, so look for the runner among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "run" and isinstance(runner := frame.f_locals.get("self"), MCMC):
            return runner.num_chains * runner.num_samples
        frame = frame.f_back
    return 0
