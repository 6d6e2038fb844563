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
from pyro_disco.fields.factors import Factors, as_energies, check_energies, weigh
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

PairWeights: TypeAlias = (
    Mapping[tuple[int, int], ArrayLike | Tensor]
    | Mapping[tuple[int, int, int], ArrayLike | Tensor]
    | Mapping[Offset, ArrayLike | Tensor]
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


def grid_dimensions(pair_energies: object, name: str = "pair_energies") -> int:
    """The number of axes that the offsets speak of."""
    if not isinstance(pair_energies, Mapping):
        raise TypeError(
            "pair_energies must map offsets to tables, as in {(0, 1): table, (1, 0): table}."
        )
    for offset in pair_energies:
        if not _is_offset(offset):
            raise ValueError(
                f"{name} has the offset {offset!r}. Use a non-zero tuple of integers, such as "
                "(0, 1)."
            )
    lengths = {len(offset) for offset in pair_energies} or {2}
    if len(lengths) > 1:
        raise ValueError(
            f"{name} mixes offsets of different lengths. Give each one entry per axis."
        )
    return lengths.pop()


def grid_groups(
    shape: torch.Size, num_labels: int, pair_energies: Any, pair_weights: Any
) -> list[Factors]:
    """A group of factors for each offset."""
    pair_weights = {} if pair_weights is None else pair_weights
    if not isinstance(pair_weights, Mapping):
        raise TypeError("pair_weights must map offsets to images, as in {(0, 1): image}.")
    for offset in pair_weights:
        if offset not in pair_energies:
            raise ValueError(
                f"pair_weights has the offset {offset!r}, which pair_energies lacks. Use its "
                f"offsets: {list(pair_energies)}."
            )
    groups = []
    for offset, energies in pair_energies.items():
        group = _grid_factors(shape, num_labels, offset, energies)
        if offset in pair_weights:
            name = f"pair_weights[{offset}]"
            weights = read_weight_image(name, pair_weights[offset], shape, offset)
            tables, index = weigh(name, group.energies, group.index, weights)
            group = Factors.trusted(group.variables, tables, index)
        groups.append(group)
    return groups


def pairs_at(shape: torch.Size, offset: Offset) -> tuple[Tensor, Tensor]:
    """The variables of an offset's factors, and an index that gives them all the first table."""
    list_pairs = _cached_pairs if shape.numel() <= _MOST_CACHED_PIXELS else _pairs
    return list_pairs(shape, offset)


def read_weight_image(
    name: str, given: ArrayLike | Tensor, shape: torch.Size, offset: Offset
) -> Tensor:
    """(*batch, E or 1): from a number, an image, or an image as ``diff`` leaves it."""
    image = as_energies(name, given)
    if not image.dim():
        return image[None]
    image_shape = image.shape[-len(shape) :]
    inner = tuple(max(size - abs(step), 0) for size, step in zip(shape, offset, strict=True))
    if image_shape in (inner, (1,) * len(shape)):
        return image.flatten(-len(shape))
    if image_shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(image.shape)}. After any batch axes, give it the grid's "
            f"shape, {tuple(shape)}, or that of the pairs which fit, {inner}."
        )
    variables, _ = pairs_at(shape, offset)
    return image.flatten(-len(shape))[..., variables[:, 0]]


def _grid_factors(shape: torch.Size, num_labels: int, offset: Offset, energies: Any) -> Factors:
    """The factors of one entry of ``pair_energies``: a table, or (tables, index image)."""
    name = f"pair_energies[{offset}]"
    is_indexed = _is_indexed(energies)
    tables = as_energies(name, energies[0] if is_indexed else energies)
    if tables.shape[-2:] != (num_labels, num_labels) or (is_indexed and tables.dim() != 3):
        raise ValueError(
            f"{name} has shape {tuple(tables.shape)}, but the unaries have {num_labels} labels on "
            f"their last axis. Pass one ({num_labels}, {num_labels}) table, or a pair (stack of "
            "tables, index image)."
        )
    check_energies(name, tables)
    stack = tables.reshape(-1, num_labels, num_labels)
    variables, index = pairs_at(shape, offset)
    if is_indexed:
        first_pixels = variables[:, 0]
        index = _read_index_image(name, energies[1], shape, first_pixels, len(stack))
    elif tables.dim() > 2:
        index = _index_of_batch(name, tables.shape[:-2], shape, offset, len(variables))
    return Factors.trusted(variables, stack, index)


def _index_of_batch(
    name: str, batch_shape: torch.Size, shape: torch.Size, offset: Offset, num_factors: int
) -> Tensor:
    """Each graph of the batch has a table of its own."""
    inner = tuple(size - abs(step) for size, step in zip(shape, offset, strict=True))
    if batch_shape[-len(shape) :] in (shape, inner) and shape.numel() > 1:
        raise ValueError(
            f"{name} seems to hold a table for each pixel, but its leading axes would make a batch "
            "of graphs. Pass a pair (stack of tables, index image), or one table and pair_weights."
        )
    numbers = torch.arange(batch_shape.numel(), dtype=torch.int32, device="cpu")
    return numbers.reshape(*batch_shape, 1).expand(*batch_shape, num_factors)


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
    steps = [max(-size, min(step, size)) for step, size in zip(offset, shape, strict=True)]
    offsets = np.array([[0] * len(shape), steps], np.int64)
    members, _ = list_factors(offsets, np.ones(shape, bool))
    variables = torch.from_numpy(members)
    return variables, variables.new_zeros(len(variables))


# Under MCMC, a model builds the same grid thousands of times.
_cached_pairs = lru_cache(maxsize=32)(_pairs)
