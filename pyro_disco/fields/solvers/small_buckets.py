"""The free energy by compiled elimination, which spares a call to torch for each variable."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.compiled.buckets import Buckets, fill_strides, spread_back, sum_out
from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.elimination import check_feasible, eliminate, soft_minimum
from pyro_disco.fields.solvers.elimination_order import Plan, axes_of_buckets
from pyro_disco.fields.solvers.structures import notes_on

_MOST_ENERGY = 1e6  # above, penalties that pile up in the messages would cost precision
_MOST_ENTRIES = 2**26  # Ctrl-C is seen only between compiled calls
_MOST_ENTRIES_PER_VARIABLE = 2**14  # above, torch's vector loops make up for its calls


class _Wiring(NamedTuple):
    """A *term* is a unary or a factor. They are numbered in this order, group by group."""

    buckets: Buckets
    inputs: np.ndarray  # bucket by bucket: a term, or the number of terms plus a child bucket


def free_energy(potentials: Potentials, plan: Plan) -> Tensor:
    """(B,): minus the log partition function of graphs that clamp the same variables.

    Remove the constants first.
    """
    num_entries = plan.cost * potentials.num_graphs
    most_entries = min(_MOST_ENTRIES, _MOST_ENTRIES_PER_VARIABLE * len(plan.order))
    if potentials.widest > _MOST_ENERGY or not plan.order or num_entries > most_entries:
        return eliminate(potentials, plan, soft_minimum)

    notes = notes_on(potentials, potentials.fixed[0] < 0)
    if "wiring" not in notes:
        notes["wiring"] = _wire(potentials, plan)
    tensors = [potentials.unary, *(group.tables.dense() for group in potentials.factors)]
    shapes = [tensor.shape for tensor in tensors]
    energies = torch.cat([tensor.cpu().double().flatten() for tensor in tensors])

    def in_torch(flat: Tensor) -> Tensor:
        parts = flat.split([shape.numel() for shape in shapes])
        unary, *tables = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
        groups = tuple(
            Factors.trusted(group.variables, stack, group.index)
            for group, stack in zip(potentials.factors, tables, strict=True)
        )
        return eliminate(Potentials(unary, groups, potentials.num_labels), plan, soft_minimum)

    total = _FreeEnergy.apply(energies, notes["wiring"], _term_bases(potentials), in_torch)
    check_feasible(total)
    return total


class _FreeEnergy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        energies: Tensor,
        wiring: _Wiring,
        term_bases: np.ndarray,
        in_torch: Callable[[Tensor], Tensor],
    ) -> Tensor:
        buckets = wiring.buckets
        per_graph = buckets.message_starts[-1]
        first_messages = len(energies) + per_graph * np.arange(len(term_bases))
        message_bases = first_messages[:, None] + buckets.message_starts[:-1]
        bases = np.hstack([term_bases, message_bases]).take(wiring.inputs, 1)

        values = np.empty(first_messages[-1] + per_graph)
        np.minimum(energies.detach().numpy(), FORBIDDEN, out=values[: len(energies)])
        sum_out(buckets, bases, first_messages, values)

        context.save_for_backward(energies)
        context.arguments = buckets, bases, first_messages, values
        context.last_messages = first_messages + per_graph - 1
        context.in_torch = in_torch
        return torch.from_numpy(values[context.last_messages])

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (energies,) = context.saved_tensors
        if torch.is_grad_enabled():  # the gradient is to be differentiated in turn
            total = context.in_torch(energies)
            (slopes,) = torch.autograd.grad(total, energies, upstream, create_graph=True)
            return slopes, None, None, None
        buckets, bases, first_messages, values = context.arguments
        gradient = np.zeros_like(values)
        gradient[context.last_messages] = upstream.numpy()
        spread_back(buckets, bases, first_messages, values, gradient)
        return torch.from_numpy(gradient[: len(energies)]), None, None, None


def _term_bases(potentials: Potentials) -> np.ndarray:
    """(B, term): its place among all energies, with the clamps' labels and 0 for the others."""
    labels = np.maximum(potentials.fixed, 0).astype(np.int64)
    rows = np.arange(labels.size).reshape(labels.shape)
    bases = [rows * potentials.max_labels + labels]
    first = potentials.unary.numel()
    for group in potentials.factors:
        steps = _steps_of(group)
        within_table = labels[:, group.variables.numpy()] @ steps
        table_size = math.prod(group.tables.shape[1:])
        bases.append(first + group.index.numpy().astype(np.int64) * table_size + within_table)
        first += math.prod(group.tables.shape)
    return np.hstack(bases)


def _steps_of(group: Factors) -> np.ndarray:
    sizes = group.tables.shape[1:]
    return np.array([math.prod(sizes[position + 1 :]) for position in range(group.arity)])


def _wire(potentials: Potentials, plan: Plan) -> _Wiring:
    order = np.array(plan.order)
    last = len(order)  # the bucket of the constants
    axis_starts, axes = axes_of_buckets(potentials, order)
    axis_starts = np.append(axis_starts, len(axes) + 1)
    axes = np.append(axes, last)
    axis_sizes = np.append(potentials.num_labels[order], 1)[axes]

    members, steps = _list_terms(potentials, order)
    term_buckets = np.where(members < 0, last, members).min(1)
    separators = axes.copy()
    separators[axis_starts[:-1]] = last
    parents = np.minimum.reduceat(separators, axis_starts[:-1])[:-1]
    owners = np.concatenate([term_buckets, parents])
    inputs = np.argsort(owners, kind="stable")

    num_inputs = np.bincount(owners, minlength=last + 1)
    num_entries = np.multiply.reduceat(axis_sizes, axis_starts[:-1])
    stride_starts = _starts_of(num_inputs * np.diff(axis_starts))
    buckets = Buckets(
        axis_starts,
        axis_sizes,
        _starts_of(num_inputs),
        stride_starts,
        np.zeros(stride_starts[-1], np.int64),
        _starts_of(num_entries // axis_sizes[axis_starts[:-1]]),
        int(num_entries.max()),
    )
    fill_strides(buckets, axes, inputs, members, steps)
    return _Wiring(buckets, inputs)


def _list_terms(potentials: Potentials, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(term, position): each member's place in the order, or −1; and the step of its label."""
    ranks = np.full(potentials.num_variables, -1)
    ranks[order] = np.arange(len(order))
    by_group = [(ranks[:, None], np.array([1]))]
    by_group += [(ranks[group.variables.numpy()], _steps_of(group)) for group in potentials.factors]
    width = max(len(group_steps) for _, group_steps in by_group)
    members = []
    steps = []
    for group_members, group_steps in by_group:
        padding = (0, width - len(group_steps))
        members.append(np.pad(group_members, ((0, 0), padding), constant_values=-1))
        steps.append(np.tile(np.pad(group_steps, padding), (len(group_members), 1)))
    return np.concatenate(members), np.concatenate(steps)


def _starts_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])
