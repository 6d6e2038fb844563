"""Change the type of some numbers without losing the digits that matter."""

import torch
from torch import Tensor

from pyro_disco.runtime.precision import in_float64

HARMLESS_SHARE = 1e-3  # of a difference, by which rounding may change it
WHOLE_IN_FLOAT32 = 2**24
_WHOLE_IN_FLOAT64 = 2**53
UNSIGNED_WORDS = (torch.uint16, torch.uint32, torch.uint64)  # torch cannot promote or gather them


def move(values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """In two steps, so that neither device meets a type that it lacks."""
    if values.dtype == torch.float64:
        return values.to(dtype).to(device)
    return values.to(device).to(dtype)


def at_least_single(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def has_long_integers(values: Tensor) -> bool:
    """Whether some are too long for float32, as timestamps are."""
    return not values.is_floating_point() and bool((values.float().abs() >= WHOLE_IN_FLOAT32).any())


def widened(values: Tensor) -> Tensor:
    """The same numbers in float64, on a device that has it."""
    wide = in_float64(values)
    if not values.is_floating_point() and (wide.abs() >= _WHOLE_IN_FLOAT64).any():
        raise ValueError(
            "Integers of 2**53 or more have digits that float64 cannot hold. Subtract a common "
            "offset from the data, or use a coarser unit."
        )
    return wide


def rounding_errors(values: Tensor, dtype: torch.dtype) -> Tensor:
    exact = in_float64(values.detach())
    return (exact.to(dtype) - exact).abs()


def is_blurred(rows: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding to this type spoils the differences along the first axis."""
    exact = in_float64(rows.detach())
    spreads = exact.amax(0) - exact.amin(0)
    errors = rounding_errors(exact, dtype).amax(0)
    return bool(((spreads > 0) & (errors > HARMLESS_SHARE * spreads)).any())


def is_in_range(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether float64 values neither overflow nor underflow in this type."""
    errors = rounding_errors(values, dtype)
    return bool((errors <= torch.finfo(dtype).eps * values.detach().abs()).all())


def narrowed(rows: Tensor) -> Tensor:
    """Python's floats in torch's default type, unless that would lose digits that matter."""
    if not rows.is_floating_point():
        return rows
    dtype = torch.get_default_dtype()
    if not rows.numel():
        return rows.to(dtype)
    loses_units = bool((rounding_errors(rows, dtype) >= 0.5).any())
    if loses_units or is_blurred(rows, dtype) or not is_in_range(rows, dtype):
        return rows
    return rows.to(dtype)
