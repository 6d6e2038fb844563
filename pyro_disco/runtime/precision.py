"""Keep the digits of users' numbers, on devices with and without float64."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.runtime.checks import as_array, as_tensor

_DEVICES_WITH_FLOAT64 = ("cpu", "cuda")  # Apple's MPS has none, and others may not


def as_exact_tensor(name: str, value: Any) -> Tensor:
    """As ``as_tensor``, but Python's floats stay float64."""
    if isinstance(value, Tensor):
        return value
    array: np.ndarray = as_array(name, value)
    return as_tensor(name, array)


def has_own_precision(value: Any) -> bool:
    """Whether the user chose a float type. Python's numbers and integers leave the choice to us."""
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return hasattr(value, "dtype") and np.asarray(value).dtype.kind == "f"


def float64_device(device: torch.device) -> torch.device:
    """This device if it can hold float64, and else the CPU."""
    return device if device.type in _DEVICES_WITH_FLOAT64 else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor as float64, moved to the CPU first if its device has no such type."""
    return tensor.to(float64_device(tensor.device)).double()
