"""Exact inference by variable elimination, in float64 and differentiable."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.magnitudes import lowered
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.elimination_order import BUDGET, Plan, plan_elimination
from pyro_disco.runtime.memory import check_fits

_ENTRIES_AT_ONCE = 2**25  # of all the graphs of a batch that are eliminated together
_NOISE_AT_ONCE = 2**19


class InfeasibleError(ValueError):
    """No labelling of finite energy exists, or none was found."""


class Table(NamedTuple):
    scope: tuple[int, ...]  # in the order of elimination
    energies: Tensor  # (graph, *labels of the scope)


class Exact:
    """Elimination plans for a batch. Graphs that clamp the same variables share one and are solved together."""

    def __init__(self, potentials: Potentials, parts: list[tuple[np.ndarray, Plan]]) -> None:
        self._potentials, self._constants = potentials.without_constants()
        self._parts = parts

    @classmethod
    def within_budget(
        cls, potentials: Potentials, known_plans: dict[bytes, Plan | None]
    ) -> "Exact | None":
        """Plan the work, or return None if it is too much. New plans are added to ``known_plans``."""
        free = potentials.fixed < 0
        graphs_by_pattern = defaultdict(list)
        for graph, pattern in enumerate(np.packbits(free, axis=1)):
            graphs_by_pattern[pattern.tobytes()].append(graph)
        parts = []
        for key, graphs in graphs_by_pattern.items():
            if key not in known_plans:
                known_plans[key] = plan_elimination(potentials, free[graphs[0]])
            if (plan := known_plans[key]) is None:
                return None
            step = max(_ENTRIES_AT_ONCE // max(plan.cost, 1), 1)
            parts += [
                (np.array(graphs[first : first + step]), plan)
                for first in range(0, len(graphs), step)
            ]
        return cls(potentials, parts)

    @classmethod
    def required(
        cls,
        potentials: Potentials,
        known_plans: dict[bytes, Plan | None],
        what: str,
        alternatives: str,
    ) -> "Exact":
        if exact := cls.within_budget(potentials, known_plans):
            return exact
        raise ValueError(
            f"{what} is exact, and this graph is over the budget of {BUDGET:,} table entries. {alternatives}"
        )

    def log_partition(self) -> Tensor:
        """(B,)"""
        return self.log_partition_without_constants() - torch.from_numpy(self._constants)

    def log_partition_without_constants(self) -> Tensor:
        return self._solve(lambda part, plan: -_eliminate(part, plan, _soft_minimum))

    def marginals(self) -> Tensor:
        """(B, V, L), as the gradient of the free energy with respect to the unaries."""
        self._check_tables_fit(copies=3)
        inputs = [self._potentials.unary, *(group.energies for group in self._potentials.factors)]
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

        def solve(part: Potentials, plan: Plan) -> Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                probe = torch.zeros(
                    part.unary.shape, dtype=torch.float64, device="cpu", requires_grad=True
                )
                free_energy = _eliminate(
                    replace(part, unary=part.unary.cpu() + probe), plan, _soft_minimum
                )
                return torch.autograd.grad(free_energy.sum(), probe, create_graph=differentiable)[0]

        return self._solve(solve)

    @torch.no_grad()
    def sample(self, num_draws: int, rng: np.random.Generator) -> np.ndarray:
        """(num_draws, B, V)"""
        self._check_tables_fit(copies=1)
        draws = self._solve(lambda part, plan: _decode(part, plan, _soft_minimum, num_draws, rng))
        return draws.numpy().transpose(1, 0, 2)

    @torch.no_grad()
    def minimize(self) -> np.ndarray:
        """(B, V)"""
        self._check_tables_fit(copies=1)
        labels = self._solve(lambda part, plan: _decode(part, plan, _minimum, 1, None))
        return labels[:, 0].long().numpy()

    def _check_tables_fit(self, copies: int) -> None:
        num_entries = max(len(graphs) * plan.cost for graphs, plan in self._parts)
        remedy = 'Use an approximate method, such as marginals("gibbs") or map("trws").'
        check_fits(8 * copies * num_entries, "The tables of exact inference", remedy)

    def _solve(self, solve: Callable[[Potentials, Plan], Tensor]) -> Tensor:
        results = torch.cat(
            [solve(self._potentials.select(graphs), plan) for graphs, plan in self._parts]
        )
        return results[np.argsort(np.concatenate([graphs for graphs, _ in self._parts]))]


def _soft_minimum(energies: Tensor) -> Tensor:
    return -torch.logsumexp(-energies, 1)


def _minimum(energies: Tensor) -> Tensor:
    return energies.amin(1)


def _eliminate(
    potentials: Potentials,
    plan: Plan,
    reduce: Callable[[Tensor], Tensor],
    kept: list[Table] | None = None,
) -> Tensor:
    """Reduce over every labelling. ``kept`` receives each variable's table given those eliminated after it."""
    rank = {v: position for position, v in enumerate(plan.order)}
    buckets: dict[int | None, list[Table]] = defaultdict(
        list
    )  # by first variable; None holds constants
    for table in _conditioned_tables(potentials, rank):
        buckets[next(iter(table.scope), None)].append(table)
    for v in plan.order:
        joined = _join(buckets.pop(v), rank)
        if kept is not None:
            kept.append(joined)
        message = Table(joined.scope[1:], reduce(joined.energies))
        if (
            potentials.has_large_energies and message.scope
        ):  # else penalties pile up from message to message
            energies, paid = lowered(message.energies, len(message.scope))
            message = message._replace(energies=energies.clamp(max=FORBIDDEN))
            buckets[None].append(Table((), paid))
        buckets[next(iter(message.scope), None)].append(message)
    total = torch.stack([table.energies for table in buckets[None]]).sum(0)
    if (total >= FORBIDDEN / 2).any():
        raise InfeasibleError(
            "Every labelling has infinite energy: the +inf entries and the clamped labels contradict each "
            "other. Relax one of them."
        )
    potentials.check_precision(total.detach().numpy(), only_order_matters=reduce is _minimum)
    return total


