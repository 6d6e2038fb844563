"""Hand draws to ArviZ, in the container of whichever version is installed."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pyro.infer import SVI
from torch import Tensor

from pyro_disco.diagnostics.draws import Arrays, Draws, Source, is_run, read_draws, with_log_density
from pyro_disco.diagnostics.export.log_likelihood import (
    pointwise_log_likelihood,
    pointwise_log_prior,
)
from pyro_disco.diagnostics.export.masks import Mask, read_masks
from pyro_disco.diagnostics.export.model_sites import Dims, read_model
from pyro_disco.diagnostics.export.replay import draw_from_guide, replay_of
from pyro_disco.diagnostics.lazy_arviz import import_arviz
from pyro_disco.runtime.checks import as_array, check_count, warn

Data: TypeAlias = Mapping[str, ArrayLike | Tensor] | ArrayLike | Tensor
Shapes = dict[str, tuple[int, ...]]
_LOW_BFMI = 0.3
_FEWEST_FOR_BFMI = 50  # draws


def to_arviz(
    source: Source | SVI | Callable[..., object] | ArrayLike | Tensor | None = None,
    *,
    posterior_predictive: Data | None = None,
    prior_predictive: Data | None = None,
    observed_data: Data | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
    log_likelihood: bool = False,
    model: Callable[..., object] | None = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    num_samples: int = 1000,
    num_chains: int | None = None,
) -> Any:
    """The draws as ArviZ's ``InferenceData`` (0.23) or ``DataTree`` (1.x).

    A run brings its statistics, those of its warm-up, its model's observed data and deterministic
    sites, and dimensions named after plates. Data that a mask hides are left out of every group.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}. A
        bare array, as from ``DiscoRegressor.sample``, is taken as ``posterior_predictive``. An
        ``SVI`` or a fitted guide is drawn from.
    :param posterior_predictive: {name: array of shape (draw, ...)}, as ``Predictive`` gives it. A
        bare array is named ``"y"``.
    :param prior_predictive: the same, for draws from the prior.
    :param observed_data: {name: array without an axis of draws}. A bare array is named ``"y"``.
    :param dims: for any site, the names of its axes after chain and draw.
    :param coords: for any of those names, a label for each place along its axis.
    :param log_likelihood: add each datum's, for ``az.loo`` and ``az.compare``. Below a hidden
        field, the datum's own label is summed out. It adds the log prior too, for ``az.psens``.
    :param model: if the source does not know its own, as plain draws and a hand-written guide do
        not.
    :param args: for the guide and the model. A run knows its own.
    :param kwargs: likewise.
    :param num_samples: the draws to take from a guide.
    :param num_chains: of a dict. Needed if its draws are flat, as from ``get_samples()``, or if it
        has over 16 chains.

    >>> to_arviz(np.ones((100, 7)), observed_data=np.zeros(7)).posterior_predictive["y"].shape
    (1, 100, 7)
    """
    if hasattr(source, "groups"):
        extras = (posterior_predictive, prior_predictive, observed_data, dims, coords, model)
        if log_likelihood or any(extra is not None for extra in extras):
            raise ValueError(
                "source is already an ArviZ object. Pass the run itself to add data or dimensions."
            )
        return source
    predictions: object = posterior_predictive
    kwargs = kwargs or {}
    if isinstance(source, SVI) or callable(source):
        model = model or getattr(source, "model", None)
        source = draw_from_guide(source, check_count("num_samples", num_samples), args, kwargs)
    if is_run(source):
        draws = with_log_density(source, read_draws(source, num_chains))
    elif source is not None and predictions is not None:
        raise ValueError(
            "A bare array as source is taken as posterior_predictive. Name it, as in {'x': draws}."
        )
    else:
        draws = Draws({})
        predictions = predictions if source is None else source

    replay = replay_of(source, draws, model, args, kwargs)
    of_model, derived, model_dims = read_model(replay)
    given = _named("observed_data", observed_data)
    observed = of_model | given
    derived = {name: values for name, values in derived.items() if name not in given}
    draws = replace(draws, sites=draws.sites | derived, derived=frozenset(derived))
    masks = read_masks(replay, of_model)
    shapes = {name: values.shape for name, values in observed.items()}
    shapes |= {name: mask.seen.shape for name, mask in masks.items() if name not in given}
    groups = _groups(draws, predictions, prior_predictive, observed, shapes)
    if log_likelihood:
        groups["log_likelihood"] = pointwise_log_likelihood(replay, of_model)
        assert replay is not None
        groups["log_prior"] = pointwise_log_prior(replay)
    all_dims = {name: axes for name, axes in model_dims.items() if _has_one_shape(name, groups)}
    all_dims |= {name: list(axes) for name, axes in (dims or {}).items()}
    all_coords = dict(coords or {})
    for name, mask in masks.items():
        if shapes[name] == mask.seen.shape:
            _drop_hidden(name, mask, groups, all_dims, all_coords)
        elif "log_likelihood" in groups:  # the user's observed_data have another shape
            _drop_hidden(name, mask, {"log_likelihood": groups["log_likelihood"]}, {}, {})
    _check_for_copies(groups)
    data = _build({name: arrays for name, arrays in groups.items() if arrays}, all_dims, all_coords)
    if draws.sites:
        _mark(data, draws)
    if "temperature" in draws.stats:
        _explain_the_energy(data, draws.stats["energy"])
    return data


def _drop_hidden(
    name: str, mask: Mask, groups: dict[str, Arrays], dims: Dims, coords: dict[str, ArrayLike]
) -> None:
    """In place, and alike in every group, since ArviZ matches a datum across them."""
    if not mask.seen.any():
        for group in ("observed_data", "log_likelihood"):
            groups.get(group, {}).pop(name, None)
        return
    if name in groups.get("log_likelihood", {}):  # in a field's image, each pixel is a datum
        mask = mask._replace(num_axes=groups["log_likelihood"][name].ndim - 2)
    for group, arrays in groups.items():
        if name not in arrays:
            continue
        if group == "observed_data":
            arrays[name] = mask.select_observed(arrays[name])
        elif group == "log_likelihood" or arrays[name].shape[2:] == mask.seen.shape:
            arrays[name] = mask.select(arrays[name], 2)
    if merged := dims.get(name, [])[mask.axes]:
        # Other sites may have the plate whole, so the shorter axis needs a name of its own.
        axis = f"{name}_seen"
        labels = coords.get(merged[0]) if len(merged) == 1 else None
        coords.setdefault(axis, mask.places if labels is None else np.asarray(labels)[mask.places])
        dims[name] = [*dims[name][: mask.axes.start], axis, *dims[name][mask.axes.stop :]]


def _mark(data: Any, draws: Draws) -> None:
    """What ``diagnose`` knows of a run, in the types that netCDF takes."""
    data.posterior.attrs["draws_are_posterior"] = int(draws.is_posterior)
    data.posterior.attrs["draws_are_independent"] = int(draws.is_independent)
    data.posterior.attrs["draws_are_tempered"] = int(draws.is_tempered)
    data.posterior.attrs["num_momenta"] = draws.num_momenta
    for name in draws.fields:
        data.posterior[name].attrs["is_field"] = 1
    for name in draws.derived:
        data.posterior[name].attrs["is_derived"] = 1


def _explain_the_energy(data: Any, energy: np.ndarray) -> None:
    data.sample_stats["energy"].attrs["long_name"] = "minus the log density; not a Hamiltonian"
    if energy.shape[1] < _FEWEST_FOR_BFMI:
        return
    is_low = np.square(np.diff(energy)).mean(1) < _LOW_BFMI * energy.var(1)
    if is_low.any() and data.posterior.attrs["draws_are_posterior"]:
        warn(
            "az.bfmi and az.plot_energy will blame NUTS for this run, wrongly: sample_stats.energy "
            "is the field's energy, not a Hamiltonian. It moves slowly; see diagnose(run)."
        )


def _groups(
    draws: Draws, posterior: object, prior: object, observed: Arrays, shapes: Shapes
) -> dict[str, Arrays]:
    """Those of ArviZ's groups that hold anything."""
    groups = {
        "posterior": _widened(draws.sites),
        "sample_stats": draws.stats,
        "warmup_posterior": _widened(draws.warmup_sites),
        "warmup_sample_stats": draws.warmup_stats,
        "posterior_predictive": _predictive("posterior_predictive", posterior, shapes, draws),
        "prior_predictive": _predictive("prior_predictive", prior, shapes, Draws({})),
        "observed_data": observed,
    }
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    if not groups.keys() - {"observed_data"}:
        raise ValueError(
            "There are no draws. Pass a run as source, or Predictive's output as "
            "posterior_predictive."
        )
    return groups


