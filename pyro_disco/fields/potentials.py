"""A batch of factor graphs in the one flat form that every inference algorithm reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from torch import Tensor

from pyro_disco.fields.compiled.readout import add_factor_energies, sum_unaries
from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.magnitudes import (
    MOST_IN_FLOAT32,
    MOST_IN_FLOAT64,
    finite_range,
    lost_precision,
    lowered_graph,
)
from pyro_disco.fields.stacks import Stack, to_numpy


@dataclass(frozen=True, eq=False)
class Potentials:
    """B graphs over the same V variables. A clamped variable is one with a single allowed label."""

    unary: Tensor  # (B, V, L)
    factors: tuple[Factors, ...]  # of two or more variables, with an index of (B, E) or (1, E)
    num_labels: np.ndarray  # (V,)

    @property
    def num_graphs(self) -> int:
        return self.unary.shape[0]

    @property
    def num_variables(self) -> int:
        return self.unary.shape[1]

    @property
    def max_labels(self) -> int:
        return self.unary.shape[2]

    @property
    def is_pairwise(self) -> bool:
        return all(group.arity == 2 for group in self.factors)

    @property
    def is_on_cpu(self) -> bool:
        return self.unary.device.type == "cpu"

    @property
    def work_per_visit(self) -> int:
        """Roughly the vector operations of updating one variable."""
        num_ends = sum(group.variables.numel() * (group.arity - 1) ** 2 for group in self.factors)
        num_vectors = math.ceil(self.max_labels / 8)
        return (4 + num_ends // self.num_variables) * num_vectors

    def adjacency(self, free: np.ndarray) -> sparse.csr_array:
        """Which free variables share a factor, numbered among themselves."""
        edges = [np.empty((0, 2), np.int32)]
        for group in self.factors:
            for positions in combinations(range(group.arity), 2):
                edges.append(group.variables.numpy()[:, positions])
        first, second = np.concatenate(edges).T
        ones = np.ones(len(first), bool)
        matrix = sparse.csr_array((ones, (first, second)), shape=(len(free), len(free)))
        matrix = matrix + matrix.T
        return matrix if free.all() else matrix[free][:, free]

    @cached_property
    def unary_array(self) -> np.ndarray:
        return to_numpy(self.unary)

    @cached_property
    def table_arrays(self) -> list[np.ndarray]:
        """Every entry of every table. With a weight for each factor, ``stacks`` is far smaller."""
        return [to_numpy(group.tables.dense()) for group in self.factors]

    @cached_property
    def stacks(self) -> list[Stack]:
        return [Stack(group, self.max_labels) for group in self.factors]

    @cached_property
    def potts_couplings(self) -> np.ndarray | None:
        """(B or 1, E), over all groups: what each pair gains by agreeing, if it does no more."""
        couplings = []
        for stack in self.stacks:
            of_stack = stack.potts_couplings()
            if of_stack is None:
                return None
            couplings.append(of_stack)
        if not couplings:
            return None
        num_rows = max(map(len, couplings))
        return np.hstack([np.broadcast_to(rows, (num_rows, rows.shape[1])) for rows in couplings])

    @cached_property
    def attracts(self) -> np.ndarray:
        """(B,): whether a graph has only Potts factors, none of which repels."""
        couplings = self.potts_couplings
        has_no_repulsion = False if couplings is None else couplings.min(1) >= 0
        return np.broadcast_to(has_no_repulsion, self.num_graphs)

    @cached_property
    def allowed(self) -> np.ndarray:
        """(B, V, L): the labels that the unaries do not forbid."""
        return self.unary_array < FORBIDDEN

    @cached_property
    def fixed(self) -> np.ndarray:
        """(B, V): the label of each variable that has only one, and −1 elsewhere."""
        if self.max_labels > 1 and self.allowed.all():
            return np.full(self.unary.shape[:2], -1, np.int32)
        has_one_label = self.allowed.sum(-1) == 1
        return np.where(has_one_label, self.allowed.argmax(-1), -1).astype(np.int32)

    @cached_property
    def has_hard_factors(self) -> bool:
        return any((stack.tables >= FORBIDDEN).any() for stack in self.stacks)

    @cached_property
    def _table_ranges(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [stack.ranges() for stack in self.stacks]

    @cached_property
    def _unary_range(self) -> tuple[np.ndarray, np.ndarray]:
        return finite_range(self.unary_array.reshape(1, -1))

    @cached_property
    def table_spreads(self) -> list[np.ndarray]:
        """For each group, (T,): the range of each table's finite energies."""
        return [highest - lowest for lowest, highest in self._table_ranges]

    @cached_property
    def widest_table(self) -> float:
        return max((float(spreads.max()) for spreads in self.table_spreads), default=0.0)

    @cached_property
    def widest_unary(self) -> float:
        """A bound on the range of any variable's finite unaries."""
        lowest, highest = self._unary_range
        return float(highest[0] - lowest[0])

    @property
    def widest(self) -> float:
        return max(self.widest_table, self.widest_unary)

    @cached_property
    def has_large_energies(self) -> bool:
        ranges = [self._unary_range, *self._table_ranges]
        return any(np.abs(ends).max() > MOST_IN_FLOAT32 for ends in ranges)

    @property
    def needs_float64(self) -> bool:
        """Whether a variable may have to choose between labels that all cost very much."""
        if self.widest_table > MOST_IN_FLOAT32:
            return True
        return self.has_hard_factors and self.widest_unary > MOST_IN_FLOAT32

    @property
    def dtype_of_sums(self) -> type[np.floating]:
        return np.float64 if self.needs_float64 else np.float32

    @cached_property
    def floor(self) -> np.ndarray:
        """(B,): the energy if every unary and factor could have its least value at once."""
        total = self.unary_array.min(-1).sum(-1)
        for group, (lowest, _) in zip(self.factors, self._table_ranges, strict=True):
            total += lowest[group.index.numpy()].sum(-1)
        return total

    def without_constants(self) -> tuple["Potentials", np.ndarray]:
        """The same distributions without constants that could swamp a sum, and (B,) those."""
        if not self.has_large_energies:
            return self, np.zeros(self.num_graphs)
        unary, factors = lowered_graph(self.unary, self.factors)
        return replace(self, unary=unary, factors=factors), self.floor

    def check_precision(self, paid: np.ndarray, *, only_order_matters: bool = False) -> None:
        """Refuse if likely labellings pay so much that float64 loses the rest.

        Remove the constants first.
        """
        if self.widest <= MOST_IN_FLOAT64:
            return
        most = float(np.max(paid, where=paid < FORBIDDEN, initial=0))
        resolution = 1.0
        if only_order_matters:
            arrays = [self.unary_array, *self.table_arrays]
            finest = min(array.min(where=array > 0, initial=np.inf) for array in arrays)
            resolution = max(finest, resolution)
        if most > MOST_IN_FLOAT64 * resolution:
            raise lost_precision(most)

    def energies(self, labels: np.ndarray) -> np.ndarray:
        """(C, B) float64 energies of allowed labels (C, B, V), without gradients."""
        labels = np.ascontiguousarray(labels)
        totals = sum_unaries(self.unary_array, labels)
        for stack in self.stacks:
            flat_tables = stack.tables.reshape(len(stack.tables), -1)
            sizes = np.array(stack.tables.shape[1:])
            add_factor_energies(
                stack.variables, stack.index, stack.weights, flat_tables, sizes, labels, totals
            )
        return np.where(totals < FORBIDDEN, totals, np.inf)

    def packs_like(self, packed: "Potentials") -> bool:
        """Whether the factors, the clamps and the type of the sums are as they were packed."""
        return (
            self.unary.shape == packed.unary.shape
            and len(self.stacks) == len(packed.stacks)
            and all(map(Stack.packs_like, self.stacks, packed.stacks))
            and self.has_hard_factors == packed.has_hard_factors
            and self.needs_float64 == packed.needs_float64
            and np.array_equal(self.fixed, packed.fixed)
        )

    def select(self, graphs: np.ndarray) -> "Potentials":
        """Some graphs of the batch."""
        factors = []
        for group in self.factors:
            is_shared = len(group.index) == 1
            index = group.index if is_shared else group.index[graphs]
            factors.append(Factors.trusted(group.variables, group.tables, index))
        return replace(self, unary=self.unary[graphs], factors=tuple(factors))

    def with_unary(self, unary: Tensor) -> "Potentials":
        """The same factors, with all that is known of them, under other unaries."""
        changed = replace(self, unary=unary)
        for name in ("stacks", "potts_couplings", "attracts", "has_hard_factors", "_table_ranges"):
            vars(changed)[name] = getattr(self, name)
        return changed

    def with_tables(self, change: Callable[[Tensor], Tensor]) -> "Potentials":
        """The same graphs with each group's tables changed, as dense tables without gradients."""
        factors = []
        for group in self.factors:
            tables = change(group.tables.dense().detach())
            factors.append(Factors.trusted(group.variables, tables, group.index))
        return replace(self, factors=tuple(factors))
