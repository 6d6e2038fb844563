"""Save and load models as safetensors files with a JSON header. Nothing is pickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from os import SEEK_END, PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize
from torch import nn

from pyro_disco.regression.estimator import DiscoRegressor
from pyro_disco.regression.serialization import regressor_from_parts, regressor_to_parts
from pyro_disco.runtime.checks import WrongNetworkError
from pyro_disco.runtime.files import write_atomically
from pyro_disco.runtime.memory import check_fits, is_lack_of_memory
from pyro_disco.segmentation.field import DiscoField
from pyro_disco.segmentation.serialization import disco_field_from_parts, disco_field_to_parts
from pyro_disco.simulation.posterior import AmortizedPosterior
from pyro_disco.simulation.serialization import posterior_from_parts, posterior_to_parts
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.serialization import field_from_parts, field_to_parts

Network = nn.Module | Mapping[str, nn.Module] | None

FORMAT_VERSION = 4
_KINDS: dict[str, tuple[type, Callable[..., Any], Callable[..., Any]]] = {
    "AmortizedPosterior": (AmortizedPosterior, posterior_to_parts, posterior_from_parts),
    "DecisionTreeField": (DecisionTreeField, field_to_parts, field_from_parts),
    "DiscoField": (DiscoField, disco_field_to_parts, disco_field_from_parts),
    "DiscoRegressor": (DiscoRegressor, regressor_to_parts, regressor_from_parts),
}
_COPIES_IN_LOADING = 2  # the file's arrays, and the model's
_FREE_MEMORY = "Free some memory, or use a larger machine."
_SIGNS_OF_DAMAGE = (
    SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RuntimeError,  # torch's, for an impossible size
)


def save(
    model: AmortizedPosterior | DecisionTreeField | DiscoField | DiscoRegressor,
    path: str | PathLike[str],
) -> None:
    """Write a fitted model as a safetensors file.

    :param model: a fitted ``DiscoField``, ``DecisionTreeField``, ``DiscoRegressor`` or
        ``AmortizedPosterior``.
    :param path: if writing fails, a file that was already there stays whole.
    """
    write_model_file(path, *stored_form(model))


def stored_form(model: object) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A header that JSON can hold, and named arrays."""
    for kind, (cls, to_parts, _) in _KINDS.items():
        if isinstance(model, cls):
            settings, arrays = to_parts(model)
            header = {"version": FORMAT_VERSION, "kind": kind, "settings": settings}
            return header, {
                name: np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
                for name, array in arrays.items()
            }
    raise TypeError(
        f"model is a {type(model).__name__}. Call save(model, path) with a DiscoField, a "
        "DecisionTreeField, a DiscoRegressor or an AmortizedPosterior. For a DiscoNet, use "
        "safetensors.torch.save_file(net.state_dict(), path)."
    )


def load(path: str | PathLike[str], *, network: Network = None) -> Any:
    """Read the model that :func:`save` wrote. No code in the file is run.

    :param path: a file from this or any earlier release. A damaged one raises ``ValueError``,
        and one that does not fit in memory ``MemoryError``.
    :param network: for a ``DiscoField`` that was given a network, a module of that architecture.
        A copy of it gets the saved weights. Likewise the ``encoder`` of an ``AmortizedPosterior``.
    """
    with Path(path).open("rb") as file:  # for the usual errors of a wrong path
        check_fits(_COPIES_IN_LOADING * file.seek(0, SEEK_END), f"Loading {path}", _FREE_MEMORY)
    try:
        header, arrays = read_model_file(path)
        if header["version"] <= FORMAT_VERSION and header["kind"] in _KINDS:
            return from_stored_form(header, arrays, network)
    except BaseException as error:  # short of memory, safetensors panics, which is no Exception
        if is_lack_of_memory(error):
            raise MemoryError(f"Loading {path} ran out of memory. {_FREE_MEMORY}") from error
        if isinstance(error, WrongNetworkError):
            raise ValueError(f"{path}: {error}") from None
        if isinstance(error, _SIGNS_OF_DAMAGE):
            raise ValueError(
                f"{path} is damaged, or is no pyro_disco model ({error!r}). Use another copy of it."
            ) from error
        raise
    raise ValueError(
        f"{path} was saved by a newer pyro_disco, in format {header['version']}. Upgrade to open "
        "it."
    )


def is_model_file(path: str | PathLike[str]) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return "pyro_disco" in (file.metadata() or {})
    except SafetensorError:
        return False


def from_stored_form(
    header: dict[str, Any], arrays: dict[str, np.ndarray], network: Network
) -> Any:
    if header["version"] > FORMAT_VERSION:
        raise ValueError("A newer pyro_disco stored this model. Upgrade to open it.")
    cls, _, from_parts = _KINDS[header["kind"]]
    if cls in (AmortizedPosterior, DiscoField):
        return from_parts(header["settings"], arrays, network)
    if network is not None:
        raise WrongNetworkError(f"A {cls.__name__} takes no network. Leave out network=.")
    return from_parts(header["settings"], arrays)


def write_model_file(
    path: str | PathLike[str], header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    text = json.dumps(header, default=lambda scalar: scalar.item())
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_atomically(path, serialize(arrays, {"pyro_disco": text, "sha256": _digest(text, arrays)}))


def read_model_file(path: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        names = file.keys()
        text = metadata["pyro_disco"]
        arrays = {name: np.array(file.get_tensor(name)) for name in names}
    if metadata["sha256"] != _digest(text, arrays):
        raise ValueError("its checksum does not match")
    return json.loads(text), arrays


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
