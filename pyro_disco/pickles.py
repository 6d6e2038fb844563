"""A pickle of a fitted model holds its stored form, and what no file can: the user's own objects.

Pickles name :func:`restore_model`, so it keeps its place and its arguments.
"""

import inspect
import json
from itertools import chain
from typing import Any

import numpy as np
from torch import nn

from pyro_disco.storage import from_stored_form, stored_form

_TORCHS_TABLES = ("_modules", "_parameters", "_buffers")


def reduce_model(model: Any) -> tuple[Any, ...] | None:
    """None for a model that has no stored form, such as a field with the user's own tests."""
    model, rest = model._split_for_pickle()
    try:
        header, arrays = stored_form(model)
        text = json.dumps(header, default=lambda scalar: scalar.item())
        network = model._users_network()
        bare = from_stored_form(json.loads(text), arrays, network)
    except (TypeError, ValueError):
        return None
    extras = {"attributes": _attributes_beyond(bare, model), "rest": rest}
    if type(model) is not type(bare):
        extras["subclass"] = type(model)
    if isinstance(model, nn.Module):
        # Empty tensors carry the device and the type, and follow torch.load's map_location.
        extras["tensors"] = {
            name: tensor.new_empty(0).requires_grad_(tensor.requires_grad)
            for name, tensor in _tensors_of(model).items()
        }
    return restore_model, (text, arrays, network, extras)


def restore_model(
    text: str, arrays: dict[str, np.ndarray], network: Any, extras: dict[str, Any]
) -> Any:
    model = from_stored_form(json.loads(text), arrays, network)
    model.__class__ = extras.get("subclass", type(model))
    for name, value in extras["attributes"].items():
        setattr(model, name, value)
    model._rejoin(extras["rest"])
    for name, tensor in _tensors_of(model).items() if "tensors" in extras else ():
        if (like := extras["tensors"].get(name)) is not None:
            tensor.data = tensor.data.to(like)
            tensor.requires_grad_(like.requires_grad)
    return model


def _attributes_beyond(bare: Any, model: Any) -> dict[str, Any]:
    """The arguments that the stored form does not give back, and whatever the user has added."""
    # A module's mode and hooks are the user's too.
    arguments = {*inspect.signature(type(bare)).parameters, *vars(nn.Module())}
    stored = _attributes_of(bare)
    return {
        name: value
        for name, value in _attributes_of(model).items()
        if name not in stored or (name in arguments and _may_differ(value, stored[name]))
    }


def _may_differ(first: Any, second: Any) -> bool:
    return first is not second and (callable(first) or repr(first) != repr(second))


def _attributes_of(model: Any) -> dict[str, Any]:
    found = dict(vars(model))
    for table in _TORCHS_TABLES:
        found |= found.pop(table, {})
    return found


def _tensors_of(module: nn.Module) -> dict[str, Any]:
    return dict(chain(module.named_parameters(), module.named_buffers()))
