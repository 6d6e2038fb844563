"""Read the observed data and the names of axes from the model of a run."""

from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample

from pyro_disco.diagnostics.draws import Arrays, Draws, is_labels
from pyro_disco.pyro_internals import is_deterministic, model_arguments
from pyro_disco.runtime.checks import as_array

Dims = dict[str, list[str]]
_GRID_AXES = {2: ("row", "column"), 3: ("slice", "row", "column")}


def read_model(source: object, draws: Draws) -> tuple[Arrays, Dims]:
    """From one run of the model at one of the draws. Both are empty if there is no model."""
    kernel = getattr(source, "kernel", None)
    if getattr(kernel, "model", None) is None:
        return {}, {}
    sites = _sites_at_a_draw(source)
    observed = {}
    dims = {}
    for name, site in sites.items():
        value = as_array(name, site["value"])
        if name not in draws.sites:
            observed[name] = value
        if value.ndim:
            dims[name] = _axis_names(site, value, taken={*sites, "chain", "draw"})
    return observed, dims


def _sites_at_a_draw(mcmc: Any) -> dict[str, Any]:
    with poutine.block(), torch.no_grad(), torch.random.fork_rng([]):
        draw = {name: values[0] for name, values in mcmc.get_samples(1).items()}
        model = poutine.condition(mcmc.kernel.model, draw)
        args, kwargs = model_arguments(mcmc)
        trace = poutine.trace(model).get_trace(*args, **kwargs)
    return {name: site for name, site in trace.nodes.items() if _is_datum_or_latent(site)}


def _is_datum_or_latent(site: Any) -> bool:
    if site["type"] != "sample" or not site["is_observed"] or site_is_subsample(site):
        return False
    return not is_deterministic(site) and not site["infer"].get("is_auxiliary")


def _axis_names(site: Any, value: np.ndarray, taken: set[str]) -> list[str]:
    name = site["name"]
    event_dim = len(site["fn"].event_shape)
    names = [f"{name}_dim_{axis}" for axis in range(value.ndim)]
    if is_labels(value) and event_dim in _GRID_AXES and value.ndim >= event_dim:
        names[-event_dim:] = [f"{name}_{axis}" for axis in _GRID_AXES[event_dim]]
    for plate in site["cond_indep_stack"]:
        if not plate.vectorized or plate.name in taken:
            continue
        axis = value.ndim + (plate.dim or 0) - event_dim
        if axis >= 0 and value.shape[axis] == plate.size:
            names[axis] = plate.name
    return names
