"""Feature tests as JSON, and back. The keys are the file format."""

from typing import Any, NamedTuple

import numpy as np

from pyro_disco.runtime.checks import require
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.category import CategoryTests
from pyro_disco.trees.features.depth import DepthTests
from pyro_disco.trees.features.filters import FilterTests
from pyro_disco.trees.features.intensity import IntensityTests


class _Family(NamedTuple):
    cls: type[FeatureTests]
    settings: tuple[str, ...]  # the arguments of its constructor
    measurements: tuple[str, ...]  # what calibration adds


_SETTINGS = ("max_offset", "radii", "position", "num_tests")
_OF_INTENSITIES = ("num_axes", "means", "scales", "value_range", "value_type", "compresses")
_FAMILIES = {
    "CategoryTests": _Family(CategoryTests, _SETTINGS, ("num_axes", "categories")),
    "DepthTests": _Family(DepthTests, (*_SETTINGS, "far"), ("num_axes", "typical_depth")),
    "FilterTests": _Family(FilterTests, _SETTINGS, _OF_INTENSITIES),
    "IntensityTests": _Family(IntensityTests, _SETTINGS, _OF_INTENSITIES),
}
_OF_OLDER_FORMATS = {"num_axes": 2, "compresses": False}
_AXES_OF_NUMBERS = {"means": 1, "scales": 1, "value_range": 1, "categories": 2, "typical_depth": 0}


def describe_features(features: FeatureTests) -> dict[str, Any]:
    for name, family in _FAMILIES.items():
        if type(features) is family.cls:
            keys = family.settings + family.measurements
            return {"family": name, "values": {key: getattr(features, key) for key in keys}}
    raise TypeError(
        f"A field with {type(features).__name__} could not be loaded again. Use pickle for your "
        "own tests."
    )


def restore_features(description: dict[str, Any]) -> FeatureTests:
    family = _FAMILIES[description["family"]]
    values = _OF_OLDER_FORMATS | description["values"]
    for key in _AXES_OF_NUMBERS.keys() & values.keys():
        numbers = np.array(values[key])
        if numbers.size:  # it is empty until calibrated
            require(numbers.ndim == _AXES_OF_NUMBERS[key] and numbers.dtype.kind in "fi", key)
            require(key != "value_range" or len(numbers) == 2, key)
    features = family.cls(**{key: values[key] for key in family.settings})
    measured = {key: values[key] for key in family.measurements if values[key] != []}
    return features.with_measurements(**measured)


def try_out(features: FeatureTests) -> None:
    """Check a restored calibration, by computing the planes of a tiny image."""
    require(type(features.num_axes) is int and features.num_axes in (2, 3), "number of axes")
    require(all(np.size(getattr(features, key, 0)) for key in _AXES_OF_NUMBERS), "calibration")
    with np.errstate(all="raise"):
        planes = features.planes(np.ones((*[2] * features.num_axes, features.num_channels)))
    require(planes.shape[-1] == features.num_planes, "features")
