"""Every use of a private part of Pyro. `tests/test_pyro_internals.py` pins each of them."""

import multiprocessing
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, cast

from pyro.distributions import MaskedDistribution
from pyro.infer import NUTS, Trace_ELBO
from pyro.infer.autoguide import init_to_value
from pyro.infer.enum import _config_fn
from pyro.infer.mcmc.api import AbstractMCMC
from pyro.poutine import Trace
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.infer_config_messenger import InferConfigMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

TracePairs = Iterator[tuple[Trace, Trace]]  # of the model and of the guide

_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")
_POTENTIAL_HANDLERS = [TraceMessenger, ConditionMessenger, EnumMessenger, InferConfigMessenger]
_POTENTIAL_ENUMERATION = ("parallel", False, None, "diagonal")


# Handlers


def active_handlers() -> Sequence[Messenger]:
    """From the outermost to the innermost."""
    return tuple(_PYRO_STACK)


def is_in_pyros_potential() -> bool:
    """Whether the potential function of Pyro's HMC, NUTS or RandomWalkKernel runs the model.

    It runs ``trace(condition(enum(config_enumerate(model))))``, with nothing in between. Nothing
    else in Pyro does: the ELBOs, ``Predictive`` and ``infer_discrete`` put handlers of their own
    between the trace and whatever the user has wrapped the model in.
    """
    kinds = [type(handler) for handler in _PYRO_STACK]
    count = len(_POTENTIAL_HANDLERS)
    for end in range(count, len(kinds) + 1):
        if kinds[end - count : end] != _POTENTIAL_HANDLERS:
            continue
        config: Any = cast(InferConfigMessenger, _PYRO_STACK[end - 1]).config_fn
        if getattr(config, "func", None) is _config_fn and config.args == _POTENTIAL_ENUMERATION:
            return True
    return False


def is_particle_plate(plate: PlateMessenger) -> bool:
    """Whether an ELBO or ``Predictive`` opened the plate, to run the model many times at once."""
    return plate.name in _PARTICLE_PLATES


# Sites


def is_deterministic(site: Any) -> bool:
    """Whether ``pyro.deterministic`` made the site."""
    return bool(site["infer"].get("_deterministic"))


def mark_deterministic(site: Any) -> None:
    site["infer"]["_deterministic"] = True


def enumeration_dim(site: Any) -> int | None:
    """The axis along which Pyro enumerates the site's values, if it does."""
    return site["infer"].get("_enumerate_dim")


def split_by_obs_mask(name: str) -> tuple[str, str] | None:
    """If ``obs_mask`` would give its latent this name: the user's site, and its observed part."""
    if not name.endswith("_unobserved"):
        return None
    whole = name.removesuffix("_unobserved")
    return whole, f"{whole}_observed"


def mask_of(distribution: MaskedDistribution) -> Tensor | bool:
    return distribution._mask


# Guides and ELBOs


def set_model_of(guide: Any, model: Callable[..., object]) -> None:
    """Replace the copy of the model that an automatic or a messenger guide runs."""
    guide._model = (model,)


@contextmanager
def with_model(guide: Any, model: Callable[..., object]) -> Iterator[None]:
    """As :func:`set_model_of`, for a while."""
    original = guide.model
    set_model_of(guide, model)
    try:
        yield
    finally:
        set_model_of(guide, original)


class ELBOWithOwnTraces(Trace_ELBO):
    """A ``Trace_ELBO`` whose losses all read the traces that a subclass gives."""

    @abstractmethod
    def _own_traces(self, run: Callable[[Any], TracePairs], model: Any, guide: Any) -> TracePairs:
        """``run(model)`` gives Pyro's traces of a model under the guide."""

    def _get_traces(self, model: Any, guide: Any, args: Any, kwargs: Any) -> TracePairs:
        pyros_traces = super()._get_traces
        return self._own_traces(
            lambda wrapped: pyros_traces(wrapped, guide, args, kwargs), model, guide
        )


# Kernels


class RecordingNUTS(NUTS):
    """A NUTS that gives the statistics of each step, under ArviZ's names."""

    _leaves: list[tuple[float, float, bool]]  # the energy, the chance, and whether it diverged

    @classmethod
    def like(cls, kernel: NUTS, starts: dict[str, Tensor]) -> "RecordingNUTS":
        """With the kernel's settings, and a state of its own. ``starts`` are constrained."""
        copy = cls.__new__(cls)
        vars(copy).update(vars(kernel), potential_fn=None)
        copy._adapter = deepcopy(kernel._adapter)
        copy._reset()
        if starts:
            copy._init_strategy = partial(
                init_to_value, values=starts, fallback=copy._init_strategy
            )
        return copy

    def sample_with_statistics(self, params: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
        self._leaves = []
        step_size = float(self.step_size)
        moved = self.sample(params)
        energies, chances, divergences = zip(*self._leaves, strict=True)
        return moved, {
            "lp": -float(self._potential_energy_last.detach()),
            "energy": energies[0],
            "diverging": any(divergences),
            "step_size": step_size,
            "n_steps": len(chances),
            "tree_depth": len(chances).bit_length(),
            "reached_max_treedepth": len(chances) >= 2**self._max_tree_depth - 1,
            "acceptance_rate": sum(chances) / len(chances),
        }

    def report(self) -> dict[str, Any]:
        """Pyro's diagnostics, with keys in the style of ours."""
        report = self.diagnostics()
        report["mean_acceptance_rate"] = report.pop("acceptance rate")
        return report

    def _build_basetree(self, *arguments: Any) -> Any:
        leaf = super()._build_basetree(*arguments)
        energy = float(arguments[-1].detach())
        self._leaves.append((energy, float(leaf.sum_accept_probs.detach()), bool(leaf.diverging)))
        return leaf

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prototype_trace": None}


# Runners


def chain_of_this_worker() -> int | None:
    """None outside a worker. Pyro names each worker's process after its chain."""
    name = multiprocessing.current_process().name
    return int(name) if name.isdecimal() else None


def has_run(runner: AbstractMCMC) -> bool:
    return chain_reports(runner)[0] is not None


def chain_reports(runner: AbstractMCMC) -> list[Any]:
    """Each chain's ``kernel.diagnostics()``. The runner's public method raises on integer draws."""
    return cast(Any, runner)._diagnostics


def set_chain_reports(runner: AbstractMCMC, reports: list[Any]) -> None:
    cast(Any, runner)._diagnostics = reports


def model_arguments(runner: AbstractMCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the last ``run`` passed to the model."""
    private: Any = runner
    return private._args, private._kwargs


def set_model_arguments(
    runner: AbstractMCMC, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    private: Any = runner
    private._args = args
    private._kwargs = kwargs
