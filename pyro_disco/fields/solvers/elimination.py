"""Variable elimination by buckets (Dechter 1999), on graphs that clamp the same variables."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.magnitudes import lowered
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.elimination_order import Plan
from pyro_disco.fields.solvers.errors import InfeasibleError

_NOISE_AT_ONCE = 2**19

Reduce: TypeAlias = Callable[[Tensor], Tensor]  # removes a table's first variable
Ranks: TypeAlias = dict[int, int]  # each free variable's place in the order of elimination


class Table(NamedTuple):
    scope: tuple[int, ...]  # in the order of elimination
    energies: Tensor  # (graph, *labels of the scope)

    @property
    def bucket(self) -> int | None:
        """Its first variable, or None for a constant."""
        return self.scope[0] if self.scope else None


def soft_minimum(energies: Tensor) -> Tensor:
    return -torch.logsumexp(-energies, 1)


def minimum(energies: Tensor) -> Tensor:
    return energies.amin(1)


def eliminate(
    potentials: Potentials, plan: Plan, reduce: Reduce, kept: list[Table] | None = None
) -> Tensor:
    """(B,): reduce over every labelling.

    ``kept`` receives each variable's table given those eliminated after it.
    """
    ranks = {v: position for position, v in enumerate(plan.order)}
    buckets: dict[int | None, list[Table]] = defaultdict(list)
    for table in _conditioned_tables(potentials, ranks):
        buckets[table.bucket].append(table)
    for v in plan.order:
        joined = _join(buckets.pop(v), ranks)
        if kept is not None:
            kept.append(joined)
        message = Table(joined.scope[1:], reduce(joined.energies))
        if potentials.has_large_energies and message.scope:
            # Penalties would pile up from message to message.
            energies, paid = lowered(message.energies, len(message.scope))
            message = Table(message.scope, energies.clamp(max=FORBIDDEN))
            buckets[None].append(Table((), paid))
        buckets[message.bucket].append(message)
    total = torch.stack([table.energies for table in buckets[None]]).sum(0)
    check_feasible(total)
    potentials.check_precision(total.detach().numpy(), only_order_matters=reduce is minimum)
    return total


def check_feasible(total: Tensor) -> None:
    if (total >= FORBIDDEN / 2).any():
        raise InfeasibleError(
            "Every labelling has infinite energy: the +inf entries and the clamped labels "
            "contradict each other. Relax one of them."
        )


def decode(
    potentials: Potentials,
    plan: Plan,
    reduce: Reduce,
    num_draws: int,
    rng: np.random.Generator | None,
) -> Tensor:
    """(B, num_draws, V): label the variables in reverse order, by Gumbel noise or else greedily."""
    tables: list[Table] = []
    eliminate(potentials, plan, reduce, tables)
    dtype = np.uint8 if potentials.max_labels <= 256 else np.int32
    labels = np.repeat(potentials.fixed[:, None].astype(dtype), num_draws, 1)
    step = max(_NOISE_AT_ONCE // (potentials.num_graphs * potentials.max_labels), 1)
    for first in range(0, num_draws, step):
        _fill_labels(labels[:, first : first + step], tables, rng)
    return torch.from_numpy(labels)


def _fill_labels(labels: np.ndarray, tables: list[Table], rng: np.random.Generator | None) -> None:
    num_graphs, num_draws, _ = labels.shape
    graphs = np.arange(num_graphs)[:, None].repeat(num_draws, 1)
    for table in reversed(tables):
        v, *later = table.scope
        later_labels = [labels[..., u] for u in later]
        variable_last = np.moveaxis(table.energies.numpy(), 1, -1)
        conditional = variable_last[(graphs, *later_labels)]
        noise = 0 if rng is None else rng.gumbel(size=conditional.shape)
        labels[..., v] = (conditional - noise).argmin(-1)


def _join(tables: list[Table], ranks: Ranks) -> Table:
    """The sum of the tables, smallest first."""
    variables = {v for table in tables for v in table.scope}
    scope = tuple(sorted(variables, key=ranks.__getitem__))
    terms = []
    for table_scope, energies in sorted(tables, key=lambda table: table.energies.numel()):
        sizes = dict(zip(table_scope, energies.shape[1:], strict=True))
        shape = [sizes.get(v, 1) for v in scope]
        terms.append(energies.reshape(len(energies), *shape))
    return Table(scope, sum(terms[1:], terms[0]))


def _conditioned_tables(potentials: Potentials, ranks: Ranks) -> Iterator[Table]:
    """Every unary and factor as a table over its free variables."""
    fixed = torch.from_numpy(potentials.fixed).long()
    sizes = potentials.num_labels.tolist()
    yield from _unary_tables(_finite(potentials.unary), fixed, sizes, ranks)
    for group in potentials.factors:
        yield from _factor_tables(group, fixed, sizes, ranks)


def _unary_tables(unary: Tensor, fixed: Tensor, sizes: list[int], ranks: Ranks) -> Iterator[Table]:
    is_fixed = fixed[0] >= 0
    settled = unary[:, is_fixed].gather(2, fixed[:, is_fixed, None])
    yield Table((), settled.sum((1, 2)))
    free = list(ranks)
    for v, energies in zip(free, unary[:, free].unbind(1), strict=True):
        yield Table((v,), energies[:, : sizes[v]])


def _factor_tables(
    group: Factors, fixed: Tensor, sizes: list[int], ranks: Ranks
) -> Iterator[Table]:
    tables = _finite(group.tables.dense())
    is_free = fixed[0] < 0
    is_active = is_free[group.variables].any(1)
    settled_entries = group.entries(fixed)[:, ~is_active]
    yield Table((), tables.flatten()[settled_entries].sum(1))

    graphs = torch.arange(len(fixed), device="cpu")
    chosen = tables[group.index[:, is_active]]
    chosen = chosen.expand(len(fixed), *chosen.shape[1:])
    active_members = group.variables[is_active].tolist()
    for members, energies in zip(active_members, chosen.unbind(1), strict=True):
        known = [v for v in members if v not in ranks]
        scope = sorted((v for v in members if v in ranks), key=ranks.__getitem__)
        axes = [1 + members.index(v) for v in known + scope]
        each_graph = graphs if known else slice(None)
        known_labels = [fixed[:, v] for v in known]
        free_labels = [slice(sizes[v]) for v in scope]
        place = (each_graph, *known_labels, *free_labels)
        yield Table(tuple(scope), energies.permute(0, *axes)[place])


def _finite(energies: Tensor) -> Tensor:
    return energies.cpu().double().clamp(max=FORBIDDEN)
