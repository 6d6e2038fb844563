"""Pack potentials into the flat arrays of the compiled loops."""

import functools
import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from pyro_disco.fields.compiled.adjacency import count_slots, fill_slots, fill_unary
from pyro_disco.fields.compiled.binary import fill_ising
from pyro_disco.fields.compiled.layout import HigherOrder, Ising, Pairwise
from pyro_disco.fields.factors import FORBIDDEN, MAX_VARIABLES
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.stacks import Stack
from pyro_disco.runtime.simd import aligned
from pyro_disco.runtime.threads import num_threads, thread_map

MAX_LABELS = 256  # a label is one byte
_VARIABLES_WORTH_A_THREAD = 2**15


def share_variables(work: Callable[[int, int], None], num_variables: int) -> None:
    """Call ``work(first, last)`` on ranges that cover the variables, one per thread."""
    num_shares = min(num_threads(), 1 + num_variables // _VARIABLES_WORTH_A_THREAD)
    bounds = [num_variables * share // num_shares for share in range(num_shares + 1)]
    thread_map(lambda bound: work(*bound), pairwise(bounds))


def pack_pairwise(potentials: Potentials, padded: int) -> Pairwise:
    """The unaries and pair factors. A fixed variable's factors join its neighbours' unaries."""
    return _pack(potentials, padded, number_factors=False)[0]


def pack_numbered_pairwise(potentials: Potentials, padded: int) -> tuple[Pairwise, np.ndarray]:
    """As :func:`pack_pairwise`, with a number from 0 up that a factor's two slots share."""
    packed, factor_of_slot = _pack(potentials, padded, number_factors=True)
    # Numbering the factors in the order of their first variables keeps a pass over the graph local
    # in memory.
    owners = np.repeat(np.arange(len(packed.unary), dtype=np.uint32), np.diff(packed.starts))
    numbers = np.empty(int(factor_of_slot.max(initial=0)) + 1, np.uint32)
    numbers[factor_of_slot[owners < packed.neighbours]] = np.arange(len(owners) // 2)
    return packed, numbers[factor_of_slot]


def _pack(potentials: Potentials, padded: int, number_factors: bool) -> tuple[Pairwise, np.ndarray]:
    check_limits(potentials)
    fixed = potentials.fixed
    stacks = _pair_stacks(potentials)
    starts = _slot_starts([stack.variables for stack in stacks], fixed)
    neighbours = np.empty(starts[-1], np.uint32)
    rows = np.empty(starts[-1], np.uint32)
    unary = aligned((fixed.size, padded), np.inf, potentials.dtype_of_sums)
    tables = _oriented_tables(stacks, potentials.max_labels, padded, unary.dtype)
    has_weights = any(stack.weights is not None for stack in stacks)
    weights = np.empty(starts[-1], unary.dtype) if has_weights else None
    packed = Pairwise(unary, starts, neighbours, rows, tables, weights)
    next_slot = starts.copy()
    factor_of_slot = np.empty(starts[-1] * number_factors, np.uint32)
    numbers = factor_of_slot if number_factors else None

    def fill(first: int, last: int) -> None:
        _fill_unary(unary, potentials, first, last)
        first_table = first_factor = 0
        for stack in stacks:
            fill_slots(
                stack.variables,
                stack.index,
                stack.weights,
                first_table,
                first_factor,
                fixed,
                packed,
                next_slot,
                numbers,
                first,
                last,
            )
            first_table += len(stack.tables)
            first_factor += len(fixed) * len(stack.variables)

    share_variables(fill, fixed.size)
    return packed, factor_of_slot


def _pair_stacks(potentials: Potentials) -> list[Stack]:
    return [stack for stack in potentials.stacks if stack.arity == 2]


def _fill_unary(unary: np.ndarray, potentials: Potentials, first: int, last: int) -> None:
    fill_unary(potentials.unary_array.reshape(len(unary), -1), FORBIDDEN, unary, first, last)


def padded_unary(potentials: Potentials, padded: int) -> np.ndarray:
    """(variable, padded label) in float32, with nothing folded in."""
    unary = aligned((potentials.fixed.size, padded), np.inf)
    share_variables(functools.partial(_fill_unary, unary, potentials), len(unary))
    return unary


class Rewriter:
    """A packed graph that takes new energies, to the last bit as packing it again would."""

    def __init__(self, potentials: Potentials, padded: int) -> None:
        """List what fixed variables add to their free neighbours, in the order of packing."""
        self.graph, self._factor_of_slot = _pack(potentials, padded, number_factors=True)
        self._written_stacks = potentials.stacks
        self._folded: list[tuple[np.ndarray, ...]] = []
        first_table = 0
        for stack in _pair_stacks(potentials):
            known = potentials.fixed[:, stack.variables]  # (graph, factor, side)
            graphs, factors, sides = np.nonzero((known < 0) & (known[..., ::-1] >= 0))
            owners = graphs * potentials.num_variables + stack.variables[factors, sides]
            places = graphs % len(stack.index) * len(stack.variables) + factors
            rows = 2 * (first_table + stack.index.take(places)) + sides
            self._folded.append((owners, rows, known[graphs, factors, 1 - sides], places))
            first_table += len(stack.tables)

    def write(self, potentials: Potentials) -> None:
        unary, _, _, _, tables, weights = self.graph
        num_labels = potentials.max_labels
        stacks = _pair_stacks(potentials)
        if potentials.stacks is not self._written_stacks:
            self._written_stacks = potentials.stacks
            tables[:] = _oriented_tables(stacks, num_labels, tables.shape[-1], tables.dtype)
            if weights is not None:
                by_factor = [_weights_of(stack, potentials.num_graphs) for stack in stacks]
                weights[:] = np.concatenate(by_factor)[self._factor_of_slot]

        share_variables(functools.partial(_fill_unary, unary, potentials), len(unary))
        for stack, (owners, rows, labels, places) in zip(stacks, self._folded, strict=True):
            if not len(owners):
                continue
            lines = tables[rows, labels, :num_labels]
            if stack.weights is not None:
                lines = lines * stack.weights.take(places)[:, None]
            np.add.at(unary[:, :num_labels], owners, lines)


def _weights_of(stack: Stack, num_graphs: int) -> np.ndarray:
    weights = 1.0 if stack.weights is None else stack.weights
    return np.broadcast_to(weights, (num_graphs, len(stack.variables))).ravel()


def check_limits(potentials: Potentials) -> None:
    if potentials.max_labels > MAX_LABELS:
        raise ValueError(
            f"The graph has {potentials.max_labels} labels, but sweeps and TRW-S take at most "
            f'{MAX_LABELS}. Merge labels, or use method="exact".'
        )
    size = potentials.num_variables + sum(group.variables.numel() for group in potentials.factors)
    if potentials.num_graphs * size > MAX_VARIABLES:
        raise ValueError(
            f"The batch has {potentials.num_graphs * size:,} variables and factor ends, over the "
            f"limit of {MAX_VARIABLES:,}. Split the batch or the image."
        )


def _slot_starts(groups: list[np.ndarray], fixed: np.ndarray) -> np.ndarray:
    degrees = np.zeros(fixed.size + 1, np.uint32)

    def count(first: int, last: int) -> None:
        for pairs in groups:
            count_slots(pairs, fixed, degrees[1:], first, last)

    share_variables(count, fixed.size)
    return np.cumsum(degrees, dtype=np.uint32)


def shifted_tables(tables: np.ndarray) -> np.ndarray:
    """Shift each to a minimum of 0 while in float64, so that an offset costs no precision."""
    rows = tables.reshape(len(tables), -1)
    # NumPy reduces a short last axis slowly.
    lowest = functools.reduce(np.minimum, rows.T) if rows.shape[1] <= 8 else rows.min(1)
    shifted = rows - np.minimum(lowest, FORBIDDEN)[:, None]
    return np.where(rows < FORBIDDEN, np.minimum(shifted, FORBIDDEN), FORBIDDEN).reshape(
        tables.shape
    )


def _oriented_tables(
    stacks: list[Stack], num_labels: int, padded: int, dtype: DTypeLike
) -> np.ndarray:
    """Rows 2t and 2t + 1 hold table t as its first and its second variable see it."""
    num_tables = sum(len(stack.tables) for stack in stacks)
    oriented = aligned((num_tables, 2, num_labels, padded), FORBIDDEN, dtype)
    first = 0
    for stack in (shifted_tables(group.tables) for group in stacks):
        count, height, width = stack.shape
        oriented[first : first + count, 0, :width, :height] = stack.transpose(0, 2, 1)
        oriented[first : first + count, 1, :height, :width] = stack
        first += count
    return oriented.reshape(-1, num_labels, padded)


def pack_ising(potentials: Potentials) -> Ising:
    graph = pack_pairwise(potentials, padded=2)
    # Each coupling overwrites the row number that it was read from.
    ising = Ising(
        np.empty(len(graph.unary), np.float32),
        graph.starts,
        graph.neighbours,
        graph.rows.view(np.float32),
    )
    write_ising(graph, ising)
    return ising


def write_ising(graph: Pairwise, ising: Ising) -> None:
    share_variables(functools.partial(fill_ising, graph, ising), len(graph.unary))


def higher_order_values(potentials: Potentials) -> np.ndarray:
    stacks = [stack for stack in potentials.stacks if stack.arity > 2]
    values = [shifted_tables(stack.tables).ravel() for stack in stacks]
    return np.concatenate(values, dtype=potentials.dtype_of_sums)


def pack_higher_order(potentials: Potentials) -> HigherOrder | None:
    if potentials.is_pairwise:
        return None
    max_arity = max(group.arity for group in potentials.factors)
    first_variables = np.arange(potentials.num_graphs)[:, None, None] * potentials.num_variables
    members = []
    strides = []
    bases = []
    first_value = 0
    for group, stack in zip(potentials.factors, potentials.stacks, strict=True):
        if group.arity == 2:
            continue
        tables = stack.tables
        padding = (0, max_arity - group.arity)
        variables = (first_variables + group.variables.numpy()).reshape(-1, group.arity)
        table_stride, *label_strides = (
            math.prod(tables.shape[axis + 1 :]) for axis in range(tables.ndim)
        )
        index = group.index.long().expand(potentials.num_graphs, -1).numpy()
        members.append(np.pad(variables, ((0, 0), padding), mode="edge"))
        strides.append(np.tile(np.pad(label_strides, padding), (len(variables), 1)))
        bases.append(first_value + index.ravel() * table_stride)
        first_value += tables.size
    all_members = np.concatenate(members)
    all_strides = np.concatenate(strides)
    factors, positions = np.nonzero(all_strides)
    owners = all_members[factors, positions]
    return HigherOrder(
        starts=np.concatenate([[0], np.bincount(owners, minlength=potentials.fixed.size).cumsum()]),
        incident=factors[np.argsort(owners, kind="stable")],
        members=all_members,
        strides=all_strides,
        bases=np.concatenate(bases),
        values=higher_order_values(potentials),
        num_labels=np.tile(potentials.num_labels, potentials.num_graphs),
    )
