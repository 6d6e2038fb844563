"""A fitted DiscoField as JSON settings and named arrays, and back. The keys are the file format."""

import copy
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import nn

from pyro_disco.images.serialization import (
    describe_draws,
    describe_options,
    describe_reading,
    restore_code,
    restore_draws,
    restore_profile,
)
from pyro_disco.runtime.checks import WrongNetworkError, require
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.encoder.encoder import Encoder
from pyro_disco.segmentation.field import PROBABILITIES, DiscoField
from pyro_disco.segmentation.marginals import Marginals
from pyro_disco.segmentation.parts import kinds_of_part
from pyro_disco.segmentation.parts.base import Arrays, Task
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.features.serialization import describe_features, restore_features, try_out

_OPTIONS = (
    "random_state",
    "num_steps",
    "channel_axis",
    "progress",
    "spatial_dims",
    "memory_gb",
    "normalize",
)


def disco_field_to_parts(field: DiscoField) -> tuple[dict[str, Any], Arrays]:
    features = field._expectations()
    settings = {
        "options": describe_options(field, _OPTIONS)
        | {"encoder": field.encoder and os.fspath(field.encoder)},
        "features": describe_features(features),
        "expects_given": field._has_given,
        "weights": field.marginals.blend.weights,
        "biases": field.marginals.blend.biases,
        "has_users_network": field._users_network() is not None,
        "reading": describe_reading(field),
        "draws": describe_draws(field),
    }
    arrays = {"classes": field._code.classes}
    if field.marginals.encoder is not None:
        settings["encoder"], its_arrays = field.marginals.encoder.save()
        arrays |= its_arrays
    for part in field.marginals.parts.values():
        its_settings, its_arrays = part.save()
        settings |= its_settings
        arrays |= its_arrays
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
    encoder = None
    if "encoder" in settings:
        encoder = Encoder.load(features.standardization, settings["encoder"], arrays)
    num_features = encoder.num_features if encoder else 0
    task = Task(
        features,
        num_labels,
        bool(settings["expects_given"]),
        module,
        num_features,
        code.are_objects,
    )
    kinds = kinds_of_part(settings)
    blend = _read_blend(settings, num_labels, kinds)
    parts = {name: kinds[name].load(task, settings, arrays) for name in blend.weights}
    field._adopt(code, task, Marginals(parts, blend, encoder))
    field.network = PROBABILITIES if field._other_tool() else copy.deepcopy(field._users_network())
    restore_profile(field, settings["reading"])
    restore_draws(field, settings["draws"])
    require(field._noise, "noise")
    return field


def _read_blend(settings: dict[str, Any], num_labels: int, names: Collection[str]) -> Blend:
    weights = {name: float(weight) for name, weight in settings["weights"].items()}
    biases = tuple(map(float, settings["biases"]))
    require(weights and weights.keys() <= set(names), "parts")
    require(len(biases) == num_labels and np.isfinite([*weights.values(), *biases]).all(), "blend")
    return Blend(weights, biases)
