"""A fitted field as JSON settings and named arrays, and back. Whatever comes back is checked before use."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch

from pyro_disco.images.labels import LabelCode
from pyro_disco.trees.compiled.layout import MAX_OFFSET, Forest
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.category import CategoryTests
from pyro_disco.trees.features.depth import DepthTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.features.marginals import num_marginal_planes
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.model.forests import Tables, arity_of
from pyro_disco.trees.model.stages import Ensemble
from pyro_disco.trees.model.structure import Structure

Arrays = dict[str, np.ndarray]

_FAMILIES: dict[str, Any] = {
    "CategoryTests": CategoryTests,
    "DepthTests": DepthTests,
    "IntensityTests": IntensityTests,
}
_OPTIONS = (
    "ignore_label",
    "random_state",
    "objective",
    "boosted_stages",
    "subsample",
    "channel_axis",
    "progress",
    "spatial_dims",
    "memory_gb",
)
_MEASUREMENTS = {
    "means": 1,
    "scales": 1,
    "value_range": 1,
    "categories": 2,
    "typical_depth": 0,
}  # their numbers of axes
_FOREST_TYPES = (np.int64, np.int64, np.int64, np.int32, np.float32, np.uint32)


def field_to_parts(dtf: DecisionTreeField) -> tuple[dict[str, Any], Arrays]:
    structure, weights = dtf._fitted(), dtf._tables()
    settings = {
        "options": {name: getattr(dtf, name) for name in _OPTIONS}
        | {"ignore_label": dtf._code.ignore_label},
        "asked_factor_types": [asdict(kind) for kind in dtf.factor_types or ()],
        "asked_features": dtf.features and _describe(dtf.features),
        "factor_types": [asdict(kind) for kind in structure.factor_types],
        "features": _describe(structure.features),
        "num_stages": len(structure.stages),
        "background_label": structure.background_label,
        "expects_given": structure.expects_given,
    }
    arrays = {"classes": dtf.classes_, "trust": weights.trust.numpy(force=True).reshape(1)}
    own = [
        Ensemble(forest, tables.numpy(force=True))
        for forest, tables in zip(structure.forests, weights.nodes, strict=True)
    ]
    for kind, ensembles in (("stage", structure.stages), ("forest", own)):
        for number, (forest, tables) in enumerate(ensembles):
            arrays |= {
                f"{kind}.{number}.{name}": array
                for name, array in (forest._asdict() | {"tables": tables}).items()
            }
    return settings, arrays


def field_from_parts(settings: dict[str, Any], arrays: Arrays) -> DecisionTreeField:
    asked_types, asked_features = settings["asked_factor_types"], settings["asked_features"]
    dtf = DecisionTreeField(
        [FactorType(**kind) for kind in asked_types] or None,
        asked_features and _restore(asked_features),
        **settings["options"],
    )
    classes, trust, features = arrays["classes"], arrays["trust"], _restore(settings["features"])
    _require(np.array_equal(LabelCode.of([classes], dtf.ignore_label).classes, classes), "classes")
    _require(trust.shape == (1,) and trust.dtype.kind == "f" and np.isfinite(trust).all(), "trust")
    _require(settings["background_label"] in range(-1, len(classes)), "background label")
    num_planes = _count_planes(features) + (
        num_marginal_planes(features, len(classes)) if settings["num_stages"] else 0
    )
    factor_types = [FactorType(**kind) for kind in settings["factor_types"]]
    arities = sorted({kind.arity for kind in factor_types})
    stages = [
        _read_ensemble(arrays, f"stage.{n}", (1, features.num_axes), num_planes, len(classes))
        for n in range(settings["num_stages"])
    ]
    own = [
        _read_ensemble(arrays, f"forest.{n}", (arity, features.num_axes), num_planes, len(classes))
        for n, arity in enumerate(arities)
    ]
    _require(
        bool(own) and all(_has_types(forest, factor_types) for forest, _ in own), "factor types"
    )
    structure = Structure(
        features,
        factor_types,
        stages,
        [forest for forest, _ in own],
        len(classes),
        int(settings["background_label"]),
        bool(settings["expects_given"]),
    )
    weights = Tables([torch.tensor(tables) for _, tables in own], torch.tensor(trust).squeeze())
    return dtf._adopt(LabelCode(classes, dtf.ignore_label), structure, weights)


def _describe(features: FeatureTests) -> dict[str, Any]:
    if type(features) not in _FAMILIES.values():
        raise TypeError(
            f"A field with {type(features).__name__} could not be loaded again. Use pickle for your own tests."
        )
    return {"family": type(features).__name__, "values": asdict(features)}


def _restore(description: dict[str, Any]) -> FeatureTests:
    family, values = (
        _FAMILIES[description["family"]],
        {"num_axes": 2} | description["values"],
    )  # format 1 has no volumes
    for name in _MEASUREMENTS.keys() & values.keys():
        measured = np.array(values[name])
        is_shaped = measured.ndim == _MEASUREMENTS[name] and (
            name != "value_range" or len(measured) == 2
        )
        _require(
            not measured.size or (is_shaped and measured.dtype.kind in "fi"), name
        )  # empty until calibrated
    features = family(**{field.name: values[field.name] for field in fields(family) if field.init})
    return features.with_measurements(
        **{field.name: values[field.name] for field in fields(family) if not field.init}
    )


def _count_planes(features: FeatureTests) -> int:
    """Computing the planes of a tiny image also tries out the calibration."""
    _require(type(features.num_axes) is int and features.num_axes in (2, 3), "number of axes")
    _require(all(np.size(getattr(features, name, 0)) for name in _MEASUREMENTS), "calibration")
    with np.errstate(all="raise"):
        count = features.planes(np.ones((*[2] * features.num_axes, features.num_channels))).shape[
            -1
        ]
    _require(count == features.banks()[-1][0].end, "features")
    return count


def _read_ensemble(
    arrays: Arrays, prefix: str, factor_shape: tuple[int, int], num_planes: int, num_labels: int
) -> Ensemble:
    forest, tables = (
        Forest(*(arrays[f"{prefix}.{name}"] for name in Forest._fields)),
        arrays[f"{prefix}.tables"],
    )
    num_trees, num_nodes, (arity, num_axes) = len(forest.roots), len(forest.tests), factor_shape
    shapes = [
        (num_trees, *factor_shape),
        (num_trees,),
        (num_trees,),
        (num_nodes, 2 * num_axes + 5),
        (num_nodes,),
        (num_nodes,),
    ]
    _require(
        num_trees > 0
        and [(a.shape, a.dtype) for a in forest] == list(zip(shapes, _FOREST_TYPES, strict=True)),
        prefix,
    )
    _require(
        tables.shape == (num_nodes, *[num_labels] * arity) and tables.dtype.kind == "f",
        f"{prefix}.tables",
    )
    _require(np.isfinite(tables).all() and np.isfinite(forest.thresholds).all(), f"{prefix}.tables")
    _require(_are_trees(forest), f"{prefix}.left_children")
    _require(_stays_in_bounds(forest, num_planes), f"{prefix}.tests")
    return Ensemble(forest, tables)


def _are_trees(forest: Forest) -> bool:
    """Every node is a root or the child of one earlier node."""
    parents = np.flatnonzero(forest.left_children)
    left = forest.left_children[parents].astype(np.int64)
    named = np.sort(np.concatenate([forest.roots, left, left + 1]))
    return bool((left > parents).all() and (np.diff(forest.roots) > 0).all()) and np.array_equal(
        named, np.arange(len(forest.tests))
    )


def _stays_in_bounds(forest: Forest, num_planes: int) -> bool:
    probes = np.vstack(np.hsplit(forest.tests[:, :-1], 2))
    ranges = [
        (probes[:, 0], 0, arity_of(forest) - 1),
        (probes[:, 1:-1], -MAX_OFFSET, MAX_OFFSET),
        (probes[:, -1], 0, num_planes - 1),
        (forest.tests[:, -1], -1, 1),
        (forest.offsets[:, 0], 0, 0),
    ]
    return all(
        lowest <= values.min() and values.max() <= highest for values, lowest, highest in ranges
    )


def _has_types(forest: Forest, factor_types: list[FactorType]) -> bool:
    owners = [
        n
        for n, kind in enumerate(factor_types)
        if kind.arity == arity_of(forest)
        for _ in range(min(kind.num_trees, len(forest.roots) + 1))
    ]
    return owners == forest.factor_types.tolist() and np.array_equal(
        forest.offsets, [factor_types[n].offsets for n in owners]
    )


def _require(condition: Any, part: str) -> None:
    if not condition:
        raise ValueError(f"its {part} is inconsistent")
