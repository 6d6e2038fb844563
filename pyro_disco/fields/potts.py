"""The factors of a Potts model, on a grid or on any edges."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyro_disco.fields.edges import read_edges
from pyro_disco.fields.factors import Factors, as_energies, weigh
from pyro_disco.fields.grid import grid_dimensions, pairs_at, read_weight_image

_FOUR_NEIGHBOURS = {(0, 1): None, (1, 0): None}


def grid_dimensions_of(weights: object) -> int:
    if weights is None:
        return 2
    if not isinstance(weights, Mapping):
        raise TypeError(
            "On a grid, weights maps offsets to numbers or images, as in {(0, 1): across, (1, 0): "
            "down}. For a weight per pair of any graph, pass edges too."
        )
    return grid_dimensions(weights, "weights")


def potts_groups(
    coupling: Any, unary: Tensor, shape: torch.Size, edges: Any, weights: Any
) -> list[Factors]:
    strength = as_energies("coupling", coupling).to(unary.device)
    if not strength.isfinite().all():
        raise ValueError("coupling holds NaN or infinite values. Use finite ones.")
    if edges is not None:
        variables, edge_weights = read_edges(edges, weights, shape.numel())
        return [_agreement(variables, strength, edge_weights, unary.shape[-1])]

    groups = []
    by_offset = _FOUR_NEIGHBOURS if weights is None else weights
    for offset, image in by_offset.items():
        if tuple(-step for step in offset) in by_offset:
            raise ValueError(
                f"weights has both the offset {offset} and its opposite, which would count every "
                "such pair twice. Keep one of the two."
            )
        variables, _ = pairs_at(shape, offset)
        pair_weights = None
        if image is not None:
            pair_weights = read_weight_image(f"weights[{offset}]", image, shape, offset)
        groups.append(_agreement(variables, strength, pair_weights, unary.shape[-1]))
    return groups


def _agreement(
    variables: Tensor, coupling: Tensor, weights: Tensor | None, num_labels: int
) -> Factors:
    table = -torch.eye(num_labels, dtype=coupling.dtype, device=coupling.device)
    index = variables.new_zeros(1).expand(len(variables))
    strengths = coupling[..., None]
    if weights is not None:
        try:
            strengths = strengths * weights.to(coupling.device)
        except RuntimeError:
            raise ValueError(
                f"coupling has shape {tuple(coupling.shape)}, which does not broadcast with the "
                f"batch axes of weights, {tuple(weights.shape[:-1])}. Give them the same axes."
            ) from None
    tables, index = weigh("weights", table[None], index, strengths)
    return Factors.trusted(variables, tables, index)
