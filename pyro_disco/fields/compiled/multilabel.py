"""The general Gibbs sweep: any label count, any factors, hard constraints.

The SIMD lanes hold labels.
"""

import numpy as np

from pyro_disco.fields.compiled.layout import Blocks, HigherOrder, Pairwise, weight_of
from pyro_disco.fields.compiled.noise import BUFFER_SIZE, fill_gumbel, open_stream
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width, first_true, load, smallest, store


@inlined
def higher_order_energies(
    higher: HigherOrder, state: np.ndarray, v: int, energies: np.ndarray
) -> None:
    energies[:] = 0
    for slot in range(higher.starts[v], higher.starts[v + 1]):
        factor = higher.incident[slot]
        entry = higher.bases[factor]
        label_stride = 0
        for position in range(higher.members.shape[1]):
            member = higher.members[factor, position]
            stride = higher.strides[factor, position]
            if member == v:
                label_stride += stride
            else:
                entry += stride * state[member]
        for label in range(higher.num_labels[v]):
            energies[label] += higher.values[entry + label * label_stride]


@compiled
def sweep_labels_in_lanes(
    graph: Pairwise,
    higher: HigherOrder | None,
    width: Width,
    blocks: Blocks,
    labels: np.ndarray,
    changes: np.ndarray,
    jobs: np.ndarray,
    temperatures: np.ndarray,
    seed: int,
    first_sweep: int,
) -> None:
    """Draw each label as the minimum of energy − temperature·Gumbel noise, with no normalising."""
    unary, starts, neighbours, rows, tables, weights = graph
    num_labels = tables.shape[1]
    padded = len(width)
    energies = np.empty(padded, unary.dtype)
    gumbel = np.empty(BUFFER_SIZE, np.float32)
    for chain, block in jobs:
        state = labels[chain].reshape(-1)
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, chain, block)
            temperature = temperatures[sweep, blocks.graphs[block], chain]
            change = 0.0
            for visit in range(len(variables)):
                v = variables[visit]
                place = visit * padded % BUFFER_SIZE
                if place == 0:
                    fill_gumbel(gumbel, stream, visit * padded, (len(variables) - visit) * padded)
                energy = load(unary, v * padded, width)
                if higher is not None:
                    higher_order_energies(higher, state, v, energies)
                    energy = energy + load(energies, 0, width)
                for slot in range(starts[v], starts[v + 1]):
                    line = rows[slot] * num_labels + state[neighbours[slot]]
                    energy = energy + weight_of(weights, slot) * load(tables, line * padded, width)
                perturbed = energy - temperature * load(gumbel, place, width)
                choice = first_true(perturbed == smallest(perturbed))
                store(energies, 0, energy)
                change += energies[choice] - energies[state[v]]
                state[v] = choice
            changes[block, chain] += change