def _join(tables: list[Table], rank: dict[int, int]) -> Table:
    scope = tuple(sorted({v for table in tables for v in table.scope}, key=rank.__getitem__))
    terms = []
    for own_scope, energies in sorted(tables, key=lambda table: table.energies.numel()):
        sizes = dict(zip(own_scope, energies.shape[1:], strict=True))
        terms.append(energies.reshape(len(energies), *(sizes.get(v, 1) for v in scope)))
    return Table(scope, sum(terms[1:], terms[0]))


def _conditioned_tables(potentials: Potentials, rank: dict[int, int]) -> Iterator[Table]:
    """Every unary and factor as a table over its free variables."""
    fixed = torch.from_numpy(potentials.fixed).long()
    is_free, sizes = fixed[0] < 0, potentials.num_labels.tolist()
    graphs = torch.arange(len(fixed), device="cpu")
    unary = _finite(potentials.unary)
    yield Table((), unary[:, ~is_free].gather(2, fixed[:, ~is_free, None]).sum((1, 2)))
    for v, energies in zip(rank, unary[:, list(rank)].unbind(1), strict=True):
        yield Table((v,), energies[:, : sizes[v]])
    for group in potentials.factors:
        tables, active = _finite(group.energies), is_free[group.variables].any(1)
        yield Table((), tables.flatten()[group.entries(fixed)[:, ~active]].sum(1))
        chosen = tables[group.index[:, active]].expand(len(fixed), *[-1] * tables.dim())
        for members, energies in zip(
            group.variables[active].tolist(), chosen.unbind(1), strict=True
        ):
            scope = sorted((v for v in members if v in rank), key=rank.__getitem__)
            known = [v for v in members if v not in rank]
            energies = energies.permute(0, *(1 + members.index(v) for v in known + scope))
            place = (graphs if known else slice(None), *(fixed[:, v] for v in known))
            yield Table(tuple(scope), energies[(*place, *(slice(sizes[v]) for v in scope))])


def _finite(energies: Tensor) -> Tensor:
    return energies.cpu().double().clamp(max=FORBIDDEN)


def _decode(
    potentials: Potentials,
    plan: Plan,
    reduce: Callable[[Tensor], Tensor],
    num_draws: int,
    rng: np.random.Generator | None,
) -> Tensor:
    """(B, num_draws, V): label the variables in reverse order, by Gumbel noise or, without it, greedily."""
    tables: list[Table] = []
    _eliminate(potentials, plan, reduce, tables)
    dtype = np.uint8 if potentials.max_labels <= 256 else np.int32
    labels = np.repeat(potentials.fixed[:, None].astype(dtype), num_draws, 1)
    step = max(_NOISE_AT_ONCE // (potentials.num_graphs * potentials.max_labels), 1)
    for first in range(0, num_draws, step):
        _fill_labels(labels[:, first : first + step], tables, rng)
    return torch.from_numpy(labels)


def _fill_labels(labels: np.ndarray, tables: list[Table], rng: np.random.Generator | None) -> None:
    graphs = np.arange(len(labels))[:, None].repeat(labels.shape[1], 1)
    for (v, *later), energies in reversed(tables):
        conditional = np.moveaxis(energies.numpy(), 1, -1)[
            (graphs, *(labels[..., u] for u in later))
        ]
        noise = 0 if rng is None else rng.gumbel(size=conditional.shape)
        labels[..., v] = (conditional - noise).argmin(-1)
