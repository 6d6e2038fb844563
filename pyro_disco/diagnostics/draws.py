"""Read draws from a finished MCMC run, an ArviZ object or plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pyro.infer.mcmc.api import AbstractMCMC

from pyro_disco.mcmc.vectorized import VectorizedMCMC
from pyro_disco.runtime.checks import as_array, warn

Arrays = dict[str, np.ndarray]
_TRACES = ("energy", "temperature", "diverging", "step_size", "n_steps")
_MOST_LIKELY_CHAINS = 16


@dataclass(frozen=True)
class Draws:
    """Every array is (chain, draw, ...). Integer sites are labels."""

    sites: Arrays
    stats: Arrays = field(default_factory=dict)
    warmup_stats: Arrays = field(default_factory=dict)
    is_posterior: bool = True
    warmup_sites: Arrays = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.sites.values())).shape[:2]


def is_labels(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def is_run(source: Any) -> bool:
    return isinstance(source, AbstractMCMC | Mapping) or hasattr(source, "posterior")


def read_draws(source: Any) -> Draws:
    if isinstance(source, AbstractMCMC):
        draws = _from_mcmc(source)
    elif hasattr(source, "posterior"):
        draws = _from_arviz(source)
    elif isinstance(source, Mapping) and not hasattr(source, "groups"):
        draws = Draws(
            {name: as_array(f"source[{name!r}]", values) for name, values in source.items()}
        )
        if draws.sites and draws.shape[:1] > (_MOST_LIKELY_CHAINS,):
            warn(
                f"source is read as {draws.shape[0]} chains. If its first axis counts draws, use "
                "get_samples(group_by_chain=True), or add an axis with values[None]. Predictive's output goes to "
                "to_arviz as posterior_predictive."
            )
    else:
        raise TypeError(
            f"source is a {type(source).__name__} without a posterior. Pass a finished MCMC, an ArviZ object with "
            "one, or {name: array of shape (chain, draw, ...)}."
        )
    _check(draws)
    return draws


def compact(labels: np.ndarray) -> np.ndarray:
    """The labels in a byte each, if they fit."""
    fits = labels.dtype != np.uint8 and labels.min() >= 0 and labels.max() < 256
    return labels.astype(np.uint8) if fits else labels


def _from_mcmc(mcmc: Any) -> Draws:
    if not hasattr(mcmc, "get_samples"):
        raise TypeError(
            f"source is a {type(mcmc).__name__}, which keeps no draws. Use MCMC or VectorizedMCMC."
        )
    if mcmc._diagnostics[0] is None:
        raise ValueError("source has not been run. Call its run() first.")
    samples = (
        mcmc.draws if isinstance(mcmc, VectorizedMCMC) else mcmc.get_samples(group_by_chain=True)
    )
    sites = {name: as_array(name, values) for name, values in samples.items()}
    reports, split = (
        mcmc._diagnostics,
        mcmc.warmup_steps,
    )  # the public diagnostics() raises on integer draws
    traces = {
        name: np.stack([report[name] for report in reports])
        for name in _TRACES
        if name in reports[0]
    }
    if "energy" in traces:
        traces["energy"] = traces["energy"].reshape(*traces["energy"].shape[:2], -1).sum(-1)
    stats = {name: trace[:, split:] for name, trace in traces.items()}
    if "divergences" in reports[0] and "diverging" not in stats:  # Pyro's own HMC or NUTS
        steps = np.arange(mcmc.num_samples)
        stats["diverging"] = np.stack([np.isin(steps, report["divergences"]) for report in reports])
    warmup_stats = {name: trace[:, :split] for name, trace in traces.items() if split}
    is_posterior = getattr(mcmc.kernel, "draws_are_posterior", True)
    return Draws(sites, stats, warmup_stats, is_posterior, getattr(mcmc, "_warmup_draws", {}))


def _from_arviz(data: Any) -> Draws:
    def read(group: str) -> Arrays:
        variables = getattr(data, group).data_vars if hasattr(data, group) else {}
        return {
            name: values.transpose("chain", "draw", ...).to_numpy()
            for name, values in variables.items()
        }

    is_posterior = bool(data.posterior.attrs.get("draws_are_posterior", 1))
    return Draws(
        read("posterior"),
        read("sample_stats"),
        read("warmup_sample_stats"),
        is_posterior,
        read("warmup_posterior"),
    )


def _check(draws: Draws) -> None:
    if not draws.sites:
        raise ValueError("source holds no sites. Pass {name: array of shape (chain, draw, ...)}.")
    for name, values in draws.sites.items():
        if values.ndim < 2 or values.shape[:2] != draws.shape or values.size == 0:
            raise ValueError(
                f"source[{name!r}] has shape {values.shape}. Every site needs the same leading (chain, draw) "
                "axes, as get_samples(group_by_chain=True) gives them."
            )
        if not is_labels(values) and not np.isfinite(values).all():
            raise ValueError(
                f"source[{name!r}] holds NaN or infinite draws. Find what broke in the sampler."
            )
