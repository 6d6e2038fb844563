"""Find a cheap order in which to eliminate variables, or find out quickly that there is none."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, reverse_cuthill_mckee

from pyro_disco.fields.potentials import Potentials

BUDGET = 250_000_000  # table entries, summed over the eliminations of one graph
_GOOD_ENOUGH_PER_VARIABLE = 2000  # below this, the time goes on calls and not on entries
_FIRST_TRIAL_SIZE = 1024


class Plan(NamedTuple):
    order: list[int]
    cost: int


# By the pattern of free variables. None is over the budget.
Plans: TypeAlias = dict[bytes, Plan | None]


def plan_elimination(potentials: Potentials, free: np.ndarray) -> Plan | None:
    """An order for the ``free`` variables, or None if none is found within the budget."""
    variables = np.flatnonzero(free)
    adjacency = potentials.adjacency(free)
    sizes = potentials.num_labels[variables]
    # If a part of the graph is over the budget, so is the whole; and parts are quick to try.
    for part in _growing_parts(adjacency):
        if _best_plan(adjacency[part][:, part], sizes[part]) is None:
            return None
    plan = _best_plan(adjacency, sizes)
    if plan is None:
        return None
    return Plan(variables[plan.order].tolist(), plan.cost)


def _growing_parts(adjacency: sparse.csr_array) -> Iterator[np.ndarray]:
    if adjacency.shape[0] <= 2 * _FIRST_TRIAL_SIZE:
        return
    degrees = np.diff(adjacency.indptr)
    busiest = np.flatnonzero(degrees == degrees.max())
    reached = breadth_first_order(adjacency, busiest[len(busiest) // 2], return_predecessors=False)
    size = _FIRST_TRIAL_SIZE
    while 2 * size < adjacency.shape[0]:
        yield np.sort(reached[:size])
        size *= 4


def _best_plan(adjacency: sparse.csr_array, sizes: np.ndarray) -> Plan | None:
    """Min-fill suits irregular graphs. On grids, the given or a banded order is often better."""
    best = None
    for strategy in ("given", "min-fill", "banded"):
        graph = _EliminationGraph(adjacency, sizes.tolist())
        order: Iterable[int] = range(len(sizes))
        if strategy == "min-fill":
            order = graph.min_fill_order()
        elif strategy == "banded":
            order = reverse_cuthill_mckee(adjacency, symmetric_mode=True).tolist()
        limit = best.cost if best else BUDGET
        best = graph.follow(order, limit) or best
        if best and best.cost <= _GOOD_ENOUGH_PER_VARIABLE * len(sizes):
            break
    return best


class _EliminationGraph:
    def __init__(self, adjacency: sparse.csr_array, sizes: list[int]) -> None:
        indices = adjacency.indices.tolist()
        starts = adjacency.indptr.tolist()
        self.neighbours = [set(indices[starts[v] : starts[v + 1]]) for v in range(len(sizes))]
        self.sizes = sizes

    def follow(self, order: Iterable[int], limit: int) -> Plan | None:
        """Eliminate in this order, giving up once the cost passes the limit."""
        eliminated = []
        cost = 0
        for v in order:
            cost += self.sizes[v] * math.prod(self.sizes[u] for u in self.neighbours[v])
            if cost > limit:
                return None
            for u in self.neighbours[v]:
                self.neighbours[u] |= self.neighbours[v]
                self.neighbours[u] -= {u, v}
            eliminated.append(v)
        return Plan(eliminated, cost)

    def min_fill_order(self) -> Iterator[int]:
        """Yield the variable that adds the fewest edges. Eliminate it before asking again."""
        scores = {v: self._fill(v) for v in range(len(self.sizes))}
        queue = [(score, v) for v, score in scores.items()]
        heapq.heapify(queue)
        while queue:
            score, v = heapq.heappop(queue)
            if scores.get(v) != score:
                continue
            del scores[v]
            yield v
            for u in self.neighbours[v]:
                scores[u] = self._fill(u)
                heapq.heappush(queue, (scores[u], u))

    def _fill(self, v: int) -> tuple[int, int]:
        around = self.neighbours[v]
        if len(around) > math.log2(BUDGET):  # over the budget whatever its fill, so do not count it
            return len(around) ** 2, len(around)
        num_new_ends = sum(len(around - self.neighbours[u]) - 1 for u in around)
        return num_new_ends, len(around)
