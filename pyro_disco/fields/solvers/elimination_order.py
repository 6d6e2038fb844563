"""Find a cheap order in which to eliminate variables, or find out quickly that there is none."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, reverse_cuthill_mckee

from pyro_disco.fields.compiled.buckets import OVER_THE_LIMIT, list_axes
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.structures import notes_on

BUDGET = 250_000_000  # table entries, summed over the eliminations of one graph
_GOOD_ENOUGH_PER_VARIABLE = 2000  # below both, a search costs more than it could save
_GOOD_ENOUGH = 2**20
_FIRST_TRIAL_SIZE = 1024


class Plan(NamedTuple):
    order: list[int]
    cost: int


# By the pattern of free variables. None is over the budget.
Plans: TypeAlias = dict[bytes, Plan | None]


def plan_elimination(potentials: Potentials, free: np.ndarray) -> Plan | None:
    """An order for the ``free`` variables, or None if none is found within the budget."""
    notes = notes_on(potentials, free)
    if "plan" not in notes:
        notes["plan"] = _new_plan(potentials, free)
    return notes["plan"]


def axes_of_buckets(potentials: Potentials, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variables of each elimination, as places in the order, and where each one's start."""
    adjacency = potentials.adjacency(np.ones(potentials.num_variables, bool))[order][:, order]
    sizes = potentials.num_labels[order]
    starts, axes, _ = list_axes(adjacency.indptr, adjacency.indices, sizes, np.inf)
    return starts, axes


def _new_plan(potentials: Potentials, free: np.ndarray) -> Plan | None:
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
    good_enough = min(_GOOD_ENOUGH_PER_VARIABLE * len(sizes), _GOOD_ENOUGH + 100 * len(sizes))
    for strategy in ("given", "banded", "min-fill"):
        limit = best.cost if best else BUDGET
        if strategy == "given":
            plan = _plan_in_order(adjacency, sizes, np.arange(len(sizes)), limit)
        elif strategy == "banded":
            order = reverse_cuthill_mckee(adjacency, symmetric_mode=True)
            plan = _plan_in_order(adjacency, sizes, order, limit)
        else:
            graph = _EliminationGraph(adjacency, sizes.tolist())
            plan = graph.follow(graph.min_fill_order(), limit)
        best = plan or best
        if best and best.cost <= good_enough:
            break
    return best


def _plan_in_order(
    adjacency: sparse.csr_array, sizes: np.ndarray, order: np.ndarray, limit: int
) -> Plan | None:
    ordered = adjacency[order][:, order]
    _, _, cost = list_axes(ordered.indptr, ordered.indices, sizes[order], float(limit))
    return None if cost == OVER_THE_LIMIT else Plan(order.tolist(), int(cost))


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
