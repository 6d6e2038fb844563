"""The product of each variable's conditional probability given all the others."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, MOST_IN_FLOAT64, lost_precision, lowered
from pyro_disco.fields.tables import WeightedTables, weighted
from pyro_disco.runtime.pickling import PicklesAsTensors
from pyro_disco.runtime.precision import in_float64


class Graph(Protocol):
    """What the pseudolikelihood reads of a ``FactorGraph``."""

    _unary: Tensor
    _factors: tuple[Factors, ...]

    @property
    def batch_shape(self) -> torch.Size: ...

    @property
    def event_shape(self) -> torch.Size: ...

    @property
    def num_labels(self) -> int: ...

    def expand(self, batch_shape: Sequence[int]) -> Self: ...

    def sample(self, sample_shape: Sequence[int]) -> Tensor: ...

    def _flat_labels(self, name: str, value: ArrayLike | Tensor, lowest: int) -> Tensor: ...

    def _beside_unaries(self, values: Tensor) -> Tensor: ...


class Pseudolikelihood(PicklesAsTensors, TorchDistribution):
    """``log_prob(y)`` is Σᵢ ln p(yᵢ | y₋ᵢ): a training objective, not a density.

    Draws come from the graph. A label of −1 is unknown, unless the graph clamps it. It has no term,
    and its factors are left out of its neighbours' terms.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        super().__init__(graph.batch_shape, graph.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        labels = constraints.integer_interval(-1, self.graph.num_labels - 1)
        return constraints.independent(labels, self.event_dim)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Pseudolikelihood":
        return Pseudolikelihood(self.graph.expand(batch_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.graph.sample(sample_shape)

    def log_prob(self, value: ArrayLike | Tensor) -> Tensor:
        labels = self.graph._flat_labels("value", value, lowest=-1)
        labels = _fill_in_clamps(labels, self.graph._unary)
        energies = _precise_conditional_energies(labels, self.graph._unary, self.graph._factors)
        labels = labels.to(energies.device)
        observed = labels.clamp(min=0)[..., None]
        is_forbidden = energies.gather(-1, observed) >= FORBIDDEN / 2
        terms = (-energies).log_softmax(-1).gather(-1, observed)
        terms = terms.masked_fill(is_forbidden, -torch.inf).squeeze(-1)
        terms = terms.masked_fill(labels < 0, 0)
        return self.graph._beside_unaries(terms.sum(-1))


def conditional_log_probs(graph: Graph, value: ArrayLike | Tensor) -> tuple[Tensor, Tensor]:
    """(…, V, L): each label of each variable, given all the others. And the labels, (…, V)."""
    labels = _fill_in_clamps(graph._flat_labels("value", value, lowest=-1), graph._unary)
    energies = _precise_conditional_energies(labels, graph._unary, graph._factors)
    return (-energies).log_softmax(-1), labels.to(energies.device).expand(energies.shape[:-1])


def _fill_in_clamps(labels: Tensor, unary: Tensor) -> Tensor:
    allowed = unary < FORBIDDEN
    is_clamped = allowed.sum(-1) == 1
    return torch.where((labels < 0) & is_clamped, allowed.int().argmax(-1), labels)


def _precise_conditional_energies(
    labels: Tensor, unary: Tensor, factors: Sequence[Factors]
) -> Tensor:
    """In float64 where float32 would lose the differences. Refuses if float64 loses them too."""
    energies = _conditional_energies(labels, unary, factors)
    paid = _most_paid(energies)
    if unary.dtype == torch.float32 and paid > MOST_IN_FLOAT32:
        unary = in_float64(unary)
        energies = _conditional_energies(labels.to(unary.device), unary, factors)
        paid = _most_paid(energies)
    if paid > MOST_IN_FLOAT64:
        raise lost_precision(paid)
    return energies


def _conditional_energies(labels: Tensor, unary: Tensor, factors: Sequence[Factors]) -> Tensor:
    """(…, V, L): the energy of each label of each variable, with all the others held."""
    is_known = labels >= 0
    energies = _from_zero(unary).expand(*labels.shape, -1)
    for group, weights in map(_without_negative_weights, factors):
        tables = group.tables.dense()
        variables = group.variables.to(labels.device, torch.long)
        is_complete = is_known[..., variables].all(-1, keepdim=True)
        for position in range(group.arity):
            lines = _lines_along(position, tables, unary)
            chosen = lines[group.entries(labels, skip=position)] * is_complete
            if weights is not None:
                scales = weights[..., None].to(chosen.dtype)
                chosen = weighted(scales, chosen).clamp(max=FORBIDDEN)
            energies = energies.index_add(-2, variables[:, position], chosen)
    return energies


def _without_negative_weights(group: Factors) -> tuple[Factors, Tensor | None]:
    """Lines are shifted to a minimum of 0, which only a positive weight keeps."""
    if isinstance(group.tables, WeightedTables):
        group = Factors.trusted(group.variables, group.tables.without_signs(), group.index)
    return group.base_and_weights()


def _lines_along(position: int, tables: Tensor, unary: Tensor) -> Tensor:
    """(line, L): the tables as the variable at this position sees them, beside the unaries."""
    if unary.dtype == torch.float64:
        tables = in_float64(tables)
    lines = tables.movedim(1 + position, -1).flatten(0, -2)
    lines = _from_zero(lines).to(unary.dtype).to(unary.device)
    return pad(lines, (0, unary.shape[-1] - lines.shape[1]))


def _from_zero(lines: Tensor) -> Tensor:
    shifted, _ = lowered(lines, 1)
    return shifted.clamp(max=FORBIDDEN)


def _most_paid(energies: Tensor) -> float:
    """By the best label of a variable that has a choice."""
    if not energies.numel():
        return 0.0
    energies = energies.detach()
    paid = energies.amin(-1)
    most = float(paid.max())
    if most <= MOST_IN_FLOAT32:
        return most
    has_a_choice = (energies < FORBIDDEN / 2).sum(-1) > 1
    return float(paid.masked_fill(~has_a_choice, 0).max())
