"""Split a graph into blocks, and colour them so that one colour's can be swept at once.

Colouring runs of variables, not single ones, keeps each thread in its own part of memory. The
blocks depend on the graph alone, so the draws do not depend on the number of threads.
"""

import numpy as np

from pyro_disco.fields.compiled.adjacency import colour_greedily
from pyro_disco.fields.compiled.layout import Blocks, HigherOrder, Ising, Pairwise
from pyro_disco.fields.potentials import Potentials

BLOCK_SIZE = 8192
_NUM_RUNS = 2
_WORTH_INTERLEAVING = 256

_MIN_BLOCKS = 4  # with fewer, no two could run together


def split_into_blocks(fixed: np.ndarray) -> Blocks:
    """Blocks over the variables where ``fixed`` (graph, variable) is −1."""
    is_free = fixed < 0
    sizes = is_free.sum(1)
    counts = np.where(sizes < _MIN_BLOCKS * BLOCK_SIZE, 1, sizes // BLOCK_SIZE)
    graphs = np.repeat(np.arange(len(fixed)), counts)
    rank = np.arange(len(graphs)) - (counts.cumsum() - counts)[graphs]
    starts = (sizes.cumsum() - sizes)[graphs] + sizes[graphs] * rank // counts[graphs]
    blocks = Blocks(
        np.flatnonzero(is_free).astype(np.uint32), np.append(starts, sizes.sum()), graphs
    )
    for block in np.flatnonzero(np.diff(blocks.starts) >= _WORTH_INTERLEAVING):
        _interleave(blocks.free[blocks.starts[block] : blocks.starts[block + 1]])
    return blocks


def _interleave(variables: np.ndarray) -> None:
    """Visit distant runs in turn, so that the processor need not wait for the last label.

    The first and the last variable stay in place.
    """
    runs = variables[: len(variables) // _NUM_RUNS * _NUM_RUNS]
    runs[:] = runs.reshape(_NUM_RUNS, -1).T.flatten()


def colour_blocks(
    blocks: Blocks, graph: Pairwise | Ising, higher: HigherOrder | None
) -> list[np.ndarray]:
    """The blocks of each colour. Two of one colour share no variable, even as a neighbour."""
    colours = np.zeros(len(blocks.graphs), int)
    shared = np.flatnonzero(np.bincount(blocks.graphs)[blocks.graphs] > 1).tolist()
    spans = [(*_touched_span(blocks, block, graph, higher), block) for block in shared]
    last_touched: list[int] = []
    # Greedy colouring is optimal for intervals in this order.
    for first, last, block in sorted(spans):
        colour = next((c for c, end in enumerate(last_touched) if end < first), len(last_touched))
        last_touched[colour : colour + 1] = [last]
        colours[block] = colour
    return [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]


def colour_variables(potentials: Potentials) -> np.ndarray:
    """(V,): two variables of one colour share no factor. Those that every graph fixes get −1."""
    free = potentials.fixed.min(0) < 0
    adjacency = potentials.adjacency(free)
    colours = np.full(len(free), -1)
    colours[free] = colour_greedily(adjacency.indptr, adjacency.indices)
    return colours


def _touched_span(
    blocks: Blocks, block: int, graph: Pairwise | Ising, higher: HigherOrder | None
) -> tuple[int, int]:
    first = int(blocks.free[blocks.starts[block]])
    last = int(blocks.free[blocks.starts[block + 1] - 1])
    touched = [graph.neighbours[graph.starts[first] : graph.starts[last + 1]]]
    if higher is not None:
        touched.append(
            higher.members[higher.incident[higher.starts[first] : higher.starts[last + 1]]]
        )
    lowest = min(int(part.min(initial=first)) for part in touched)
    highest = max(int(part.max(initial=last)) for part in touched)
    return lowest, highest
