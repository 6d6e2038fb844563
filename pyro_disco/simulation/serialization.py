"""A fitted ``AmortizedPosterior`` as settings and arrays."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.runtime.checks import WrongNetworkError, require
from pyro_disco.simulation.model.exchangeability import Group
from pyro_disco.simulation.model.latents import Latent, Support
from pyro_disco.simulation.model.network import PosteriorNetwork
from pyro_disco.simulation.model.novelty import Novelty
from pyro_disco.simulation.model.scaling import Scaling
from pyro_disco.simulation.posterior import AmortizedPosterior, Refinement
from pyro_disco.simulation.report import CalibrationReport

Arrays = dict[str, np.ndarray]


def posterior_to_parts(posterior: AmortizedPosterior) -> tuple[dict[str, Any], Arrays]:
    posterior._check_is_fitted()
    if posterior._bounded:
        raise ValueError(
            f"Other sites set the bounds of {posterior._bounded}, so sampling needs the model, "
            "which a file cannot hold. Pickle the posterior, or sample a share from Uniform(0, 1) "
            "and compute the value from it."
        )
    network = posterior._network
    report = posterior.validation_
    settings: dict[str, Any] = {
        "latents": [_latent_settings(latent) for latent in network.latents],
        "groups": [_group_settings(encoder.group) for encoder in network.encoders],
        "num_features": network.num_features,
        "generator": network.generator_name,
        "shapes": posterior._shapes,
        "scores": posterior.scores_,
        "num_failed": posterior.num_failed_,
        "coverage": report.coverage,
        "narrowing": report.narrowing,
        "verdicts": report.verdicts,
        "min_rows": posterior.min_rows,
        "refinements": [],
    }
    state = network.state_dict(prefix="network.")
    state |= {f"novelty.{name}": tensor for name, tensor in posterior._novelty._asdict().items()}
    ranks = {f"ranks.{name}": values for name, values in report.ranks.items()}
    arrays = {name: tensor.numpy() for name, tensor in state.items()} | ranks
    for number, (data, refined) in enumerate(posterior._refinements):
        own_settings, own_arrays = posterior_to_parts(refined)
        settings["refinements"].append(own_settings)
        for name, values in data.items():  # a file holds only finite numbers
            own_arrays[f"data.{name}"] = values.double().nan_to_num().contiguous().numpy()
            own_arrays[f"gaps.{name}"] = values.isnan().contiguous().numpy()
        arrays |= {f"refinements.{number}.{name}": array for name, array in own_arrays.items()}
    return settings, arrays


def posterior_from_parts(
    settings: dict[str, Any], arrays: Arrays, encoder: Any = None
) -> AmortizedPosterior:
    latents = [_latent_from(entry) for entry in settings["latents"]]
    groups = [_group_from(entry) for entry in settings["groups"]]
    shapes = {name: tuple(shape) for name, shape in settings["shapes"].items()}
    _check_groups(groups, shapes)
    encoders = _users_encoders(groups, encoder)
    state = _part(arrays, "network.")
    with torch.random.fork_rng([]):  # new layers draw their weights
        network = PosteriorNetwork(latents, groups, encoders)
        is_free = state["is_free"]
        require(is_free.dtype == torch.bool and is_free.shape == network.is_free.shape, "is_free")
        network.is_free = is_free
        network.build(settings["num_features"], settings["generator"])
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        require(encoders, "network")
        raise WrongNetworkError(f"network is not like the saved encoder. {error}") from None
    spreads = [module.spread for module in network.modules() if isinstance(module, Scaling)]
    require(all((spread > 0).all() for spread in spreads), "scaling")

    names = [latent.name for latent in latents]
    posterior = AmortizedPosterior(
        _no_model, list(shapes), latents=names, min_rows=settings.get("min_rows")
    )
    posterior._network = network.eval()
    posterior._novelty = _novelty_from(_part(arrays, "novelty."), network)
    posterior._shapes = shapes
    posterior._bounded = []
    posterior._simulator = None
    posterior.scores_ = settings["scores"]
    posterior.num_failed_ = settings["num_failed"]
    ranks = {name: arrays[f"ranks.{name}"] for name in names}
    figures = settings["coverage"], settings["narrowing"], settings["verdicts"]
    posterior.validation_ = CalibrationReport(ranks, *figures)
    refinements = []
    for number, own_settings in enumerate(settings.get("refinements", ())):
        own = _part(arrays, f"refinements.{number}.")
        data = {
            name: own[f"data.{name}"].masked_fill(own[f"gaps.{name}"], torch.nan) for name in shapes
        }
        own_arrays = {name: tensor.numpy() for name, tensor in own.items()}
        refinements.append(
            Refinement(data, posterior_from_parts(own_settings, own_arrays, encoder))
        )
    posterior._refinements = tuple(refinements)
    return posterior


def _no_model(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "A loaded posterior has no model. To fit again, make a new AmortizedPosterior."
    )


def _check_groups(groups: list[Group], shapes: dict[str, tuple[int, ...]]) -> None:
    for group in groups:
        size = sum(math.prod(shapes[name]) for name in group.axes)
        spans = [
            () if axis is None else shapes[name][axis : axis + 1 + bool(group.width)]
            for name, axis in group.axes.items()
        ]
        lengths = set(map(math.prod, spans))
        require(all(span[1:] == (group.width,) for span in spans if group.width), "image's width")
        has_rows = lengths == {group.length} and all(
            (axis or 0) >= 0 for axis in group.axes.values()
        )
        require(has_rows and size == group.length * group.num_channels, "layout of the data")


def _users_encoders(groups: list[Group], encoder: Any) -> dict[str, nn.Module]:
    names = [name for group in groups if group.kind == "own" for name in group.axes]
    if isinstance(encoder, nn.Module) and not isinstance(encoder, nn.ModuleDict):
        encoder = dict.fromkeys(names[:1] or [""], encoder)
    encoders = dict(encoder or {})
    if encoders.keys() != set(names):
        raise WrongNetworkError(
            f"The posterior has your own encoders for the sites {names}. Pass modules of the same "
            "architecture for exactly these, as network={site: module}."
        )
    return encoders


def _part(arrays: Arrays, prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): torch.from_numpy(array)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def _novelty_from(tensors: dict[str, Tensor], network: PosteriorNetwork) -> Novelty:
    novelty = Novelty(**{name: tensor.float() for name, tensor in tensors.items()})
    size = sum(len(encoder.scaling.centre) for encoder in network.encoders)
    expected = [(size,), (size,), (size, size), (len(novelty.references), size), (1,)]
    require([tensor.shape for tensor in novelty] == expected, "record of the simulations")
    return novelty._replace(farthest=tensors["farthest"].double())


def _latent_settings(latent: Latent) -> dict[str, Any]:
    support = latent.support
    tensors = {"lower": support.lower, "upper": support.upper, "categories": latent.categories}
    return {
        "name": latent.name,
        "shape": latent.shape,
        "dtype": str(latent.dtype).removeprefix("torch."),
        "kind": support.kind,
    } | {name: None if tensor is None else tensor.tolist() for name, tensor in tensors.items()}


def _latent_from(settings: dict[str, Any]) -> Latent:
    lower, upper, categories = (
        None if settings[name] is None else torch.tensor(settings[name], dtype=torch.float64)
        for name in ("lower", "upper", "categories")
    )
    dtype = getattr(torch, settings["dtype"])
    require(isinstance(dtype, torch.dtype), "type of a latent")
    support = Support(settings["kind"], lower, upper)
    return Latent(settings["name"], tuple(settings["shape"]), dtype, support, categories)


def _group_settings(group: Group) -> dict[str, Any]:
    return {
        "kind": group.kind,
        "axes": group.axes,
        "length": group.length,
        "num_channels": group.num_channels,
        "has_positions": group.has_positions,
        "width": group.width,
        "has_gaps": group.has_gaps,
    }


def _group_from(settings: dict[str, Any]) -> Group:
    keys = "kind", "axes", "length", "num_channels", "has_positions"
    width, has_gaps = settings.get("width", 0), settings.get("has_gaps", False)
    return Group(*(settings[key] for key in keys))._replace(width=width, has_gaps=has_gaps)
