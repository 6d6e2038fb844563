"""A fitted regressor as plain settings and arrays. The keys here are those of saved files."""

import numbers
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_disco.regression.compiled.routing import LEAF
from pyro_disco.regression.estimator import DiscoRegressor
from pyro_disco.regression.migration import upgrade_tensors
from pyro_disco.regression.model.ensemble import NUM_MEMBERS
from pyro_disco.regression.model.extremes import NUM_EXTREMES, Extremes
from pyro_disco.regression.model.forests import Forest
from pyro_disco.regression.model.predictor import Predictor
from pyro_disco.regression.reading.columns import Columns
from pyro_disco.regression.reading.missing_codes import MissingValues, as_codes
from pyro_disco.regression.reading.notations import NOTATIONS
from pyro_disco.regression.reading.time_zones import zone_named
from pyro_disco.regression.reading.traits import DATES, DURATIONS, LABELS, NUMBERS, Traits
from pyro_disco.regression.support import Support, Wanted
from pyro_disco.runtime.checks import check_count, require

_FOREST_DTYPES = {
    "roots": np.int32,
    "columns": np.int32,
    "values": np.float64,
    "children": np.int32,
    "encodings": np.float64,
}


def regressor_to_parts(regressor: DiscoRegressor) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    check_is_fitted(regressor)
    seed = regressor.random_state
    predictor = regressor._predictor
    settings = {
        "random_state": seed if isinstance(seed, numbers.Integral) else None,
        "num_steps": regressor.num_steps,
        "columns": _column_settings(regressor._columns),
        "feature_names": list(getattr(regressor, "feature_names_in_", ())),
        "output_shape": regressor.output_shape_,
        "missing_values": _missing_settings(regressor.missing_values),
        "support": _support_settings(regressor),
        "num_rows": regressor._num_rows,
        "traits": [traits._asdict() for traits in regressor._columns.traits],
        "reads_opinions": predictor.reads_trees,
        "has_extremes": predictor.extremes is not None,
        "num_forests": [len(folds) for folds in predictor.forests],
    }
    arrays = {key: tensor.numpy() for key, tensor in _tensors_by_key(predictor).items()}
    return settings, arrays | _forests_to_arrays(predictor.forests)


