"""Exact answers for a batch of graphs, in float64 and differentiable."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.elimination import decode, minimum, soft_minimum
from pyro_disco.fields.solvers.elimination_order import Plan, Plans, plan_elimination
from pyro_disco.fields.solvers.small_buckets import free_energy
from pyro_disco.runtime.memory import check_fits

_ENTRIES_AT_ONCE = 2**25  # of all the graphs of a batch that are eliminated together


class _Part(NamedTuple):
    """Graphs that clamp the same variables, and so share a plan and are solved together."""

    graphs: np.ndarray
    plan: Plan


class Exact:
    """A batch of graphs with the plans to eliminate their variables."""

    def __init__(self, potentials: Potentials, parts: list[_Part]) -> None:
        self.potentials = potentials
        self._lowered, self._constants = potentials.without_constants()
        self._parts = parts

    @classmethod
    def within_budget(cls, potentials: Potentials, known_plans: Plans) -> "Exact | None":
        """Plan the work, or return None if it is too much. ``known_plans`` gains the new plans."""
        free = potentials.fixed < 0
        graphs_by_pattern = defaultdict(list)
        for graph, pattern in enumerate(np.packbits(free, axis=1)):
            graphs_by_pattern[pattern.tobytes()].append(graph)
        parts = []
        for key, graphs in graphs_by_pattern.items():
            if key not in known_plans:
                known_plans[key] = plan_elimination(potentials, free[graphs[0]])
            plan = known_plans[key]
            if plan is None:
                return None
            step = max(_ENTRIES_AT_ONCE // max(plan.cost, 1), 1)
            for first in range(0, len(graphs), step):
                parts.append(_Part(np.array(graphs[first : first + step]), plan))
        return cls(potentials, parts)

    @property
    def cost(self) -> int:
        """The table entries of all the eliminations."""
        return sum(len(graphs) * plan.cost for graphs, plan in self._parts)

    def log_partition(self) -> Tensor:
        """(B,)"""
        return -self._solve(free_energy) - torch.from_numpy(self._constants)

    def marginals(self) -> Tensor:
        """(B, V, L)"""
        self._check_tables_fit(copies=3)
        inputs = [self._lowered.unary]
        inputs += [group.tables.dense() for group in self._lowered.factors]
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        return self._solve(partial(_marginals, differentiable=differentiable))

    @torch.no_grad()
    def sample(self, num_draws: int, rng: np.random.Generator) -> np.ndarray:
        """(num_draws, B, V)"""
        self._check_tables_fit(copies=1)
        draws = self._solve(partial(decode, reduce=soft_minimum, num_draws=num_draws, rng=rng))
        return draws.numpy().transpose(1, 0, 2)

    @torch.no_grad()
    def minimize(self) -> np.ndarray:
        """(B, V)"""
        self._check_tables_fit(copies=1)
        labels = self._solve(partial(decode, reduce=minimum, num_draws=1, rng=None))
        return labels[:, 0].long().numpy()

    def _check_tables_fit(self, copies: int) -> None:
        num_entries = max(len(graphs) * plan.cost for graphs, plan in self._parts)
        remedy = 'Use an approximate method, such as marginals("gibbs") or map("trws").'
        check_fits(8 * copies * num_entries, "The tables of exact inference", remedy)

    def _solve(self, solve: Callable[[Potentials, Plan], Tensor]) -> Tensor:
        """Solve each part, and put the results back in the order of the batch."""
        if len(self._parts) == 1:
            return solve(self._lowered, self._parts[0].plan)
        results = [solve(self._lowered.select(graphs), plan) for graphs, plan in self._parts]
        order = np.concatenate([part.graphs for part in self._parts])
        return torch.cat(results)[np.argsort(order)]


def _marginals(potentials: Potentials, plan: Plan, differentiable: bool) -> Tensor:
    """The gradient of the free energy with respect to the unaries."""
    with torch.inference_mode(False), torch.enable_grad():
        unary = potentials.unary.cpu()
        probe = torch.zeros(unary.shape, dtype=torch.float64, device="cpu", requires_grad=True)
        probed = replace(potentials, unary=unary + probe)
        total = free_energy(probed, plan).sum()
        (gradient,) = torch.autograd.grad(total, probe, create_graph=differentiable)
        return gradient
