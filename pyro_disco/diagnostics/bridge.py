"""Hand draws to ArviZ, in the container of whichever version is installed."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample

from pyro_disco.diagnostics.draws import Arrays, Draws, is_labels, is_run, read_draws
from pyro_disco.diagnostics.library import import_arviz
from pyro_disco.runtime.checks import as_array

Dims = dict[str, list[str]]
_GRID_AXES = {2: ("row", "column"), 3: ("slice", "row", "column")}


def to_arviz(
    source: Any = None,
    *,
    posterior_predictive: Any = None,
    prior_predictive: Any = None,
    observed_data: Any = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """The draws as ArviZ's ``InferenceData`` (0.23) or ``DataTree`` (1.x).

    A run brings its statistics, those of its warm-up, its model's observed data, and dimensions named after plates.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}. A bare array,
        as from ``DiscoRegressor.sample``, is taken as ``posterior_predictive``.
    :param posterior_predictive: {name: array of shape (draw, ...)}, as ``Predictive`` gives it. Here, in
        ``prior_predictive`` and in ``observed_data``, a bare array is named ``"y"``.
    :param dims: for any site, the names of its axes after chain and draw.

    >>> to_arviz(np.zeros((100, 7)), observed_data=np.zeros(7)).posterior_predictive["y"].shape
    (1, 100, 7)
    """
    extras = (posterior_predictive, prior_predictive, observed_data, dims, coords)
    if hasattr(source, "groups"):
        if any(extra is not None for extra in extras):
            raise ValueError(
                "source is already an ArviZ object. Pass the run itself to add data or dimensions."
            )
        return source
    if source is not None and not is_run(source):
        if posterior_predictive is not None:
            raise ValueError(
                "A bare array as source is taken as posterior_predictive. Name it, as in {'x': draws}."
            )
        source, posterior_predictive = None, source
    draws = Draws({}) if source is None else read_draws(source)
    observed, found_dims = _read_model(source, draws)
    observed |= _named("observed_data", observed_data)
    groups = {
        "posterior": _widened(draws.sites),
        "sample_stats": draws.stats,
        "warmup_posterior": _widened(draws.warmup_sites),
        "warmup_sample_stats": draws.warmup_stats,
        "posterior_predictive": _predictive(
            "posterior_predictive", posterior_predictive, observed, draws
        ),
        "prior_predictive": _predictive("prior_predictive", prior_predictive, observed, Draws({})),
        "observed_data": observed,
    }
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    if not groups.keys() - {"observed_data"}:
        raise ValueError(
            "There are no draws. Pass a run as source, or Predictive's output as posterior_predictive."
        )
    found_dims = {name: names for name, names in found_dims.items() if _has_one_shape(name, groups)}
    data = _build(
        groups,
        found_dims | {name: list(names) for name, names in (dims or {}).items()},
        dict(coords or {}),
    )
    if draws.sites:
        data.posterior.attrs["draws_are_posterior"] = int(draws.is_posterior)
    return data


def _build(groups: dict[str, Arrays], dims: Dims, coords: dict[str, Any]) -> Any:
    arviz = import_arviz()
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "(More chains|Found chain dimension to be longer)"
        )  # read_draws has checked
        # 0.23 accepts the call of 1.x and silently builds nonsense, so go by the version.
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, dims=dims, coords=coords, save_warmup=True)
        return arviz.from_dict(groups, dims=dims, coords=coords, save_warmup=True)


def _named(argument: str, arrays: Any) -> Arrays:
    arrays = arrays if isinstance(arrays, Mapping) else {} if arrays is None else {"y": arrays}
    return {name: as_array(f"{argument}[{name!r}]", values) for name, values in arrays.items()}


def _widened(sites: Arrays) -> Arrays:
    return {
        name: values.astype(np.int64) if values.dtype == np.uint8 else values
        for name, values in sites.items()
    }


def _predictive(argument: str, arrays: Any, observed: Arrays, draws: Draws) -> Arrays:
    """Split into the posterior's chains if there is one draw for each of its draws."""
    results = {}
    for name, values in _named(argument, arrays).items():
        if not values.ndim:
            raise ValueError(
                f"{argument}[{name!r}] has no axis of draws. Pass (draw, ...), as Predictive gives it."
            )
        shape = values.shape[1:]
        if name in observed and [n for n in shape if n > 1] == [
            n for n in observed[name].shape if n > 1
        ]:
            shape = observed[name].shape  # without the axes that Predictive pads with
        fits = bool(draws.sites) and len(values) == np.prod(draws.shape)
        results[name] = values.reshape(*(draws.shape if fits else (1, len(values))), *shape)
    return results


def _has_one_shape(name: str, groups: dict[str, Arrays]) -> bool:
    shapes = {
        arrays[name].shape[0 if group == "observed_data" else 2 :]
        for group, arrays in groups.items()
        if name in arrays
    }
    return len(shapes) == 1


def _read_model(source: Any, draws: Draws) -> tuple[Arrays, Dims]:
    """The observed data and the axes' names, from one run of the model at one of the draws."""
    model = getattr(getattr(source, "kernel", None), "model", None)
    if model is None:
        return {}, {}
    with poutine.block(), torch.no_grad(), torch.random.fork_rng([]):
        at_a_draw = poutine.condition(
            model, {name: values[0] for name, values in source.get_samples(1).items()}
        )
        nodes: Any = poutine.trace(at_a_draw).get_trace(*source._args, **source._kwargs).nodes
    sites = {
        name: site
        for name, site in nodes.items()
        if site["type"] == "sample" and site["is_observed"] and not site_is_subsample(site)
        if not site["infer"].get("_deterministic") and not site["infer"].get("is_auxiliary")
    }
    values = {name: as_array(name, site["value"]) for name, site in sites.items()}
    dims = {
        name: _axis_names(site, values[name], set(sites))
        for name, site in sites.items()
        if values[name].ndim
    }
    return {name: own for name, own in values.items() if name not in draws.sites}, dims


def _axis_names(site: Any, value: np.ndarray, taken: set[str]) -> list[str]:
    name, event_dim = site["name"], len(site["fn"].event_shape)
    names = [f"{name}_dim_{axis}" for axis in range(value.ndim)]
    if is_labels(value) and event_dim in _GRID_AXES and value.ndim >= event_dim:
        names[-event_dim:] = [f"{name}_{axis}" for axis in _GRID_AXES[event_dim]]
    for plate in site["cond_indep_stack"]:
        axis = value.ndim + (plate.dim or 0) - event_dim
        if (
            plate.vectorized
            and axis >= 0
            and value.shape[axis] == plate.size
            and plate.name not in taken | {"chain", "draw"}
        ):
            names[axis] = plate.name
    return names