def regressor_from_parts(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> DiscoRegressor:
    columns = _read_columns(settings["columns"], settings.get("traits"))
    feature_names = settings["feature_names"]
    _check_types(columns, feature_names)
    output_shape = tuple(check_count("output_shape", size) for size in settings["output_shape"])
    lengths = {len(entries) for entries in _column_settings(columns).values()}
    if len(lengths) != 1 or len(arrays["extra_noise"]) != np.prod(output_shape):
        raise ValueError("its columns or outputs do not add up")

    regressor = DiscoRegressor(settings["random_state"], num_steps=settings["num_steps"])
    regressor.support = _read_support(settings.get("support", "auto"))
    regressor.missing_values = _read_missing(settings.get("missing_values"))
    regressor._num_rows = check_count("num_rows", settings.get("num_rows", 0), 0)
    regressor._columns = columns
    regressor._predictor = _read_predictor(columns, arrays, settings)
    regressor.output_shape_ = output_shape
    regressor.n_features_in_ = len(columns.names)
    if feature_names:
        regressor.feature_names_in_ = np.array(feature_names, object)
    return regressor


def _support_settings(regressor: DiscoRegressor) -> str | list[Any]:
    """A word as it is. Any other form becomes a list with an entry for each output."""
    outcomes = regressor._predictor.outcomes
    if isinstance(regressor.support, str):
        return regressor.support
    pairs = zip(outcomes.supports, outcomes.is_inferred, strict=True)
    return ["auto" if is_inferred else astuple(support) for support, is_inferred in pairs]


def _read_support(settings: str | list[Any]) -> Wanted:
    if isinstance(settings, str):
        return settings
    return [entry if isinstance(entry, str) else Support(*entry) for entry in settings]


def _missing_settings(missing_values: MissingValues) -> Any:
    """A dict becomes pairs, since JSON would turn the numbers of columns into text."""
    if not isinstance(missing_values, Mapping):
        return as_codes(missing_values)
    return {
        "by_column": [
            [name if isinstance(name, numbers.Real) else str(name), as_codes(codes)]
            for name, codes in missing_values.items()
        ]
    }


def _read_missing(settings: Any) -> MissingValues:
    if isinstance(settings, dict):
        return {name: as_codes(codes) for name, codes in settings["by_column"]}
    return as_codes(settings)


def _read_traits(settings: dict[str, Any]) -> Traits:
    periods = tuple(map(float, settings["periods"]))
    if not all(period > 0 for period in periods):
        raise ValueError("its dates have wrong periods")
    is_format_3 = "kind" not in settings
    traits = Traits(
        is_date=bool(settings["is_date"]),
        periods=periods,
        missing_numbers=tuple(map(float, settings["strays" if is_format_3 else "missing_numbers"])),
        low=float(settings["low"]),
        high=float(settings["high"]),
        reach=float(settings["reach"]),
        rare_share=float(settings["rare_share"]),
    )
    if is_format_3:
        return traits
    traits = traits._replace(
        kind=settings["kind"],
        notations=tuple(settings["notations"]),
        unit=settings["unit"],
        zone=settings["zone"],
        missing_texts=tuple(settings["missing_texts"]),
        refuses_codes=bool(settings["refuses_codes"]),
        stand_ins=tuple(map(float, settings["stand_ins"])),
        groups_by_point=bool(settings.get("groups_by_point", False)),
        had_text=bool(settings.get("had_text", True)),
    )
    require(
        traits.kind in ("", NUMBERS, DATES, DURATIONS, LABELS)
        and set(traits.notations) <= set(NOTATIONS)
        and _is_list_of([traits.unit, *traits.missing_texts], str)
        and (traits.zone is None or zone_named(traits.zone))
        and len(traits.stand_ins) in (0, NUM_MEMBERS)
        and np.isfinite(traits.stand_ins).all(),
        "reading of a column",
    )
    return traits


def _column_settings(columns: Columns) -> dict[str, list[Any]]:
    return {
        "names": columns.names,
        "categories": columns.categories,
        "had_rare": columns.had_rare,
        "had_missing": columns.had_missing,
    }


def _read_columns(settings: dict[str, Any], traits: list[Any] | None) -> Columns:
    if traits is not None and len(traits) != len(settings["names"]):
        raise ValueError("its columns do not add up")
    columns = Columns(
        names=settings["names"],
        categories=settings["categories"],
        had_rare=settings["had_rare"],
        had_missing=settings["had_missing"],
        traits=list(map(_read_traits, traits)) if traits else [Traits()] * len(settings["names"]),
    )
    if settings.keys() != _column_settings(columns).keys():
        raise ValueError("its columns are described with unknown keys")
    for number, categories in enumerate(columns.categories):
        if categories is not None:  # the trees look codes up
            codes = set(columns.traits[number].stand_ins)
            require(codes <= set(range(len(categories))), "stand-in for a category")
    return columns


def _tensors_by_key(predictor: Predictor) -> dict[str, Tensor]:
    """So the names of the predictor's modules and buffers are fixed too."""
    tensors = predictor.state_dict()
    if extremes := predictor.extremes:
        tensors |= {"extremes.values": extremes.values, "extremes.chances": extremes.chances}
    return tensors


def _read_predictor(
    columns: Columns, arrays: dict[str, np.ndarray], settings: dict[str, Any]
) -> Predictor:
    num_outputs = len(arrays["extra_noise"])
    num_anchors = len(arrays["smoother.anchors"])
    num_forests = settings.get("num_forests", [])
    if len(num_forests) not in (0, num_outputs):
        raise ValueError("its trees and outputs do not add up")

    def empty() -> Predictor:
        predictor = Predictor(columns, num_outputs, num_anchors)
        if settings.get("reads_opinions") and num_forests:
            predictor.feed_trees_to_members()
        if settings.get("has_extremes"):
            zeros = torch.zeros(2, num_outputs, NUM_EXTREMES, dtype=torch.float64)
            predictor.extremes = Extremes(*zeros)
        return predictor.double()

    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    if "traits" not in settings:
        tensors = upgrade_tensors(tensors)
    with torch.device("meta"):  # nothing is allocated until the shapes are known to agree
        expected = empty()
    for key, tensor in _tensors_by_key(expected).items():
        _check_array(key, tensors[key], tensor)

    with torch.device("cpu"):
        predictor = empty().requires_grad_(False)
    for key, tensor in _tensors_by_key(predictor).items():
        tensor.copy_(tensors[key])
    most_categories = max((len(known or ()) for known in columns.categories), default=0)
    inputs = predictor.inputs
    shape = _InputShape(inputs.num_compact, inputs.num_categorical, most_categories)
    predictor.forests = _forests_from_arrays(arrays, num_forests, shape)
    return predictor


def _check_array(key: str, found: Tensor, expected: Tensor) -> None:
    is_valid = ~found.isnan() if key in ("bounds", "outcomes.limits") else found.isfinite()
    if found.shape != expected.shape or found.dtype != expected.dtype or not is_valid.all():
        raise ValueError(f"its array {key} is wrong")


def _check_types(columns: Columns, feature_names: Any) -> None:
    are_right = (
        _is_list_of(columns.names, str)
        and _is_list_of(feature_names, str)
        and _is_list_of(columns.had_rare, bool)
        and _is_list_of(columns.had_missing, bool)
        and _is_list_of(columns.categories, list | None)
        and all(_is_list_of(keys, str | None) for keys in columns.categories if keys is not None)
    )
    if not are_right:
        raise ValueError("its columns are described with the wrong types")
    if len(feature_names) not in (0, len(columns.names)):
        raise ValueError("its feature names do not match its columns")


def _is_list_of(values: object, kind: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


class _InputShape(NamedTuple):
    num_columns: int
    num_categorical: int
    most_categories: int


def _forests_to_arrays(by_output: list[list[Forest]]) -> dict[str, np.ndarray]:
    return {
        f"forest.{output}.{fold}.{key}": getattr(forest, key)
        for output, forests in enumerate(by_output)
        for fold, forest in enumerate(forests)
        for key in _FOREST_DTYPES
    }


def _forests_from_arrays(
    arrays: dict[str, np.ndarray], counts: list[int], shape: _InputShape
) -> list[list[Forest]]:
    by_output = []
    for output, count in enumerate(counts):
        folds = range(check_count("num_forests", count))
        by_output.append([_read_forest(arrays, f"forest.{output}.{fold}", shape) for fold in folds])
    return by_output


def _read_forest(arrays: dict[str, np.ndarray], prefix: str, shape: _InputShape) -> Forest:
    """Every index is checked before a compiled loop sees it."""
    parts = {key: arrays[f"{prefix}.{key}"] for key in _FOREST_DTYPES}
    forest = Forest(**parts)
    are_plain = all(
        part.dtype == _FOREST_DTYPES[key] and np.isfinite(part).all() for key, part in parts.items()
    )
    if not (are_plain and _has_its_shapes(forest, shape) and _reaches_leaves(forest, shape)):
        raise ValueError(f"its trees {prefix} are wrong")
    return forest


def _has_its_shapes(forest: Forest, shape: _InputShape) -> bool:
    count = forest.columns.size
    return (
        forest.roots.ndim == 1
        and forest.columns.shape == forest.values.shape == (count,)
        and forest.children.shape == (count, 2)
        and forest.encodings.shape == (shape.num_categorical, 1 + shape.most_categories)
    )


def _reaches_leaves(forest: Forest, shape: _InputShape) -> bool:
    """Children come after their parents, so no path is endless."""
    count = len(forest.columns)
    parents = np.flatnonzero(forest.columns != LEAF)
    children = forest.children[parents]
    return bool(
        ((forest.roots >= 0) & (forest.roots < count)).all()
        and ((forest.columns >= LEAF) & (forest.columns < shape.num_columns)).all()
        and ((children > parents[:, None]) & (children < count)).all()
    )
