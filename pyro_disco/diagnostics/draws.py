"""Read draws from a finished MCMC run, an ArviZ object or plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.infer import HMC
from pyro.infer.mcmc.api import AbstractMCMC
from torch import Tensor

from pyro_disco.mcmc.running.runner import VectorizedMCMC
from pyro_disco.pyro_internals import chain_reports, has_run
from pyro_disco.runtime.checks import as_array, check_count
from pyro_disco.runtime.independent import IndependentDraws

Arrays = dict[str, np.ndarray]
_TRACES = (
    *("energy", "temperature", "inner_chains_mix"),
    *("lp", "diverging", "step_size", "n_steps", "tree_depth", "reached_max_treedepth"),
    "acceptance_rate",
)
_MOST_LIKELY_CHAINS = 16


class ArviZData(Protocol):
    """ArviZ's ``InferenceData`` (0.23) or ``DataTree`` (1.x)."""

    @property
    def posterior(self) -> object: ...


Source: TypeAlias = AbstractMCMC | ArviZData | Mapping[str, ArrayLike | Tensor]


@dataclass(frozen=True)
class Draws:
    """Every array is (chain, draw, ...). Integer sites are labels."""

    sites: Arrays
    stats: Arrays = field(default_factory=dict)
    warmup_stats: Arrays = field(default_factory=dict)
    is_posterior: bool = True
    warmup_sites: Arrays = field(default_factory=dict)
    is_independent: bool = False  # they come from a fitted approximation, and from no chain
    is_tempered: bool = False
    fields: frozenset[str] = frozenset()  # the sites that are known to be labels, and no counts
    derived: frozenset[str] = frozenset()  # functions of the others
    num_momenta: int = 0  # of HMC, where its energies are not known

    @property
    def has_hamiltonian(self) -> bool:
        """The field kernels, which record a temperature, mean minus the log density by energy."""
        return "energy" in self.stats and "temperature" not in self.stats

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.sites.values())).shape[:2]

    @property
    def num_warmup(self) -> int:
        """The steps of warm-up whose energies can be compared with the kept ones."""
        if "energy" in self.warmup_stats and "energy" in self.stats:
            return self.warmup_stats["energy"].shape[1]
        return 0


def is_frozen(values: np.ndarray) -> bool:
    return bool((values == values[:1, :1]).all())


