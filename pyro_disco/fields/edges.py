"""Read who is whose neighbour, from a list of pairs or a matrix."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_disco.fields.factors import as_energies
from pyro_disco.runtime.checks import as_integers, as_tensor, check_range

_MOST_CACHED_EDGES = 2**17


class _Pairs(NamedTuple):
    """Each pair of neighbours once."""

    variables: Tensor  # (E, 2) int32
    rows: Tensor  # (E,) where the list has it
    mirror_rows: Tensor  # (E,) where the list has it in the other direction; else the same row


def read_edges(edges: Any, weights: Any, num_variables: int) -> tuple[Tensor, Tensor | None]:
    """The pairs (E, 2), and their weights (*batch, E or 1) if they have any."""
    if _is_matrix(edges, num_variables):
        if weights is not None:
            raise ValueError(
                "edges is a matrix, whose entries are the weights. Leave weights out, or pass "
                "edges as (E, 2) pairs."
            )
        listed, edge_weights = _entries_of(edges, num_variables)
    else:
        listed = _read_list(edges, num_variables)
        edge_weights = None if weights is None else _read_weights(weights, len(listed))

    find_pairs = _cached_pairs if len(listed) <= _MOST_CACHED_EDGES else _distinct_pairs
    pairs = find_pairs(listed.numpy().tobytes())
    if edge_weights is None or edge_weights.shape[-1] != len(listed):
        return pairs.variables, edge_weights
    if len(pairs.rows) == len(listed):
        return pairs.variables, edge_weights

    one_way = edge_weights[..., pairs.rows]
    other_way = edge_weights[..., pairs.mirror_rows]
    if not torch.allclose(one_way, other_way, equal_nan=True):
        raise ValueError(
            "edges gives a pair of neighbours different weights in its two directions, as a "
            "row-standardised matrix does. A pair has one weight: use (W + W.T) / 2."
        )
    return pairs.variables, (one_way + other_way) / 2


def _is_matrix(edges: Any, num_variables: int) -> bool:
    if sparse.issparse(edges) or (isinstance(edges, Tensor) and edges.layout != torch.strided):
        return True
    shape = as_tensor("edges", edges).shape
    if shape != (num_variables, num_variables):
        return False
    if num_variables == 2:  # a matrix too, unless both rows name the one possible pair
        return as_tensor("edges", edges).sort(1).values.tolist() != [[0, 1], [0, 1]]
    return True


def _entries_of(matrix: Any, num_variables: int) -> tuple[Tensor, Tensor | None]:
    """The places (E, 2) of the entries that are not 0, and their values unless all are 1."""
    if sparse.issparse(matrix):
        entries = matrix.tocsr()
        if not entries.has_canonical_format:
            entries = entries.copy()
            entries.sum_duplicates()
        shape = entries.shape
        rows = np.repeat(np.arange(shape[0]), np.diff(entries.indptr))
        places = torch.from_numpy(np.stack([rows, entries.indices], 1))
        values = torch.tensor(entries.data)
    else:
        coalesced = as_tensor("edges", matrix).to_sparse_coo().coalesce()
        shape = tuple(coalesced.shape)
        places = coalesced.indices().T.cpu()
        values = coalesced.values()
    if shape != (num_variables, num_variables):
        raise ValueError(
            f"edges is a matrix of shape {shape}, but the unaries have {num_variables} variables. "
            "Give it a row and a column for each."
        )
    is_edge = values != 0
    if not is_edge.all():
        places, values = places[is_edge.cpu()], values[is_edge]
    is_plain = bool((values == 1).all()) and not values.requires_grad
    weights = None if is_plain else as_energies("edges", values)
    return places.contiguous(), weights


def _read_list(edges: Any, num_variables: int) -> Tensor:
    listed = as_integers("edges", edges).cpu()
    if not listed.numel():
        return listed.reshape(0, 2)
    if listed.dim() == 2 and len(listed) == 2 and listed.shape[1] != 2:
        listed = listed.T  # as graph networks list them
    if listed.dim() != 2 or listed.shape[1] != 2:
        raise ValueError(
            f"edges has shape {tuple(listed.shape)}. Pass pairs, (E, 2), or a matrix with a row "
            f"and a column for each of the {num_variables} variables."
        )
    fix = "Number the variables from 0, and give each a row of unaries."
    check_range("edges", listed, 0, num_variables - 1, fix)
    return listed.contiguous()


def _read_weights(weights: Any, num_edges: int) -> Tensor:
    values = as_energies("weights", weights)
    if not values.dim():
        return values[None]
    if values.shape[-1] not in (1, num_edges):
        raise ValueError(
            f"weights has shape {tuple(values.shape)}. Give one weight per edge, after any batch "
            f"axes: (..., {num_edges})."
        )
    return values


@torch.inference_mode(False)
def _distinct_pairs(listed_bytes: bytes) -> _Pairs:
    listed = np.frombuffer(listed_bytes, np.int64).reshape(-1, 2)
    rows = np.flatnonzero(listed[:, 0] != listed[:, 1])  # a variable always agrees with itself
    first, second = listed[rows].T
    _, starts, counts = np.unique(first << 32 | second, return_index=True, return_counts=True)
    if (counts > 1).any():
        repeated = listed[rows[starts[counts.argmax()]]].tolist()
        raise ValueError(
            f"edges lists the pair {repeated} {counts.max()} times. List it once, and use weights "
            "if it should count for more."
        )
    keys = np.minimum(first, second) << 32 | np.maximum(first, second)
    _, earliest = np.unique(keys, return_index=True)
    _, from_the_end = np.unique(keys[::-1], return_index=True)
    as_listed = np.argsort(earliest)
    kept = rows[earliest[as_listed]]
    mirrors = rows[::-1][from_the_end[as_listed]]
    variables = torch.from_numpy(listed[kept].astype(np.int32))
    return _Pairs(variables, torch.from_numpy(kept), torch.from_numpy(mirrors))


# Under MCMC, a model builds the same graph thousands of times.
_cached_pairs = lru_cache(maxsize=8)(_distinct_pairs)
