"""What the field kernels share: Pyro's protocol around a set of compiled chains."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_disco.checks import new_rng
from pyro_disco.fields.chains import Chains
from pyro_disco.fields.feasibility import start_chains
from pyro_disco.mcmc.sites import FieldSite, find_field


class FieldKernel(MCMCKernel):
    """Pyro's runners drive one chain through ``setup`` and ``sample``; ``start`` and ``advance`` drive many."""

    draws_are_posterior = True
    _metropolis = False
    _site: FieldSite
    _chains: Chains

    def __init__(self, model: Callable[..., Any]) -> None:
        if isinstance(model, torch.distributions.Distribution) or not callable(model):
            raise TypeError('model must be a Pyro model. Wrap a graph as: lambda: pyro.sample("y", graph).')
        self.model = model
        self.transforms: dict[str, Any] = {}
        self._initial_params: dict[str, Tensor] | None = None
        self._latest: Tensor | None = None
        self._energies: list[np.ndarray] = []
        self._temperatures: list[float] = []

    @abstractmethod
    def _prepare(self, warmup_steps: int) -> None:
        """Get ready for a run of ``self._chains``."""

    @abstractmethod
    def _move(self, step: int, num_sweeps: int) -> float:
        """Take a step, and return its temperature."""

    def start(self, num_chains: int, warmup_steps: int, starts: dict[str, Any] | None, args: Any, kwargs: Any) -> None:
        """Begin afresh. ``starts`` holds initial labels with a leading axis of chains."""
        self._site = find_field(self.model, args, kwargs)
        self._shape, self._device = tuple(self._site.graph.shape()), self._site.graph._unary.device
        self._num_chains, self._warmup_steps = num_chains, warmup_steps
        self._rng = new_rng()
        self._energies, self._temperatures, self._latest = [], [], None
        self._potentials = self._site.graph._potentials(with_copies=True)
        labels = self._read_labels(starts, num_chains) if starts else None
        self._chains = self._start_chains(labels)
        self._prepare(warmup_steps)

    def advance(self, num_sweeps: int = 1) -> None:
        self._temperatures.append(self._move(len(self._temperatures), num_sweeps))
        self._energies.append(self._current_energies())

    @property
    def device(self) -> torch.device:
        return self._device

    def draws(self) -> dict[str, np.ndarray]:
        """The current draws as uint8, (chain, *batch, *event). They may change at the next step."""
        return {self._site.name: self._current_labels().reshape(-1, *self._shape)}

    def report(self, chain: int) -> dict[str, Any]:
        """One chain's traces, warm-up included."""
        energies = np.array([energies[chain] for energies in self._energies])
        return {
            "energy": energies.reshape(-1, *self._site.graph.batch_shape),
            "temperature": np.array(self._temperatures),
        }

    def _start_chains(self, labels: np.ndarray | None) -> Chains:
        return start_chains(self._potentials, self._num_chains, self._rng, labels, metropolis=self._metropolis)

    def _current_labels(self) -> np.ndarray:
        return self._chains.labels

    def _current_energies(self) -> np.ndarray:
        return self._chains.energies()

    def _read_labels(self, params: dict[str, Any], num_chains: int) -> np.ndarray:
        name, graph = self._site
        if set(params) != {name} or tuple(params[name].shape) != (num_chains, *graph.shape()):
            raise ValueError(
                f"initial_params must hold only {name!r}, with labels of shape {tuple(graph.shape())} for each chain."
            )
        labels = graph._flat_labels(f"initial_params[{name!r}]", params[name]).cpu().numpy()
        labels = labels.astype(np.uint8).reshape(num_chains, *self._potentials.fixed.shape)
        if (
            not np.take_along_axis(self._potentials.allowed[None], labels[..., None], -1).all()
            or np.isinf(self._potentials.energies(labels)).any()
        ):
            raise ValueError(
                f"initial_params[{name!r}] has infinite energy. Start from labels that keep to the clamps and "
                "hard constraints, or leave initial_params out."
            )
        return labels

    # Pyro's protocol

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        starts = self._initial_params and {name: value[None] for name, value in self._initial_params.items()}
        self._initial_params = None  # else the next sequential chain would start there too
        self.start(1, warmup_steps, starts, args, kwargs)
        if list(getattr(self, "save_params", [self._site.name])) != [self._site.name]:
            raise ValueError(f"save_params can name only the model's latent site, {self._site.name!r}.")

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        running = self._initial_params is None and hasattr(self, "_chains")
        return self._params() if running else self._initial_params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._initial_params = params

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        latest = params.get(self._site.name)
        if latest is None or latest is not self._latest or latest._version:  # the caller moved the chain
            self._restart_from(self._read_labels({name: value[None] for name, value in params.items()}, 1))
        self.advance()
        return self._params()

    def _restart_from(self, labels: np.ndarray) -> None:
        self._chains.labels = labels

    def _params(self) -> dict[str, Tensor]:
        labels = self._current_labels().reshape(self._shape).astype(np.int64)
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():  # for _version
            self._latest = torch.from_numpy(labels).to(self._device)
        return {self._site.name: self._latest}

    def logging(self) -> dict[str, str]:
        return {"energy": f"{sum(self._energies[-1][0].tolist()):.6g}"}

    def diagnostics(self) -> dict[str, Any]:
        return self.report(0)

    def cleanup(self) -> None:
        for name in ("_site", "_chains", "_potentials"):
            vars(self).pop(name, None)
        self._latest = None
