"""Go between a graph's batch axes and the flat list of graphs that the solvers read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import Factors, check_energies, check_tables
from pyro_disco.fields.potentials import Potentials

_CHANGED = "A tensor that changed since the graph was built"


def broadcast_batches(unary: Tensor, factors: Sequence[Factors]) -> torch.Size:
    shapes = [unary.shape[:-2]]
    shapes += [group.index.shape[:-1] for group in factors]
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        distinct = sorted({tuple(shape) for shape in shapes})
        raise ValueError(
            "The batch shapes of the unaries and of the factors' index, weights or coupling do not "
            f"broadcast: {distinct}. Give them the same leading axes."
        ) from None


def stand_in_for_empty(unary: Tensor) -> Tensor:
    """(V, L): a graph that is quick to solve, and whose results are expanded to the empty batch."""
    no_graphs = unary.expand(0, *unary.shape).flatten(0, -3)
    zeros = no_graphs.sum(0)  # keeps the link for gradients
    is_later = torch.arange(unary.shape[-1], device=unary.device) > 0
    return zeros.masked_fill(is_later, torch.inf)


def flatten_batch(
    unary: Tensor, factors: Sequence[Factors], label_counts: np.ndarray, batch_shape: torch.Size
) -> Potentials:
    check_energies(_CHANGED, unary)
    groups = []
    for group in factors:
        check_tables(_CHANGED, group.tables)
        index = _flat_index(group.index, batch_shape)
        groups.append(Factors.trusted(group.variables, group.tables, index))
    flat_unary = unary.expand(*batch_shape, -1, -1).reshape(-1, *unary.shape[-2:])
    return Potentials(flat_unary, tuple(groups), label_counts)


def _flat_index(index: Tensor, batch_shape: torch.Size) -> Tensor:
    """(B, E), or (1, E) if all the graphs share it."""
    is_shared = index.shape[:-1].numel() == 1
    if not is_shared:
        index = index.expand(*batch_shape, -1)
    return index.reshape(-1, index.shape[-1])


def place_draws(labels: np.ndarray, distinct_shape: torch.Size, draws: np.ndarray) -> None:
    """Copy ``labels`` (draw, distinct graph, V) into ``draws`` (*sample, *batch, V).

    The copies of a graph that ``expand`` adds count as draws.
    """
    first_axis = -1 - len(distinct_shape)
    distinct_axes = [axis for axis, size in enumerate(distinct_shape, first_axis) if size > 1]
    before_variables = range(-1 - len(distinct_axes), -1)
    by_draw = np.moveaxis(draws, distinct_axes, before_variables)
    by_draw[...] = labels.reshape(by_draw.shape)
