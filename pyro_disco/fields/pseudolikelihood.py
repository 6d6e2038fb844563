"""The product of each variable's conditional probability given all the others."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, MOST_IN_FLOAT64, lost_precision, lowered
from pyro_disco.runtime.precision import in_float64

if TYPE_CHECKING:
    from pyro_disco.fields.graph import FactorGraph


class Pseudolikelihood(TorchDistribution):
    """``log_prob(y)`` is Σᵢ ln p(yᵢ | y₋ᵢ): a training objective, not a density. Draws come from the graph.

    A label of −1 is unknown, unless the graph clamps it. It has no term, and its factors are left out of its
    neighbours' terms.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, graph: "FactorGraph") -> None:
        self.graph = graph
        super().__init__(graph.batch_shape, graph.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(
            constraints.integer_interval(-1, self.graph.num_labels - 1), self.event_dim
        )

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Pseudolikelihood":
        return Pseudolikelihood(self.graph.expand(batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.graph.sample(sample_shape)

    def log_prob(self, value: Any) -> Tensor:
        labels, unary = self.graph._flat_labels("value", value, lowest=-1), self.graph._unary
        allowed = unary < FORBIDDEN
        labels = torch.where(
            (labels < 0) & (allowed.sum(-1) == 1), allowed.int().argmax(-1), labels
        )
        known = labels >= 0
        energies = self._conditional_energies(unary, labels, known)
        if unary.dtype == torch.float32 and _most_paid(energies) > MOST_IN_FLOAT32:
            unary = in_float64(unary)
            labels, known = labels.to(unary.device), known.to(unary.device)
            energies = self._conditional_energies(unary, labels, known)
        if unary.dtype == torch.float64 and (paid := _most_paid(energies)) > MOST_IN_FLOAT64:
            raise lost_precision(paid)
        own = labels.clamp(min=0)[..., None]
        terms = (-energies).log_softmax(-1).gather(-1, own)
        terms = terms.masked_fill(energies.gather(-1, own) >= FORBIDDEN / 2, -torch.inf)
        return self.graph._beside_unaries(terms.squeeze(-1).masked_fill(~known, 0).sum(-1))

    def _conditional_energies(self, unary: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        """(…, V, L): the energy of each label of each variable, with all the others held."""
        num_labels = self.graph.num_labels
        energies = lowered(unary, 1)[0].clamp(max=FORBIDDEN).expand(*labels.shape, num_labels)
        for group in self.graph._factors:
            variables = group.variables.to(labels.device, torch.long)
            complete = known[..., variables].all(-1, keepdim=True)
            for position in range(group.arity):
                lines = (
                    _in_wider_type(group.energies, energies)
                    .movedim(1 + position, -1)
                    .flatten(0, -2)
                )
                lines = (
                    lowered(lines, 1)[0].clamp(max=FORBIDDEN).to(energies.dtype).to(energies.device)
                )
                lines = pad(lines, (0, num_labels - lines.shape[1]))
                chosen = lines[group.entries(labels, skip=position)] * complete
                energies = energies.index_add(-2, variables[:, position], chosen)
        return energies


def _in_wider_type(tables: Tensor, energies: Tensor) -> Tensor:
    return in_float64(tables) if energies.dtype == torch.float64 else tables


def _most_paid(energies: Tensor) -> float:
    """By the best label of a variable that has a choice."""
    if not energies.numel():
        return 0.0
    energies = energies.detach()
    paid = energies.amin(-1)
    if float(paid.max()) <= MOST_IN_FLOAT32:
        return float(paid.max())
    has_a_choice = (energies < FORBIDDEN / 2).sum(-1) > 1
    return float(paid.masked_fill(~has_a_choice, 0).max())