def _build(groups: dict[str, Arrays], dims: Dims, coords: dict[str, ArrayLike]) -> Any:
    arviz = import_arviz()
    with warnings.catch_warnings():
        # read_draws has checked the number of chains.
        warnings.filterwarnings("ignore", "(More chains|Found chain dimension to be longer)")
        # 0.23 accepts the call of 1.x and silently builds nonsense, so go by the version.
        if arviz.__version__.startswith("0."):
            log_prior = groups.pop("log_prior", None)
            data = arviz.from_dict(**groups, dims=dims, coords=coords, save_warmup=True)
            if log_prior:
                data.add_groups(log_prior=arviz.dict_to_dataset(log_prior))
            return data
        return arviz.from_dict(groups, dims=dims, coords=coords, save_warmup=True)


def _named(argument: str, data: object) -> Arrays:
    if data is None:
        return {}
    arrays = data if isinstance(data, Mapping) else {"y": data}
    return {name: as_array(f"{argument}[{name!r}]", values) for name, values in arrays.items()}


def _widened(sites: Arrays) -> Arrays:
    return {
        name: values.astype(np.int64) if values.dtype == np.uint8 else values
        for name, values in sites.items()
    }


def _predictive(argument: str, data: object, shapes: Shapes, draws: Draws) -> Arrays:
    """Split into the posterior's chains if there is one draw for each of its draws."""
    results = {}
    for name, values in _named(argument, data).items():
        if not values.ndim:
            raise ValueError(
                f"{argument}[{name!r}] has no axis of draws. Pass (draw, ...), as Predictive "
                "gives it."
            )
        shape = values.shape[1:]
        if name in shapes and _long_axes(shape) == _long_axes(shapes[name]):
            shape = shapes[name]  # without the axes that Predictive pads with
        elif name in shapes and draws.sites and values.shape == draws.shape + shapes[name]:
            shape = shapes[name]  # they are by chain already
            values = values.reshape(-1, *shape)
        fits = bool(draws.sites) and len(values) == np.prod(draws.shape)
        by_chain = draws.shape if fits else (1, len(values))
        results[name] = values.reshape(*by_chain, *shape)
    return results


def _check_for_copies(groups: dict[str, Arrays]) -> None:
    """Predictive returns ``obs=`` as it is, and such a check always passes."""
    for group in ("posterior_predictive", "prior_predictive"):
        for name, replicas in groups.get(group, {}).items():
            observed = groups.get("observed_data", {}).get(name)
            if observed is None or not replicas.size or replicas.shape[2:] != observed.shape:
                continue
            if ((replicas == observed) | np.isnan(observed)).all():
                raise ValueError(
                    f"Every draw of {group}[{name!r}] equals the observed data, so it checks "
                    "nothing. Call Predictive without the data, so that the model gets obs=None, "
                    "or leave the site out with its return_sites=."
                )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def _has_one_shape(name: str, groups: dict[str, Arrays]) -> bool:
    shapes = set()
    for group, arrays in groups.items():
        if name in arrays and not group.startswith("log_"):  # which may lack the event's axes
            num_leading = 0 if group == "observed_data" else 2
            shapes.add(arrays[name].shape[num_leading:])
    return len(shapes) == 1
