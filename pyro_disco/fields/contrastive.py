"""Contrastive divergence (Hinton 2002): the likelihood's gradient, from short chains."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_disco.fields.chains.schedules import burn_in
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.pyro_internals import is_in_pyros_potential
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.pickling import PicklesAsTensors

NO_DENSITY = (
    "contrastive() gives a gradient for training, and no density for MCMC. Use the graph itself "
    "under Gibbs, which finds the true posterior of its parameters at any size."
)


class Graph(Protocol):
    """What the contrast reads of a ``FactorGraph``."""

    @property
    def batch_shape(self) -> torch.Size: ...

    @property
    def event_shape(self) -> torch.Size: ...

    @property
    def num_labels(self) -> int: ...

    def expand(self, batch_shape: Sequence[int]) -> Self: ...

    def clamp(self, given: Tensor) -> Self: ...

    def sample(self, sample_shape: Sequence[int]) -> Tensor: ...

    def _energy(self, value: Tensor) -> Tensor: ...

    def _potentials(self, with_copies: bool) -> Potentials: ...

    def _flat_labels(self, name: str, value: ArrayLike | Tensor, lowest: int) -> Tensor: ...

    def _beside_unaries(self, values: Tensor) -> Tensor: ...


class Contrastive(PicklesAsTensors, TorchDistribution):
    """``log_prob(y)`` is the energy of a short chain's end, minus that of y, where it started.

    It is random, and nears 0 as training succeeds. Draws come from the graph. A label of −1 is
    unknown, and is first drawn given the others.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, graph: Graph, num_sweeps: int) -> None:
        if is_in_pyros_potential():
            raise ValueError(NO_DENSITY)
        self.graph = graph
        self.num_sweeps = num_sweeps
        super().__init__(graph.batch_shape, graph.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        labels = constraints.integer_interval(-1, self.graph.num_labels - 1)
        return constraints.independent(labels, self.event_dim)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Contrastive":
        return Contrastive(self.graph.expand(batch_shape), self.num_sweeps)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.graph.sample(sample_shape)

    def log_prob(self, value: ArrayLike | Tensor) -> Tensor:
        flat = self.graph._flat_labels("value", value, lowest=-1)
        graph = self.graph.expand(flat.shape[:-1])
        labels = flat.reshape(graph.batch_shape + graph.event_shape)
        if not labels.numel():
            return graph._beside_unaries(graph._energy(labels))

        at_one = np.ones(self.num_sweeps)
        if (labels < 0).any():
            cooled = np.append(burn_in(self.num_sweeps // 2), at_one)
            labels = _end_of_chain(graph.clamp(labels), None, cooled).to(labels).view(labels.shape)
        energy = graph._energy(labels)
        if not energy.isfinite().all():
            raise ValueError(
                "value holds labels that the graph forbids, so no chain can start from them. Mark "
                "them as unknown with -1, or make the +inf energies finite."
            )
        drawn = _end_of_chain(graph, labels, at_one).to(labels).view(labels.shape)
        return graph._beside_unaries(graph._energy(drawn) - energy)


def _end_of_chain(graph: Graph, start: Tensor | None, temperatures: np.ndarray) -> Tensor:
    potentials = graph._potentials(with_copies=True)
    labels = None
    if start is not None:
        labels = start.byte().reshape(1, *potentials.fixed.shape).numpy(force=True)
    chains = start_chains(potentials, 1, new_rng(), labels)
    chains.mix(temperatures)
    return torch.from_numpy(np.array(chains.labels, order="C"))
