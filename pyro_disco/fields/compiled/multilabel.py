"""The general Gibbs sweep: any label count, any factors, hard constraints. The SIMD lanes hold labels."""

import numpy as np

from pyro_disco.fields.compiled import compiled, inlined
from pyro_disco.fields.compiled.layout import Blocks, HigherOrder, Pairwise
from pyro_disco.fields.compiled.noise import gumbel, open_stream
from pyro_disco.fields.compiled.simd import Width, first_true, load, smallest, store


@inlined
def _higher_order_energies(higher: HigherOrder, state: np.ndarray, v: int, energies: np.ndarray) -> None:
    energies[:] = 0
    for slot in range(higher.starts[v], higher.starts[v + 1]):
        factor = higher.incident[slot]
        entry, own_stride = higher.bases[factor], 0
        for position in range(higher.members.shape[1]):
            member, stride = higher.members[factor, position], higher.strides[factor, position]
            if member == v:
                own_stride += stride
            else:
                entry += stride * state[member]
        for label in range(higher.num_labels[v]):
            energies[label] += higher.values[entry + label * own_stride]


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
    """Draw each label as the minimum of energy − temperature·Gumbel noise, which needs no normalising."""
    unary, starts, neighbours, rows, tables = graph
    _, num_labels, padded = tables.shape
    energies = np.empty(padded, np.float32)
    for chain, block in jobs:
        state = labels[chain].reshape(-1)
        variables = blocks.free[blocks.starts[block] : blocks.starts[block + 1]]
        for sweep in range(len(temperatures)):
            stream = open_stream(seed, first_sweep + sweep, chain, block)
            temperature = temperatures[sweep, blocks.graphs[block], chain]
            change = 0.0
            for visit in range(len(variables)):
                v = variables[visit]
                if higher is not None:
                    _higher_order_energies(higher, state, v, energies)
                lowest, choice = np.float32(np.inf), 0
                for chunk in range(padded // len(width)):
                    first_label = chunk * len(width)
                    energy = load(unary, v * padded + first_label, width)
                    if higher is not None:
                        energy = energy + load(energies, first_label, width)
                    for slot in range(starts[v], starts[v + 1]):
                        line = rows[slot] * num_labels + state[neighbours[slot]]
                        energy = energy + load(tables, line * padded + first_label, width)
                    store(energies, first_label, energy)
                    perturbed = energy - temperature * gumbel(stream, visit * padded + first_label, width)
                    least = smallest(perturbed)
                    if least < lowest:
                        lowest, choice = least, first_label + first_true(perturbed == least)
                change += energies[choice] - energies[state[v]]
                state[v] = choice
            changes[block, chain] += change
