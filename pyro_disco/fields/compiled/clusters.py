"""The cluster move of Swendsen and Wang (1987), for Potts factors under any unaries.

Neighbours that agree are bonded with probability 1 − exp(−coupling), and each cluster of bonded
variables then draws one label from the sum of its unaries.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.noise import (
    BUFFER_SIZE,
    fill_flip_allowances,
    fill_gumbel,
    fill_uniform,
    open_stream,
)
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width, count_true, first_true, full_like, load, smallest, store

_WITHIN_REACH = 5.0  # a cluster counts as mobile if another label costs less than this much more


class Potts(NamedTuple):
    first: np.ndarray  # (edge,) one of its variables
    second: np.ndarray
    couplings: np.ndarray  # (graph or 1, edge) float32
    num_variables: int
    num_labels: int


@inlined
def _root(parents: np.ndarray, v: np.uint32) -> np.uint32:
    """Most paths are short, so two steps are taken without a test."""
    root = parents[parents[v]]
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    parents[v] = root
    return root


@inlined
def _form_clusters(
    potts: Potts,
    couplings: np.ndarray,
    state: np.ndarray,
    stream: np.uint64,
    noise: np.ndarray,
    bonded: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Afterwards each variable's parent is in its cluster, and comes no later than itself."""
    first, second = potts.first, potts.second
    for v in range(len(parents)):
        parents[v] = v
    for start in range(0, len(first), BUFFER_SIZE):
        count = min(BUFFER_SIZE, len(first) - start)
        fill_flip_allowances(noise, stream, start, count, True)
        # Listing the bonds first spares a branch that no processor could predict.
        num_bonded = np.uint64(0)
        for place in range(np.uint64(count)):
            edge = np.uint64(start) + place
            bonded[num_bonded] = edge
            agree = state[first[edge]] == state[second[edge]]
            num_bonded += np.uint64(agree & (noise[place] < couplings[edge]))
        for edge in bonded[:num_bonded]:
            one = _root(parents, first[edge])
            other = _root(parents, second[edge])
            parents[max(one, other)] = min(one, other)


@inlined
def _label_evenly(
    num_labels: int, parents: np.ndarray, stream: np.uint64, noise: np.ndarray, state: np.ndarray
) -> None:
    for start in range(0, len(state), BUFFER_SIZE):
        count = min(BUFFER_SIZE, len(state) - start)
        fill_uniform(noise, stream, start, count)
        for place in range(np.uint64(count)):
            v = np.uint64(start) + place
            state[v] = np.int32(np.float64(noise[place]) * num_labels)
            state[v] = state[parents[v]]  # only a root keeps its own draw


@inlined
def _label_by_unaries(
    unary: np.ndarray,
    width: Width,
    parents: np.ndarray,
    following: np.ndarray,
    stream: np.uint64,
    noise: np.ndarray,
    state: np.ndarray,
    mobility: np.ndarray,
    energies: np.ndarray,
) -> float:
    """Returns the unaries' change. ``mobility`` gains the mobile clusters' sizes and squares."""
    end = np.uint32(len(state))
    for v in range(np.uint32(0), end):  # link each cluster into a list that starts at its root
        root = parents[parents[v]]
        parents[v] = root
        following[v] = end
        following[v] = following[root]
        following[root] = end if root == v else v

    padded = len(width)
    change = 0.0
    position = 0
    for root in range(np.uint32(0), end):
        if parents[root] != root:
            continue
        total = full_like(load(energies, 0, width), 0)
        size = 0
        member = np.uint32(root)
        while member != end:
            total = total + load(unary, member * padded, width)
            size += 1
            member = following[member]
        if position % BUFFER_SIZE == 0:
            fill_gumbel(noise, stream, position, (len(state) - root) * padded)
        perturbed = total - load(noise, position % BUFFER_SIZE, width)
        position += padded
        choice = first_true(perturbed == smallest(perturbed))

        store(energies, 0, total)
        before = energies[state[root]]
        change += energies[choice] - before
        is_mobile = count_true(total < before + _WITHIN_REACH) > 1
        mobility[0] += is_mobile * size
        mobility[1] += is_mobile * size * size
        state[root] = choice
    for v in range(np.uint32(0), end):
        state[v] = state[parents[v]]
    return change


@inlined
def _agreement(potts: Potts, couplings: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """What the pairs that agree have gained."""
    gain = 0.0
    for edge in range(len(couplings)):
        one, other = potts.first[edge], potts.second[edge]
        step = np.int32(after[one] == after[other]) - np.int32(before[one] == before[other])
        gain += couplings[edge] * np.float32(step)
    return gain


@compiled
def move_clusters(
    potts: Potts,
    unary: np.ndarray | None,
    width: Width,
    labels: np.ndarray,
    changes: np.ndarray,
    mobility: np.ndarray,
    num_moves: int,
    seed: int,
    first_move: int,
    jobs: np.ndarray,
) -> None:
    """Move each (chain, graph) of ``jobs``, at temperature 1. Flat unaries are None.

    ``labels`` is (group of chains, variable, lane), ``unary`` (graph, variable, padded label),
    ``changes`` (chain, graph) and ``mobility`` (chain, graph, 2).
    """
    size = potts.num_variables
    state = np.empty(size, np.uint8)
    before = np.empty(size, np.uint8)
    parents = np.empty(size, np.uint32)
    following = np.empty(size, np.uint32)
    noise = np.empty(BUFFER_SIZE, np.float32)
    bonded = np.empty(BUFFER_SIZE + 1, np.uint32)
    energies = np.empty(len(width))
    for chain, graph in jobs:
        group, lane = divmod(chain, labels.shape[2])
        stored = labels[group, graph * size : (graph + 1) * size, lane]
        couplings = potts.couplings[graph % len(potts.couplings)]
        for v in range(size):
            before[v] = state[v] = stored[v]
        change = 0.0
        for move in range(first_move, first_move + num_moves):
            bond_stream = open_stream(seed, move, chain, 2 * graph)
            label_stream = open_stream(seed, move, chain, 2 * graph + 1)
            _form_clusters(potts, couplings, state, bond_stream, noise, bonded, parents)
            if unary is None:
                _label_evenly(potts.num_labels, parents, label_stream, noise, state)
            else:
                sums = mobility[chain, graph]
                change += _label_by_unaries(
                    unary[graph],
                    width,
                    parents,
                    following,
                    label_stream,
                    noise,
                    state,
                    sums,
                    energies,
                )
        changes[chain, graph] += change - _agreement(potts, couplings, before, state)
        for v in range(size):
            stored[v] = state[v]