def is_labels(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def is_run(source: object) -> bool:
    return isinstance(source, AbstractMCMC | Mapping) or hasattr(source, "posterior")


def read_draws(source: object, num_chains: int | None = None) -> Draws:
    if num_chains is not None:
        check_count("num_chains", num_chains)
    if isinstance(source, AbstractMCMC):
        draws = _from_mcmc(source)
    elif hasattr(source, "posterior"):
        draws = _from_arviz(source)
    elif isinstance(source, Mapping) and not hasattr(source, "groups"):
        draws = _from_mapping(source, num_chains)
    else:
        raise TypeError(
            f"source is a {type(source).__name__} without a posterior. Pass a finished MCMC, an "
            "ArviZ object with one, or {name: array of shape (chain, draw, ...)}."
        )
    _check(draws)
    if num_chains not in (None, draws.shape[0]):
        raise ValueError(f"source knows that it has {draws.shape[0]} chains. Leave out num_chains.")
    return draws


def compact(values: np.ndarray) -> np.ndarray:
    """Labels in a byte each, if they fit. Anything else as it is."""
    if not is_labels(values) or values.dtype == np.uint8:
        return values
    fits = values.min() >= 0 and values.max() < 256
    return values.astype(np.uint8) if fits else values


def _from_mapping(source: Mapping[str, object], num_chains: int | None) -> Draws:
    sites = {name: as_array(f"source[{name!r}]", values) for name, values in source.items()}
    if isinstance(source, IndependentDraws):
        return Draws({name: values[None] for name, values in sites.items()}, is_independent=True)
    return Draws({name: _by_chain(name, values, num_chains) for name, values in sites.items()})


def _by_chain(name: str, values: np.ndarray, num_chains: int | None) -> np.ndarray:
    """Flat draws of a vector, (draw, entry), have as many axes as chains of a number."""
    length = len(values) if values.ndim else 0
    if num_chains is None:
        if values.ndim < 2 or length > min(_MOST_LIKELY_CHAINS, max(values.shape[1], 1)):
            raise ValueError(
                f"source[{name!r}] has shape {values.shape}, which may lack the leading (chain, "
                "draw) axes of get_samples(group_by_chain=True). Pass the run itself, or say with "
                "num_chains= how many chains the draws come from; a plot takes to_arviz(source, "
                "num_chains=...). Predictive's output goes to to_arviz as posterior_predictive."
            )
        return values
    if length == num_chains:
        return values
    if not length or length % num_chains:
        raise ValueError(
            f"source[{name!r}] has shape {values.shape}, and num_chains is {num_chains}. The first "
            "axis must count the chains, or their draws one chain after another."
        )
    return values.reshape(num_chains, length // num_chains, *values.shape[1:])


def _from_mcmc(mcmc: Any) -> Draws:
    if not hasattr(mcmc, "get_samples"):
        raise TypeError(
            f"source is a {type(mcmc).__name__}, which keeps no draws. Use MCMC or VectorizedMCMC."
        )
    if not has_run(mcmc):
        raise ValueError("source has not been run. Call its run() first.")
    reports = chain_reports(mcmc)
    is_vectorized = isinstance(mcmc, VectorizedMCMC)
    samples = mcmc.draws if is_vectorized else mcmc.get_samples(group_by_chain=True)

    traces = _traces(reports)
    num_warmup = mcmc.warmup_steps
    stats = {name: trace[:, num_warmup:] for name, trace in traces.items()}
    if "divergences" in reports[0] and "diverging" not in stats:  # Pyro's own HMC or NUTS
        steps = np.arange(mcmc.num_samples)
        stats["diverging"] = np.stack([np.isin(steps, report["divergences"]) for report in reports])
    sites = {name: as_array(name, values) for name, values in samples.items()}
    has_fields = "temperature" in stats
    for name, values in sites.items():  # under Pyro's runner, Bernoulli's labels are floats
        if has_fields and not is_labels(values) and np.isin(values, (0, 1)).all():
            sites[name] = values.astype(np.uint8)
    return Draws(
        sites=sites,
        is_tempered="swap_rates" in reports[0],
        fields=frozenset(
            name for name, values in sites.items() if has_fields and is_labels(values)
        ),
        stats=stats,
        warmup_stats={name: trace[:, :num_warmup] for name, trace in traces.items() if num_warmup},
        is_posterior=getattr(mcmc.kernel, "draws_are_posterior", True),
        warmup_sites=getattr(mcmc, "_warmup_draws", {}),
    )


def _traces(reports: list[dict[str, Any]]) -> Arrays:
    """(chain, step), warm-up included. The energies of a batch of fields are summed."""
    names = [name for name in _TRACES if name in reports[0]]
    traces = {name: np.stack([report[name] for report in reports]) for name in names}
    if "energy" in traces:
        energies = traces["energy"]
        traces["energy"] = energies.reshape(*energies.shape[:2], -1).sum(-1)
    return traces


def _from_arviz(data: Any) -> Draws:
    def read(group: str) -> Arrays:
        variables = getattr(data, group).data_vars if hasattr(data, group) else {}
        return {
            name: values.transpose("chain", "draw", ...).to_numpy()
            for name, values in variables.items()
        }

    def marked(attribute: str) -> frozenset[str]:
        variables = data.posterior.data_vars.items()
        return frozenset(name for name, values in variables if values.attrs.get(attribute))

    attributes = data.posterior.attrs
    return Draws(
        read("posterior"),
        read("sample_stats"),
        read("warmup_sample_stats"),
        bool(attributes.get("draws_are_posterior", 1)),
        read("warmup_posterior"),
        is_independent=bool(attributes.get("draws_are_independent", 0)),
        is_tempered=bool(attributes.get("draws_are_tempered", 0)),
        fields=marked("is_field"),
        derived=marked("is_derived"),
        num_momenta=int(attributes.get("num_momenta", 0)),
    )


def _check(draws: Draws) -> None:
    if not draws.sites:
        raise ValueError("source holds no sites. Pass {name: array of shape (chain, draw, ...)}.")
    for name, values in draws.sites.items():
        if values.ndim < 2 or values.shape[:2] != draws.shape or values.size == 0:
            raise ValueError(
                f"source[{name!r}] has shape {values.shape}. Every site needs the same leading "
                "(chain, draw) axes, as get_samples(group_by_chain=True) gives them."
            )
        if name not in draws.derived and not is_labels(values) and not np.isfinite(values).all():
            raise ValueError(
                f"source[{name!r}] holds NaN or infinite draws. Find what broke in the sampler."
            )


def with_log_density(source: Any, draws: Draws) -> Draws:
    """As Stan's, it is that of the unconstrained values, which the kernel moves."""
    kernel: Any = getattr(source, "kernel", None)
    transforms = getattr(source, "transforms", None) or {}
    is_whole = transforms.keys() <= draws.sites.keys()  # save_params may have dropped some
    if getattr(kernel, "potential_fn", None) is None or "lp" in draws.stats or not is_whole:
        return draws

    samples = source.get_samples()
    values = []
    num_free = 0
    with pyro.poutine.block(), pyro.validation_enabled(False), torch.no_grad():
        for index in range(int(np.prod(draws.shape))):
            draw = {name: column[index] for name, column in samples.items()}
            free = draw | {name: to_free(draw[name]) for name, to_free in transforms.items()}
            values.append(-float(kernel.potential_fn(free)))
            num_free = sum(value.numel() for value in free.values())
    stats = draws.stats | {"lp": np.reshape(values, draws.shape)}
    return replace(draws, stats=stats, num_momenta=num_free if isinstance(kernel, HMC) else 0)
