"""The Gibbs sweep at temperature 1, on tables of exp(−energy), for eight variables at once.

A conditional is then a product of rows, and a label takes one random number and no logarithm.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.layout import Pairwise
from pyro_disco.fields.compiled.noise import fill_uniform, open_stream
from pyro_disco.runtime.elementary import log
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import (
    Vector,
    Width,
    full,
    joined,
    load,
    store,
    sum_of,
    transposed,
    where,
    width_of,
)

BATCH = 8
ROUND = 32  # batches. Each stage is a short loop over them, whose steps the processor can overlap
_LANES = width_of(BATCH)


class Batches(NamedTuple):
    """No two variables of a round are neighbours. A short batch repeats its last, with odds 1."""

    members: np.ndarray  # (batch, lane)
    unary: np.ndarray  # (batch, lane, padded label) odds
    starts: np.ndarray  # batch b owns slots starts[b] to starts[b + 1]
    slots: np.ndarray  # (slot, lane, 2): the neighbour, and where its table starts
    tables: np.ndarray  # odds. The last is all ones, for lanes with fewer neighbours
    rounds: np.ndarray  # round r is batches rounds[r] to rounds[r + 1]
    firsts: np.ndarray  # block b is rounds firsts[b] to firsts[b + 1]


@compiled
def fill_batches(graph: Pairwise, batches: Batches) -> None:
    members, unary, starts, slots, _, _, _ = batches
    table_size = graph.tables[0].size
    for batch in range(len(members)):
        for lane in range(BATCH):
            v = members[batch, lane]
            own, end = np.int64(graph.starts[v]), graph.starts[v + 1]
            if lane and v == members[batch, lane - 1]:
                unary[batch, lane], own = 1, end
            for slot in range(starts[batch], starts[batch + 1]):
                slots[slot, lane, 0] = graph.neighbours[own] if own < end else v
                row = graph.rows[own] if own < end else len(graph.tables)
                slots[slot, lane, 1] = row * table_size
                own += 1


@inlined
def _rows(
    tables: np.ndarray, slots: np.ndarray, slot: int, state: np.ndarray, width: Width
) -> Vector:
    def row(lane: int) -> Vector:
        place = np.uint64(slot * 2 * BATCH + 2 * lane)
        label = state[slots[place]]
        return load(tables, slots[place + np.uint64(1)] + label * len(width), width)

    first_half = joined(joined(row(0), row(1)), joined(row(2), row(3)))
    return joined(first_half, joined(joined(row(4), row(5)), joined(row(6), row(7))))


@inlined
def _draw(
    by_label: np.ndarray, first: int, width: Width, uniforms: Vector, old: Vector
) -> tuple[Vector, Vector]:
    """The new labels, and the old ones' odds over theirs."""
    total = full(0, _LANES)
    for label in range(len(width)):
        total = total + load(by_label, first + label * BATCH, _LANES)
    left = uniforms * total
    new = new_odds = old_odds = total
    for label in range(len(width)):
        odds = load(by_label, first + label * BATCH, _LANES)
        is_reached = (0 < left) & (0 < odds)  # noqa: SIM300
        new, new_odds = where(is_reached, label, new), where(is_reached, odds, new_odds)
        old_odds = where(old == label, odds, old_odds)
        left = left - odds
    return new, old_odds / new_odds


@compiled
def sweep_by_products(
    batches: Batches,
    width: Width,
    width_of_batch: Width,
    labels: np.ndarray,
    changes: np.ndarray,
    num_sweeps: int,
    seed: int,
    first_sweep: int,
    jobs: np.ndarray,
) -> None:
    _, unary, starts, _, tables, rounds, firsts = batches
    all_members, slots = batches.members.ravel(), batches.slots.ravel()
    size = len(width_of_batch)
    by_label = np.empty(ROUND * size, np.float32)
    numbers = np.empty(ROUND * BATCH, np.float32)  # uniform ones, and then ratios of odds
    drawn = np.empty(ROUND * BATCH, np.uint8)
    for chain, block in jobs:
        state = labels[chain].reshape(-1)
        for sweep in range(num_sweeps):
            stream = open_stream(seed, first_sweep + sweep, chain, block)
            for number in range(firsts[block], firsts[block + 1]):
                first, count = rounds[number], rounds[number + 1] - rounds[number]
                members = all_members[first * BATCH : (first + count) * BATCH]
                for batch in range(first, first + count):
                    odds = load(unary, batch * size, width_of_batch)
                    for slot in range(starts[batch], starts[batch + 1]):
                        odds = odds * _rows(tables, slots, slot, state, width)
                    store(by_label, (batch - first) * size, transposed(odds, width))

                fill_uniform(numbers, stream, first * BATCH, len(members))
                for place in range(len(members)):
                    drawn[place] = state[members[place]]
                for place in range(0, len(members), BATCH):
                    uniforms, old = load(numbers, place, _LANES), load(drawn, place, _LANES)
                    new, ratios = _draw(by_label, place * len(width), width, uniforms, old)
                    store(drawn, place, new)
                    store(numbers, place, ratios)

                change = full(0, _LANES)
                for place in range(0, len(members), BATCH):
                    change = change + log(load(numbers, place, _LANES))
                    for lane in range(BATCH - 1, -1, -1):  # so that a repeat does not count
                        state[members[np.uint64(place + lane)]] = drawn[np.uint64(place + lane)]
                changes[block, chain] += sum_of(change)
