"""Factors that repeat at fixed offsets across an image or a volume."""

import numbers
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.compiled.grids import fill_factors
from pyro_disco.fields.factors import Factors, as_energies, check_energies
from pyro_disco.runtime.checks import as_integers, as_tensor, check_range

Offset = tuple[int, ...]
_MOST_CACHED_PIXELS = 2**16


def list_factors(offsets: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors with these offsets (member, axis) that lie inside the grid and have a free member.

    Returns their flat pixel numbers (factor, member), and their first members' places (factor, axis).
    """
    arity = len(offsets)
    most = min(arity * np.count_nonzero(is_free), is_free.size) + 1
    members = np.empty((most, arity), np.int32)
    places = np.empty((most, is_free.ndim), np.int32)
    count = fill_factors(offsets, is_free.shape, is_free.ravel(), members, places)
    return members[:count], places[:count]


def grid_dimensions(pair_energies: Any) -> int:
    """The number of axes that the offsets speak of."""
    if not isinstance(pair_energies, Mapping):
        raise TypeError(
            "pair_energies must map offsets to tables, as in {(0, 1): table, (1, 0): table}."
        )
    for offset in pair_energies:
        whole = isinstance(offset, tuple) and all(
            isinstance(step, numbers.Integral) for step in offset
        )
        if not whole or not any(offset):
            raise ValueError(
                f"pair_energies has the offset {offset!r}. Use a non-zero tuple of integers, such as (0, 1)."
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
    indexed = isinstance(energies, tuple | list) and len(energies) == 2 and _is_stack(energies[0])
    tables = as_energies(name, energies[0] if indexed else energies)
    if tables.shape[indexed:] != (num_labels, num_labels):
        raise ValueError(
            f"{name} has shape {tuple(tables.shape)}, but the unaries have {num_labels} labels on their last "
            f"axis. Pass one ({num_labels}, {num_labels}) table, or a pair (stack of tables, index image)."
        )
    check_energies(name, tables)
    variables, zeros = (_cached_pairs if shape.numel() <= _MOST_CACHED_PIXELS else _pairs)(
        shape, offset
    )
    if not indexed:
        return Factors.trusted(variables, tables[None], zeros)
    image = as_integers(f"The index image of {name}", energies[1]).cpu()
    if image.shape[-len(shape) :] != shape:
        raise ValueError(
            f"The index image of {name} has shape {tuple(image.shape)}. Give it the grid's shape, "
            f"{tuple(shape)}, after any batch axes."
        )
    index = image.flatten(-len(shape))[..., variables[:, 0]]
    check_range(
        f"The index image of {name}", index, 0, len(tables) - 1, "Each entry must pick a table."
    )
    return Factors.trusted(variables, tables, index.int())


@torch.inference_mode(False)
def _pairs(shape: torch.Size, offset: Offset) -> tuple[Tensor, Tensor]:
    """The variables of an offset's factors, and an index that gives them all the first table."""
    steps = [max(-size, min(step, size)) for step, size in zip(offset, shape, strict=True)]
    offsets = np.array([[0] * len(shape), steps], np.int64)
    variables = torch.from_numpy(list_factors(offsets, np.ones(shape, bool))[0])
    return variables, variables.new_zeros(len(variables))


_cached_pairs = lru_cache(maxsize=32)(
    _pairs
)  # under MCMC, a model builds the same grid thousands of times


def _is_stack(tables: Any) -> bool:
    return as_tensor("pair_energies", tables).dim() > 1
