"""Factors that repeat at fixed offsets across an image or a volume."""

import numbers
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.fields.compiled.grids import fill_factors
from pyro_disco.fields.factors import Factors, as_energies, check_energies
from pyro_disco.runtime.checks import as_integers, as_tensor, check_range

Offset: TypeAlias = tuple[int, ...]
IndexedTables: TypeAlias = tuple[ArrayLike | Tensor, ArrayLike | Tensor]  # a stack, an index image
_Energies: TypeAlias = ArrayLike | Tensor | IndexedTables
# A mapping's keys must have exactly the declared type, so the usual lengths are spelled out.
PairEnergies: TypeAlias = (
    Mapping[tuple[int, int], _Energies]
    | Mapping[tuple[int, int, int], _Energies]
    | Mapping[Offset, _Energies]
)

_MOST_CACHED_PIXELS = 2**16


def list_factors(offsets: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors with these offsets (member, axis) that lie in the grid and have a free member.

    Returns their flat pixel numbers (factor, member), and their first members' places
    (factor, axis).
    """
    arity = len(offsets)
    num_free = int(np.count_nonzero(is_free))
    most = min(arity * num_free, is_free.size) + 1
    members = np.empty((most, arity), np.int32)
    places = np.empty((most, is_free.ndim), np.int32)
    count = fill_factors(offsets, is_free.shape, is_free.ravel(), members, places)
    return members[:count], places[:count]


def grid_dimensions(pair_energies: object) -> int:
    """The number of axes that the offsets speak of."""
    if not isinstance(pair_energies, Mapping):
        raise TypeError(
            "pair_energies must map offsets to tables, as in {(0, 1): table, (1, 0): table}."
        )
    for offset in pair_energies:
        if not _is_offset(offset):
            raise ValueError(
                f"pair_energies has the offset {offset!r}. Use a non-zero tuple of integers, such "
                "as (0, 1)."
            )
    lengths = {len(offset) for offset in pair_energies} or {2}
    if len(lengths) > 1:
        raise ValueError(
            "pair_energies mixes offsets of different lengths. Give each one entry per axis."
        )
    return lengths.pop()


def grid_factors(shape: torch.Size, num_labels: int, offset: Offset, energies: Any) -> Factors:
    """The factors of one entry of ``pair_energies``: a table, or (tables, index image)."""
    name = f"pair_energies[{offset}]"
    is_indexed = _is_indexed(energies)
    tables = as_energies(name, energies[0] if is_indexed else energies)
    stack = tables if is_indexed else tables[None]
    if stack.shape[1:] != (num_labels, num_labels):
        raise ValueError(
            f"{name} has shape {tuple(tables.shape)}, but the unaries have {num_labels} labels on "
            f"their last axis. Pass one ({num_labels}, {num_labels}) table, or a pair (stack of "
            "tables, index image)."
        )
    check_energies(name, tables)
    list_pairs = _cached_pairs if shape.numel() <= _MOST_CACHED_PIXELS else _pairs
    variables, index = list_pairs(shape, offset)
    if is_indexed:
        first_pixels = variables[:, 0]
        index = _read_index_image(name, energies[1], shape, first_pixels, len(stack))
    return Factors.trusted(variables, stack, index)


def _is_offset(offset: object) -> bool:
    if not isinstance(offset, tuple):
        return False
    return all(isinstance(step, numbers.Integral) for step in offset) and any(offset)


def _is_indexed(energies: object) -> bool:
    """A table of two labels may be a pair too, but of rows."""
    if not isinstance(energies, tuple | list) or len(energies) != 2:
        return False
    return as_tensor("pair_energies", energies[0]).dim() > 1


def _read_index_image(
    entry: str, given: ArrayLike | Tensor, shape: torch.Size, pixels: Tensor, num_tables: int
) -> Tensor:
    """(*batch, E): the image's values at the flat ``pixels``."""
    name = f"The index image of {entry}"
    image = as_integers(name, given).cpu()
    if image.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} has shape {tuple(image.shape)}. Give it the grid's shape, {tuple(shape)}, "
            "after any batch axes."
        )
    index = image.flatten(-len(shape))[..., pixels]
    check_range(name, index, 0, num_tables - 1, "Each entry must pick a table.")
    return index.int()


@torch.inference_mode(False)
def _pairs(shape: torch.Size, offset: Offset) -> tuple[Tensor, Tensor]:
    """The variables of an offset's factors, and an index that gives them all the first table."""
    steps = [max(-size, min(step, size)) for step, size in zip(offset, shape, strict=True)]
    offsets = np.array([[0] * len(shape), steps], np.int64)
    members, _ = list_factors(offsets, np.ones(shape, bool))
    variables = torch.from_numpy(members)
    return variables, variables.new_zeros(len(variables))


# Under MCMC, a model builds the same grid thousands of times.
_cached_pairs = lru_cache(maxsize=32)(_pairs)
