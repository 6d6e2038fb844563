"""Turn arguments into tensors and numbers, or say what is wrong with them."""

import inspect
import math
import numbers
import os
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor


class PyroDiscoWarning(UserWarning):
    """Every warning of this package. The input was read exactly, and the answer may be weak."""


class RefusalError(ValueError):
    """The model's fault, and no overflow at one point that a sampler could step back from."""


class WrongNetworkError(Exception):
    """A file is whole, and the caller's ``network`` does not go with it."""


def as_array(name: str, value: Any) -> np.ndarray:
    """Real numbers as an array, which may share memory with the argument."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked entries. Fill them with .filled(); for labels, with the unknown "
            "label."
        )
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{name} is not a rectangular array ({error}). Stack it into one tensor."
        ) from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold real numbers, not {array.dtype}. Pass a tensor or an array."
        )
    return array


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor as it is, or a copy of anything that NumPy can read as numbers."""
    if isinstance(value, Tensor):
        return value
    array = as_array(name, value)
    tensor = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    from_python_floats = tensor.is_floating_point() and not hasattr(value, "dtype")
    return tensor.to(torch.get_default_dtype()) if from_python_floats else tensor


def as_floats(name: str, value: Any) -> Tensor:
    tensor = as_tensor(name, value)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def as_integers(name: str, value: Any) -> Tensor:
    """An int64 tensor. Floats pass if they are whole."""
    tensor = as_tensor(name, value)
    if tensor.is_floating_point() and not (tensor.isfinite() & (tensor == tensor.round())).all():
        raise ValueError(f"{name} holds NaN, infinite or fractional values. Pass whole numbers.")
    return tensor.long()


def check_finite(name: str, tensor: Tensor, fix: str = "Remove or fill them.") -> None:
    # The sum needs no memory, and is finite only if every term is.
    is_readable = tensor.is_floating_point() and not tensor.is_meta
    if is_readable and not math.isfinite(tensor.detach().sum()) and not tensor.isfinite().all():
        raise ValueError(
            f"{name} holds {int((~tensor.isfinite()).sum())} NaN or infinite values. {fix}"
        )


def check_range(name: str, tensor: Tensor, lowest: int, highest: int, fix: str) -> None:
    if tensor.numel() == 0:
        return
    least, most = map(int, tensor.aminmax())
    if least < lowest or most > highest:
        culprit = least if least < lowest else most
        raise ValueError(f"{name} holds {culprit}, outside the range {lowest} to {highest}. {fix}")


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = 2**63) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"{name} must be a positive, finite number, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require(condition: object, part: str) -> None:
    """For the parts of a saved model."""
    if not condition:
        raise ValueError(f"its {part} is inconsistent")


def new_rng(seed: int | None = None) -> np.random.Generator:
    """Without a seed it takes one from torch, so that ``pyro.set_rng_seed`` governs compiled code
    too.
    """
    return np.random.default_rng(
        int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    )


def warn(message: str) -> None:
    """Warn at the first line of the call stack that is outside this package."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, PyroDiscoWarning, stacklevel=level)
