"""Sweeps over two-label pairwise graphs.

As in every sweep, ``jobs`` lists (group of chains, block) pairs, ``temperatures`` is (sweep, graph, chain),
and ``changes[block, chain]`` gains the change in energy.
"""

import numpy as np

from pyro_disco.fields.compiled import compiled
from pyro_disco.fields.compiled.layout import Blocks, Ising, Pairwise
from pyro_disco.fields.compiled.noise import flip_allowance, open_stream
from pyro_disco.fields.compiled.simd import Width, full, load, store, where, width_of

_NOISE_WIDTH = width_of(32)


@compiled
def fill_ising(graph: Pairwise, ising: Ising, first: int, last: int) -> None:
    """Rewrite the tables of the variables from ``first`` to ``last`` as biases and couplings."""
    unary, starts, _, rows, tables = graph
    bias, _, _, couplings = ising
    for v in range(first, last):
        total = np.float64(unary[v, 1]) - unary[v, 0]
        for slot in range(starts[v], starts[v + 1]):
            row = rows[slot]
            beside_zero = tables[row, 0, 1] - tables[row, 0, 0]
            total += beside_zero
            # Bracketed so that both ends of an edge round to the same coupling.
            couplings[slot] = (tables[row, 0, 0] + tables[row, 1, 1]) - (tables[row, 0, 1] + tables[row, 1, 0])
        bias[v] = total


@compiled
def fill_local_fields(ising: Ising, labels: np.ndarray, fields: np.ndarray, first: int, last: int) -> None:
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
    """One chain at a time. Most visits change nothing, so neighbours are touched only after a flip."""
    _, starts, neighbours, couplings = ising
    allowance = np.empty(len(_NOISE_WIDTH), np.float32)
    for chain, block in jobs:
        state, field = labels[chain].reshape(-1), fields[chain]
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, chain, block)
            temperature = temperatures[sweep, blocks.graphs[block], chain]
            change = 0.0
            for visit in range(len(variables)):
                lane = visit % len(_NOISE_WIDTH)
                if lane == 0:
                    store(allowance, 0, temperature * flip_allowance(stream, visit, metropolis, _NOISE_WIDTH))
                v = variables[visit]
                direction = 1.0 - 2.0 * state[v]
                cost = direction * field[v]
                if cost < allowance[lane]:
                    state[v] ^= 1
                    change += cost
                    for slot in range(starts[v], starts[v + 1]):
                        field[neighbours[slot]] += direction * couplings[slot]
            changes[block, chain] += change


@compiled
def sweep_chains_in_lanes(
    ising: Ising,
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
    """A group of chains at once, one in each SIMD lane."""
    bias, starts, neighbours, couplings = ising
    num_lanes = len(width)
    lane_changes = np.empty(num_lanes, np.float32)
    for group, block in jobs:
        state, first_chain = labels[group], group * num_lanes
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, group, block)
            temperature = load(temperatures[sweep, blocks.graphs[block]], first_chain, width)
            change = full(0, width)
            for visit in range(len(variables)):
                v = variables[visit]
                field = full(bias[v], width)
                for slot in range(starts[v], starts[v + 1]):
                    field = field + couplings[slot] * load(state, neighbours[slot] * num_lanes, width)
                current = load(state, v * num_lanes, width)
                cost = (1 - 2 * current) * field
                flips = cost < temperature * flip_allowance(stream, visit * num_lanes, metropolis, width)
                store(state, v * num_lanes, where(flips, 1 - current, current))
                change = change + where(flips, cost, 0)
            store(lane_changes, 0, change)
            for lane in range(num_lanes):
                changes[block, first_chain + lane] += lane_changes[lane]
