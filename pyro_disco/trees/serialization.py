"""A fitted field as JSON settings and named arrays, and back.

The keys are the file format. Renaming a Python attribute must not change them.
"""

from typing import Any

import numpy as np
import torch

from pyro_disco.images.serialization import (
    describe_draws,
    describe_options,
    describe_reading,
    restore_code,
    restore_draws,
    restore_profile,
)
from pyro_disco.runtime.checks import require
from pyro_disco.trees.compiled.layout import Forest, ObliviousTrees
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.marginals import num_marginal_planes
from pyro_disco.trees.features.serialization import describe_features, restore_features, try_out
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.model.consistency import (
    check_ensemble,
    check_factor_types,
    check_oblivious_trees,
)
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.stages import Ensemble, Stage, with_padded_tables
from pyro_disco.trees.model.structure import Structure

Arrays = dict[str, np.ndarray]

# These two also name public arguments, which stay.
_OPTIONS = (
    "random_state",
    "objective",
    "boosted_stages",
    "subsample",
    "channel_axis",
    "progress",
    "spatial_dims",
    "memory_gb",
    "normalize",
)
_FACTOR_TYPE_KEYS = ("offsets", "num_trees", "max_depth", "prior_scale", "max_offset")
_FOREST_KEYS = ("offsets", "roots", "factor_types", "tests", "thresholds", "left_children")
_OBLIVIOUS_KEYS = ("level_tests", "level_thresholds", "leaf_tables")


def field_to_parts(dtf: DecisionTreeField) -> tuple[dict[str, Any], Arrays]:
    structure = dtf._fitted()
    weights = dtf._tables()
    settings = {
        "options": describe_options(dtf, _OPTIONS),
        "asked_factor_types": [_describe_factor_type(kind) for kind in dtf.factor_types or ()],
        "asked_features": dtf.features and describe_features(dtf.features),
        "factor_types": [_describe_factor_type(kind) for kind in structure.factor_types],
        "features": describe_features(structure.features),
        "num_stages": len(structure.stages),
        "background_label": structure.background_label,
        "expects_given": structure.expects_given,
        "mean_field_share": structure.mean_field_share,
        "reading": describe_reading(dtf),
        "draws": describe_draws(dtf),
    }
    arrays = {"classes": dtf._code.classes, "trust": weights.trust.numpy(force=True).reshape(1)}
    for number, stage in enumerate(structure.stages):
        arrays |= stage_to_arrays(f"stage.{number}", stage, structure.num_labels)
    for number, (forest, tables) in enumerate(zip(structure.forests, weights.nodes, strict=True)):
        ensemble = Ensemble(forest, tables.numpy(force=True))
        arrays |= _ensemble_to_arrays(f"forest.{number}", ensemble)
    return settings, arrays


def field_from_parts(settings: dict[str, Any], arrays: Arrays) -> DecisionTreeField:
    """Everything is checked before use, since the compiled loops check nothing."""
    asked_types = [FactorType(**kind) for kind in settings["asked_factor_types"]]
    asked_features = settings["asked_features"] and restore_features(settings["asked_features"])
    dtf = DecisionTreeField(asked_types or None, asked_features, **settings["options"])

    code = restore_code(arrays["classes"], dtf.ignore_label, settings.get("reading"))
    num_labels = len(code.classes)
    trust = arrays["trust"]
    require(trust.shape == (1,) and trust.dtype.kind == "f" and np.isfinite(trust).all(), "trust")
    require(settings["background_label"] in range(-1, num_labels), "background label")

    features = restore_features(settings["features"])
    try_out(features)
    num_planes = features.num_planes
    if settings["num_stages"]:
        num_planes += num_marginal_planes(features, num_labels)

    def read(prefix: str, arity: int) -> Ensemble:
        ensemble = _ensemble_from_arrays(prefix, arrays)
        check_ensemble(prefix, ensemble, (arity, features.num_axes), num_planes, num_labels)
        return ensemble

    factor_types = [FactorType(**kind) for kind in settings["factor_types"]]
    arities = sorted({kind.arity for kind in factor_types})
    stages = [
        stage_from_arrays(f"stage.{number}", arrays, features.num_axes, num_planes, num_labels)
        for number in range(settings["num_stages"])
    ]
    ensembles = [read(f"forest.{number}", arity) for number, arity in enumerate(arities)]
    forests = [ensemble.forest for ensemble in ensembles]
    check_factor_types(forests, factor_types)
    share = settings.get("mean_field_share")  # from format 3
    require(share is None or (0 < share <= 1 and max(arities) <= 2), "mean field")

    structure = Structure(
        features=features,
        factor_types=factor_types,
        stages=stages,
        forests=forests,
        num_labels=num_labels,
        background_label=int(settings["background_label"]),
        expects_given=bool(settings["expects_given"]),
        mean_field_share=share,
    )
    nodes = [torch.tensor(ensemble.tables) for ensemble in ensembles]
    weights = Tables(nodes, torch.tensor(trust).squeeze())
    dtf._adopt(code, structure, weights)
    if "draws" in settings:  # from format 3
        restore_profile(dtf, settings["reading"])
        restore_draws(dtf, settings["draws"])
    return dtf


def stage_to_arrays(prefix: str, stage: Stage, num_labels: int) -> Arrays:
    if isinstance(stage, Ensemble):
        return _ensemble_to_arrays(prefix, stage)
    unpadded = stage._replace(tables=np.ascontiguousarray(stage.tables[..., :num_labels]))
    return {f"{prefix}.{key}": array for key, array in zip(_OBLIVIOUS_KEYS, unpadded, strict=True)}


def stage_from_arrays(
    prefix: str, arrays: Arrays, num_axes: int, num_planes: int, num_labels: int
) -> Stage:
    if f"{prefix}.{_OBLIVIOUS_KEYS[0]}" in arrays:
        trees = ObliviousTrees(*(arrays[f"{prefix}.{key}"] for key in _OBLIVIOUS_KEYS))
        check_oblivious_trees(prefix, trees, num_axes, num_planes, num_labels)
        return with_padded_tables(trees)
    ensemble = _ensemble_from_arrays(prefix, arrays)
    check_ensemble(prefix, ensemble, (1, num_axes), num_planes, num_labels)
    return ensemble


def _ensemble_to_arrays(prefix: str, ensemble: Ensemble) -> Arrays:
    named = dict(zip(_FOREST_KEYS, ensemble.forest, strict=True)) | {"tables": ensemble.tables}
    return {f"{prefix}.{key}": array for key, array in named.items()}


def _ensemble_from_arrays(prefix: str, arrays: Arrays) -> Ensemble:
    forest = Forest(*(arrays[f"{prefix}.{key}"] for key in _FOREST_KEYS))
    return Ensemble(forest, arrays[f"{prefix}.tables"])


def _describe_factor_type(kind: FactorType) -> dict[str, Any]:
    return {key: getattr(kind, key) for key in _FACTOR_TYPE_KEYS}
