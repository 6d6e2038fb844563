"""Read the observed data, the derived values and the names of axes from the model of a run."""

from typing import Any, NamedTuple

import numpy as np
from pyro.distributions import Delta

from pyro_disco.diagnostics.draws import Arrays, is_frozen, is_labels
from pyro_disco.diagnostics.export.replay import Replay, Values
from pyro_disco.implicit.observations import layers_of
from pyro_disco.pyro_internals import is_deterministic
from pyro_disco.runtime.checks import as_array, warn

Dims = dict[str, list[str]]
_GRID_AXES = {2: ("row", "column"), 3: ("slice", "row", "column")}


class ModelSites(NamedTuple):
    observed: Arrays
    derived: Arrays  # (chain, draw, ...)
    dims: Dims


def read_model(replay: Replay | None) -> ModelSites:
    if replay is None:
        return ModelSites({}, {}, {})
    sites = replay.sites(replay.values(0, 0))
    known = {name: site for name, site in sites.items() if _has_a_known_value(site)}
    others = {name: site for name, site in known.items() if name not in replay.draws.sites}
    computed = [name for name, site in others.items() if _is_computed(site)]
    derived = _derive(replay, _follow_from_the_draws(computed, sites))
    for name in list(derived):
        if not is_deterministic(sites[name]) and is_frozen(derived[name]):  # reparameterised data
            del derived[name]
            computed.remove(name)

    observed = {
        name: as_array(name, site["value"]) for name, site in others.items() if name not in computed
    }
    dims = {}
    for name, site in known.items():
        value = as_array(name, site["value"])
        if value.ndim:
            dims[name] = _axis_names(site, value, taken={*sites, "chain", "draw"})
    return ModelSites(observed, derived, dims)


def _has_a_known_value(site: Any) -> bool:
    return site["is_observed"] and not site["infer"].get("_simulated")


def _is_computed(site: Any) -> bool:
    """By ``pyro.deterministic``, or by a reparameteriser in the place of a latent."""
    return is_deterministic(site) or isinstance(layers_of(site["fn"])[-1], Delta)


def _follow_from_the_draws(computed: list[str], sites: dict[str, Any]) -> list[str]:
    """After a latent without draws, such as an enumerated one, a value may be the prior's."""
    names = list(sites)
    unknown = [name for name in names if not _has_a_known_value(sites[name])]
    before = names[: names.index(unknown[0])] if unknown else names
    if left_out := [name for name in computed if name not in before]:
        warn(f"{left_out} are left out, since they come after {unknown[0]!r}, which has no draws.")
    return [name for name in computed if name in before]


def _derive(replay: Replay, names: list[str]) -> Arrays:
    def read(values: Values) -> Arrays:
        sites = replay.sites(values)
        return {name: as_array(name, sites[name]["value"]) for name in names}

    return replay.at_each_draw(read, "The deterministic sites") if names else {}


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
