"""Sweeps over two-label pairwise graphs.

As in every sweep, ``jobs`` lists (group of chains, block) pairs, ``temperatures`` is
(sweep, graph, chain), and ``changes[block, chain]`` gains the change in energy.
"""

import numpy as np

from pyro_disco.fields.compiled.layout import Blocks, Ising, Pairwise
from pyro_disco.fields.compiled.noise import BUFFER_SIZE, fill_flip_allowances, open_stream
from pyro_disco.runtime.jit import compiled
from pyro_disco.runtime.simd import FLOATS_PER_CACHE_LINE, Width, full, load, prefetch, store, where

# Flips read the slots too irregularly for the processor to fetch them ahead by itself.
_SLOTS_IN_CACHE = 2**19
_LOOK_AHEAD = 32


@compiled
def fill_ising(graph: Pairwise, ising: Ising, first: int, last: int) -> None:
    """Rewrite the tables of the variables from ``first`` to ``last`` as biases and couplings."""
    unary, starts, _, rows, tables, _ = graph
    bias, _, _, couplings = ising
    for v in range(first, last):
        total = np.float64(unary[v, 1]) - unary[v, 0]
        for slot in range(starts[v], starts[v + 1]):
            row = rows[slot]
            beside_zero = tables[row, 0, 1] - tables[row, 0, 0]
            total += beside_zero
            # Summed in pairs, so that both ends of an edge round to the same coupling.
            agreeing = tables[row, 0, 0] + tables[row, 1, 1]
            differing = tables[row, 0, 1] + tables[row, 1, 0]
            couplings[slot] = agreeing - differing
        bias[v] = total


@compiled
def fill_local_fields(
    ising: Ising, labels: np.ndarray, fields: np.ndarray, first: int, last: int
) -> None:
    """Set ``fields[chain, v]`` to the cost of raising y[v] from 0 to 1."""
    bias, starts, neighbours, couplings = ising
    for chain in range(len(labels)):
        for v in range(first, last):
            total = np.float64(bias[v])
            for slot in range(starts[v], starts[v + 1]):
                total += couplings[slot] * labels[chain, neighbours[slot], 0]
            fields[chain, v] = total


@compiled
def sweep_with_cached_fields(
    ising: Ising,
    fields: np.ndarray,
    metropolis: bool,
    blocks: Blocks,
    labels: np.ndarray,
    changes: np.ndarray,
    jobs: np.ndarray,
    temperatures: np.ndarray,
    seed: int,
    first_sweep: int,
) -> None:
    """One chain at a time. Most visits change nothing, so only a flip touches the neighbours."""
    _, starts, neighbours, couplings = ising
    allowance = np.empty(BUFFER_SIZE, np.float32)
    outgrows_cache = len(couplings) > _SLOTS_IN_CACHE
    for chain, block in jobs:
        state = labels[chain].reshape(-1)
        field = fields[chain]
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, chain, block)
            temperature = temperatures[sweep, blocks.graphs[block], chain]
            change = 0.0
            for visit in range(len(variables)):
                place = visit % BUFFER_SIZE
                if place == 0:
                    needed = len(variables) - visit
                    fill_flip_allowances(allowance, stream, visit, needed, metropolis)
                if outgrows_cache:
                    coming = starts[variables[min(visit + _LOOK_AHEAD, len(variables) - 1)]]
                    for line in range(2):
                        prefetch(neighbours, coming + line * FLOATS_PER_CACHE_LINE)
                        prefetch(couplings, coming + line * FLOATS_PER_CACHE_LINE)
                v = variables[visit]
                direction = 1.0 - 2.0 * state[v]
                cost = direction * field[v]
                if cost < temperature * allowance[place]:
                    state[v] ^= 1
                    change += cost
                    for slot in range(starts[v], starts[v + 1]):
                        field[neighbours[slot]] += direction * couplings[slot]
            changes[block, chain] += change


@compiled
def sweep_chains_in_lanes(
    ising: Ising,
    floats: np.ndarray,
    width: Width,
    metropolis: bool,
    blocks: Blocks,
    labels: np.ndarray,
    changes: np.ndarray,
    jobs: np.ndarray,
    temperatures: np.ndarray,
    seed: int,
    first_sweep: int,
) -> None:
    """A group of chains at once, one in each SIMD lane.

    ``floats`` mirrors the labels, to save converting them.
    """
    bias, starts, neighbours, couplings = ising
    num_lanes = len(width)
    lane_changes = np.empty(num_lanes, np.float32)
    allowance = np.empty(BUFFER_SIZE, np.float32)
    for group, block in jobs:
        state = labels[group]
        mirror = floats[group]
        first_chain = group * num_lanes
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, group, block)
            temperature = load(temperatures[sweep, blocks.graphs[block]], first_chain, width)
            change = full(0, width)
            for visit in range(len(variables)):
                place = visit * num_lanes % BUFFER_SIZE
                if place == 0:
                    needed = (len(variables) - visit) * num_lanes
                    fill_flip_allowances(allowance, stream, visit * num_lanes, needed, metropolis)
                v = variables[visit]
                # Two running sums take turns, so that additions overlap.
                field = full(bias[v], width)
                other_half = full(0, width)
                for slot in range(starts[v], starts[v + 1]):
                    term = couplings[slot] * load(mirror, neighbours[slot] * num_lanes, width)
                    field, other_half = other_half, field + term
                current = load(mirror, v * num_lanes, width)
                cost = (1 - 2 * current) * (field + other_half)
                flips = cost < temperature * load(allowance, place, width)
                updated = where(flips, 1 - current, current)
                store(mirror, v * num_lanes, updated)
                store(state, v * num_lanes, updated)
                change = change + where(flips, cost, 0)
            store(lane_changes, 0, change)
            for lane in range(num_lanes):
                changes[block, first_chain + lane] += lane_changes[lane]
