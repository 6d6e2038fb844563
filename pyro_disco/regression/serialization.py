"""A fitted regressor as plain settings and arrays."""

import numbers
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from pyro_disco.regression.columns import Columns
from pyro_disco.regression.estimator import DiscoRegressor
from pyro_disco.regression.predictor import Predictor
from pyro_disco.runtime.checks import check_count


def regressor_to_parts(regressor: DiscoRegressor) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    check_is_fitted(regressor)
    settings = {
        "random_state": regressor.random_state
        if isinstance(regressor.random_state, numbers.Integral)
        else None,
        "num_steps": regressor.num_steps,
        "columns": asdict(regressor._columns),
        "feature_names": list(getattr(regressor, "feature_names_in_", ())),
        "output_shape": regressor.output_shape_,
    }
    return settings, {
        name: tensor.numpy() for name, tensor in regressor._predictor.state_dict().items()
    }


def regressor_from_parts(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> DiscoRegressor:
    columns = Columns(**settings["columns"])
    _check_types(columns, settings["feature_names"])
    shape = tuple(check_count("output_shape", size) for size in settings["output_shape"])
    if len(set(map(len, asdict(columns).values()))) != 1 or len(arrays["extra_noise"]) != np.prod(
        shape
    ):
        raise ValueError("its columns or outputs do not add up")
    with torch.device("meta"):  # nothing is allocated until the shapes are known to agree
        predictor = Predictor(
            columns, len(arrays["extra_noise"]), len(arrays["smoother.anchors"])
        ).double()
    state = predictor.state_dict()
    for name, expected in state.items():
        state[name] = torch.from_numpy(arrays[name])
        is_valid = ~state[name].isnan() if name == "bounds" else state[name].isfinite()
        if (state[name].shape, state[name].dtype) != (
            expected.shape,
            expected.dtype,
        ) or not is_valid.all():
            raise ValueError(f"its array {name} is wrong")
    predictor.load_state_dict(state, assign=True)
    regressor = DiscoRegressor(settings["random_state"], num_steps=settings["num_steps"])
    regressor._columns, regressor._predictor = columns, predictor.requires_grad_(False)
    regressor.output_shape_, regressor.n_features_in_ = shape, len(columns.names)
    if settings["feature_names"]:
        regressor.feature_names_in_ = np.array(settings["feature_names"], object)
    return regressor


def _check_types(columns: Columns, feature_names: Any) -> None:
    lists = [
        (columns.names, str),
        (feature_names, str),
        (columns.had_rare, bool),
        (columns.had_missing, bool),
        (columns.categories, list | None),
        *((keys, str | None) for keys in columns.categories if keys is not None),
    ]
    if not all(
        isinstance(values, list) and all(isinstance(own, kind) for own in values)
        for values, kind in lists
    ):
        raise ValueError("its columns are described with the wrong types")
    if len(feature_names) not in (0, len(columns.names)):
        raise ValueError("its feature names do not match its columns")
