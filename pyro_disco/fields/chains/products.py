"""Pack a graph for the sweep by products, where those are safe and pay."""

import numpy as np

from pyro_disco.fields.compiled.adjacency import colour_greedily
from pyro_disco.fields.compiled.layout import Blocks, Pairwise
from pyro_disco.fields.compiled.products import BATCH, ROUND, Batches, fill_batches
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import aligned

_MOST_LABELS = 8  # a batch of more has no room in the registers
_MOST_ENERGY = 70.0  # of a label, so that no product underflows
_FEWEST_VARIABLES = 256  # of a typical block, so that batches fill
_STRETCH = 2048  # of variables that are coloured together, so that their labels stay in the cache
_MOST_ENTRIES = 2**31


def pack_batches(potentials: Potentials, graph: Pairwise, blocks: Blocks) -> Batches | None:
    degrees = np.diff(graph.starts)
    if (
        potentials.max_labels > _MOST_LABELS
        or not potentials.is_pairwise
        or potentials.has_hard_factors
        or graph.weights is not None
        or not 0 < graph.tables.size < _MOST_ENTRIES
        or len(blocks.free) < _FEWEST_VARIABLES * len(blocks.graphs)
        or _highest_energy(potentials, degrees) > _MOST_ENERGY
    ):
        return None
    members, rounds, firsts = _independent_batches(graph, blocks)
    starts = np.append(0, degrees[members].max(1).cumsum()).astype(np.uint32)
    unary = aligned((*members.shape, graph.unary.shape[1]), 0)
    tables = aligned((len(graph.tables) + 1, *graph.tables.shape[1:]), 1)
    with np.errstate(under="ignore"):
        np.exp(np.negative(graph.unary.take(members, 0, unary, "clip"), unary), unary)
        np.exp(-graph.tables, tables[:-1])
    slots = np.empty((starts[-1], BATCH, 2), np.uint32)
    batches = Batches(members, unary, starts, slots, tables, rounds, firsts)
    fill_batches(graph, batches)
    return batches


def _highest_energy(potentials: Potentials, degrees: np.ndarray) -> float:
    """The factors of fixed neighbours have joined the unaries, and have no slots."""
    if (potentials.fixed >= 0).any():
        ends = np.concatenate([stack.variables.ravel() for stack in potentials.stacks])
        degrees = np.bincount(ends)
    return potentials.widest_unary + potentials.widest_table * degrees.max()


def _independent_batches(graph: Pairwise, blocks: Blocks) -> tuple[np.ndarray, ...]:
    """The members of each, the first batch of each round, and the first round of each block."""
    colours = colour_greedily(graph.starts, graph.neighbours)
    free = np.sort(blocks.free)
    block_of = np.repeat(np.arange(len(blocks.graphs)), np.diff(blocks.starts))
    stretches = block_of + np.arange(len(free)) // _STRETCH
    keys = stretches * (colours.max() + 1) + colours[free]
    order = keys.argsort(kind="stable")
    sizes = np.bincount(keys)
    counts = -(-sizes // BATCH)
    ranks = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    places = ((sizes.cumsum() - sizes).repeat(counts) + BATCH * ranks)[:, None] + np.arange(BATCH)
    places = order[np.minimum(places, (sizes.cumsum() - 1).repeat(counts)[:, None])]
    rounds = np.flatnonzero(ranks % ROUND == 0)
    firsts = np.searchsorted(block_of[places[rounds, 0]], np.arange(len(blocks.starts)))
    return free[places], np.append(rounds, len(ranks)), firsts
