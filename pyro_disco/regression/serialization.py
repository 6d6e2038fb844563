"""A fitted regressor as plain settings and arrays. The keys here are those of saved files."""

import numbers
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_disco.regression.columns import Columns
from pyro_disco.regression.estimator import DiscoRegressor
from pyro_disco.regression.predictor import Predictor
from pyro_disco.runtime.checks import check_count


def regressor_to_parts(regressor: DiscoRegressor) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    check_is_fitted(regressor)
    seed = regressor.random_state
    settings = {
        "random_state": seed if isinstance(seed, numbers.Integral) else None,
        "num_steps": regressor.num_steps,
        "columns": _column_settings(regressor._columns),
        "feature_names": list(getattr(regressor, "feature_names_in_", ())),
        "output_shape": regressor.output_shape_,
    }
    tensors = _tensors_by_key(regressor._predictor)
    return settings, {key: tensor.detach().numpy() for key, tensor in tensors.items()}


def regressor_from_parts(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> DiscoRegressor:
    columns = _read_columns(settings["columns"])
    feature_names = settings["feature_names"]
    _check_types(columns, feature_names)
    output_shape = tuple(check_count("output_shape", size) for size in settings["output_shape"])
    lengths = {len(entries) for entries in _column_settings(columns).values()}
    if len(lengths) != 1 or len(arrays["extra_noise"]) != np.prod(output_shape):
        raise ValueError("its columns or outputs do not add up")

    regressor = DiscoRegressor(settings["random_state"], num_steps=settings["num_steps"])
    regressor._columns = columns
    regressor._predictor = _read_predictor(columns, arrays)
    regressor.output_shape_ = output_shape
    regressor.n_features_in_ = len(columns.names)
    if feature_names:
        regressor.feature_names_in_ = np.array(feature_names, object)
    return regressor


def _column_settings(columns: Columns) -> dict[str, list[Any]]:
    return {
        "names": columns.names,
        "categories": columns.categories,
        "had_rare": columns.had_rare,
        "had_missing": columns.had_missing,
    }


def _read_columns(settings: dict[str, Any]) -> Columns:
    columns = Columns(
        names=settings["names"],
        categories=settings["categories"],
        had_rare=settings["had_rare"],
        had_missing=settings["had_missing"],
    )
    if settings.keys() != _column_settings(columns).keys():
        raise ValueError("its columns are described with unknown keys")
    return columns


def _tensors_by_key(predictor: Predictor) -> dict[str, Tensor]:
    members = predictor.members
    smoother = predictor.smoother
    tensors = {
        "smoother_share": predictor.smoother_share,
        "stretch": predictor.stretch,
        "extra_noise": predictor.extra_noise,
        "bounds": predictor.bounds,
        "members.frequencies": members.frequencies,
        "members.phases": members.phases,
        "members.probes": members.probes,
        "smoother.anchors": smoother.anchors,
        "smoother.coefficients": smoother.coefficients,
        "smoother.log_rates": smoother.log_rates,
        "smoother.log_variances": smoother.log_variances,
    }
    scalings = {"inputs.scaling": predictor.inputs.scaling, "targets": predictor.targets}
    for prefix, scaling in scalings.items():
        tensors[f"{prefix}.median"] = scaling.median
        tensors[f"{prefix}.spread"] = scaling.spread
        tensors[f"{prefix}.is_heavy"] = scaling.is_heavy
        tensors[f"{prefix}.mean"] = scaling.mean
        tensors[f"{prefix}.deviation"] = scaling.deviation
    layers: dict[str, Any] = {
        "members.encoder.0": members.encoder[0],
        "members.encoder.1": members.encoder[1],
        "members.encoder.2": members.encoder[2],
        "members.readout": members.readout,
        "members.skip": members.skip,
        "members.join": members.join,
        "members.head": members.head,
    }
    for prefix, layer in layers.items():
        tensors[f"{prefix}.weight"] = layer.weight
        tensors[f"{prefix}.bias"] = layer.bias
    return tensors


def _read_predictor(columns: Columns, arrays: dict[str, np.ndarray]) -> Predictor:
    num_outputs = len(arrays["extra_noise"])
    num_anchors = len(arrays["smoother.anchors"])
    with torch.device("meta"):  # nothing is allocated until the shapes are known to agree
        expected = Predictor(columns, num_outputs, num_anchors).double()
    for key, tensor in _tensors_by_key(expected).items():
        _check_array(key, torch.from_numpy(arrays[key]), tensor)

    with torch.device("cpu"):
        predictor = Predictor(columns, num_outputs, num_anchors).double().requires_grad_(False)
    for key, tensor in _tensors_by_key(predictor).items():
        tensor.copy_(torch.from_numpy(arrays[key]))
    return predictor


def _check_array(key: str, found: Tensor, expected: Tensor) -> None:
    is_valid = ~found.isnan() if key == "bounds" else found.isfinite()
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
