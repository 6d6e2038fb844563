"""Bring what earlier releases stored into today's form, so that prediction knows only that."""

from typing import Any

import torch
from torch import Tensor, nn

from pyro_disco.regression.model.outcome_transform import OutcomeTransform
from pyro_disco.regression.model.predictor import Predictor
from pyro_disco.regression.reading.columns import Columns
from pyro_disco.regression.reading.traits import Traits


def upgrade_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Formats 1 and 2 had no trees, and only clamped their draws to ``bounds``."""
    bounds = tensors["bounds"]
    with torch.device("cpu"):
        added = OutcomeTransform(len(tensors["extra_noise"])).state_dict(prefix="outcomes.")
    return tensors | added | {"outcomes.limits": bounds, "trees_share": bounds.new_zeros(1)}


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """A regressor's attributes. Pickles up to version 0.1 hold its parts, and no stored form."""
    state = {"support": "auto", "missing_values": None} | state
    if "_predictor" not in state or hasattr(state["_predictor"], "forests"):
        return state
    described = vars(state["_columns"])
    traits = described.get("traits") or [Traits()] * len(described["names"])
    columns = Columns(**described | {"traits": traits})
    return state | {
        "_columns": columns,
        "_predictor": _rebuilt(state["_predictor"], columns),
        "_num_rows": state.get("_num_rows", 0),
    }


def _rebuilt(old: nn.Module, columns: Columns) -> Predictor:
    tensors = old.state_dict()
    if "outcomes.limits" not in tensors:
        tensors = upgrade_tensors(tensors)
    with torch.device("cpu"):
        predictor = Predictor(
            columns, len(tensors["extra_noise"]), len(tensors["smoother.anchors"])
        )
        if getattr(old, "reads_opinions", False):
            predictor.feed_trees_to_members()
    predictor.double().requires_grad_(False).load_state_dict(tensors)
    predictor.forests = getattr(old, "opinions", [])
    return predictor
