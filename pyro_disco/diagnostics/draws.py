"""Read draws from a finished MCMC run, an ArviZ object or plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pyro.infer.mcmc.api import AbstractMCMC
from torch import Tensor

from pyro_disco.mcmc.vectorized import VectorizedMCMC

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Draws:
    """Every array is (chain, draw, ...). Integer sites are labels."""

    sites: Arrays
    stats: Arrays = field(default_factory=dict)
    warmup_stats: Arrays = field(default_factory=dict)
    is_posterior: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.sites.values())).shape[:2]


def is_labels(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def to_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def read_draws(source: Any) -> Draws:
    if isinstance(source, AbstractMCMC):
        draws = _from_mcmc(source)
    elif hasattr(source, "posterior"):
        draws = _from_arviz(source)
    elif isinstance(source, Mapping):
        draws = Draws({name: to_array(values) for name, values in source.items()})
    else:
        raise TypeError(
            f"source is a {type(source).__name__}. Pass a finished MCMC, an ArviZ object with a posterior, or "
            "{name: array of shape (chain, draw, ...)}."
        )
    _check(draws)
    return draws


def _from_mcmc(mcmc: Any) -> Draws:
    if not hasattr(mcmc, "get_samples"):
        raise TypeError(f"source is a {type(mcmc).__name__}, which keeps no draws. Use MCMC or VectorizedMCMC.")
    if mcmc._diagnostics[0] is None:
        raise ValueError("source has not been run. Call its run() first.")
    samples = mcmc.draws if isinstance(mcmc, VectorizedMCMC) else mcmc.get_samples(group_by_chain=True)
    sites = {name: to_array(values) for name, values in samples.items()}
    reports = mcmc._diagnostics  # the public diagnostics() raises on integer draws
    traces = {}
    if "temperature" in reports[0]:
        energies = np.stack([report["energy"] for report in reports])
        traces["energy"] = energies.reshape(*energies.shape[:2], -1).sum(-1)
        traces["temperature"] = np.stack([report["temperature"] for report in reports])
    stats = {name: trace[:, mcmc.warmup_steps :] for name, trace in traces.items()}
    warmup_stats = {name: trace[:, : mcmc.warmup_steps] for name, trace in traces.items() if mcmc.warmup_steps}
    return Draws(sites, stats, warmup_stats, getattr(mcmc.kernel, "draws_are_posterior", True))


def _from_arviz(data: Any) -> Draws:
    def read(group: str) -> Arrays:
        variables = getattr(data, group).data_vars if hasattr(data, group) else {}
        return {name: values.transpose("chain", "draw", ...).to_numpy() for name, values in variables.items()}

    is_posterior = bool(data.posterior.attrs.get("draws_are_posterior", 1))
    return Draws(read("posterior"), read("sample_stats"), read("warmup_sample_stats"), is_posterior)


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
            raise ValueError(f"source[{name!r}] holds NaN or infinite draws. Find what broke in the sampler.")
