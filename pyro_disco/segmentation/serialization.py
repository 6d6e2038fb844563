"""A fitted DiscoField as JSON settings and named arrays, and back. The keys are the file format."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from pyro_disco.images.serialization import (
    describe_draws,
    describe_options,
    describe_reading,
    restore_code,
    restore_draws,
    restore_experience,
)
from pyro_disco.runtime.checks import WrongNetworkError, require
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.field import DiscoField
from pyro_disco.segmentation.marginals import Marginals
from pyro_disco.segmentation.parts import BoostedTrees, NetworkInputs, TrainedNetwork, UsersNetwork
from pyro_disco.segmentation.symmetries import all_moves
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.features.serialization import describe_features, restore_features, try_out
from pyro_disco.trees.serialization import Arrays, stage_from_arrays, stage_to_arrays

_OPTIONS = (
    "random_state",
    "num_steps",
    "channel_axis",
    "progress",
    "spatial_dims",
    "memory_gb",
    "normalize",
)
_NETWORK = "network."


def disco_field_to_parts(field: DiscoField) -> tuple[dict[str, Any], Arrays]:
    features = field._expectations()
    network = field.marginals.network
    settings = {
        "options": describe_options(field, _OPTIONS),
        "features": describe_features(features),
        "expects_given": field._has_given,
        "weights": field.marginals.blend.weights,
        "biases": field.marginals.blend.biases,
        "has_users_network": isinstance(network, UsersNetwork),
        "num_unets": len(network.unets) if isinstance(network, TrainedNetwork) else 0,
        "moves": network.moves if isinstance(network, TrainedNetwork) else [],
        "reading": describe_reading(field),
        "draws": describe_draws(field),
    }
    arrays = {"classes": field._code.classes}
    if network is not None:
        for name, tensor in _module_of(network).state_dict().items():
            wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            arrays[_NETWORK + name] = wide.numpy(force=True)
    if field.marginals.trees is not None:
        arrays |= stage_to_arrays("trees", field.marginals.trees.ensemble, len(field.classes_))
    return settings, arrays


def disco_field_from_parts(
    settings: dict[str, Any], arrays: Arrays, module: nn.Module | None
) -> DiscoField:
    """Everything is checked before use, since the compiled loops check nothing."""
    if settings["has_users_network"] != (module is not None):
        raise WrongNetworkError(
            "This DiscoField trained its own network. Leave out network=."
            if module is not None
            else "This DiscoField was fitted with network=. A file holds its weights but not its "
            "code, so pass a module of the same architecture: load(path, network=module)."
        )
    field = DiscoField(None, **settings["options"])
    code = restore_code(arrays["classes"], field.ignore_label, settings["reading"])
    num_labels = len(code.classes)
    features = restore_features(settings["features"])
    if not isinstance(features, IntensityTests):
        raise ValueError("its features are of another family")
    try_out(features)
    blend = _read_blend(settings, num_labels)

    network: TrainedNetwork | UsersNetwork | None = None
    if module is not None:
        network = UsersNetwork(copy.deepcopy(module), num_labels)
        _load_users_weights(network.module, arrays)
        field.network = copy.deepcopy(network.module)
    elif "network" in blend.weights:
        network = _read_network(settings, arrays, features, num_labels)
    trees = None
    if "trees" in blend.weights:
        sizes = features.num_axes, features.num_planes, num_labels
        trees = BoostedTrees(features, stage_from_arrays("trees", arrays, *sizes), num_labels)

    field._adopt(code, features, Marginals(network, trees, blend), bool(settings["expects_given"]))
    restore_draws(field, settings["draws"])
    restore_experience(field, settings["reading"])
    require(field._noise, "noise")
    return field


def _read_blend(settings: dict[str, Any], num_labels: int) -> Blend:
    weights = {name: float(weight) for name, weight in settings["weights"].items()}
    biases = tuple(map(float, settings["biases"]))
    require(weights and weights.keys() <= {"network", "trees"}, "parts")
    require(len(biases) == num_labels and np.isfinite([*weights.values(), *biases]).all(), "blend")
    return Blend(weights, biases)


def _read_network(
    settings: dict[str, Any], arrays: Arrays, features: IntensityTests, num_labels: int
) -> TrainedNetwork:
    inputs = NetworkInputs(features, num_labels if settings["expects_given"] else 0)
    require(settings["num_unets"] in (1, 2), "network")
    network = TrainedNetwork(inputs, num_labels, seed=0, count=settings["num_unets"])
    network.moves = [int(move) for move in settings["moves"]]
    require(set(network.moves) <= set(all_moves(features.num_axes)), "moves")
    state = _saved_state(arrays, network.members) or {}
    require(state and all(tensor.isfinite().all() for tensor in state.values()), "network")
    network.members.load_state_dict(state)
    return network


def _load_users_weights(module: nn.Module, arrays: Arrays) -> None:
    state = _saved_state(arrays, module)
    if state is None:
        raise WrongNetworkError(
            "network has other weights than the one that this DiscoField was fitted with. Pass a "
            "module of the same architecture."
        )
    module.load_state_dict(state)


def _saved_state(arrays: Arrays, module: nn.Module) -> dict[str, torch.Tensor] | None:
    """None unless it has the module's names and shapes. The file gives a scalar one axis."""
    saved = {
        name.removeprefix(_NETWORK): array
        for name, array in arrays.items()
        if name.startswith(_NETWORK)
    }
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if {name: own.shape for name, own in saved.items()} != {
        name: tuple(shape) or (1,) for name, shape in shapes.items()
    }:
        return None
    return {name: torch.from_numpy(array).reshape(shapes[name]) for name, array in saved.items()}


def _module_of(network: TrainedNetwork | UsersNetwork) -> nn.Module:
    return network.members if isinstance(network, TrainedNetwork) else network.module
