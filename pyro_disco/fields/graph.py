"""The factor graph as a Pyro distribution."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_disco.fields import assembly
from pyro_disco.fields.factors import Factors
from pyro_disco.fields.grid import grid_dimensions, grid_factors
from pyro_disco.fields.magnitudes import lowered_graph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.fields.solvers import ais, minimize
from pyro_disco.fields.solvers.elimination_order import Plan
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.sampling import DEFAULT_SWEEPS, gibbs_draws, gibbs_marginals
from pyro_disco.fields.uai.reading import read_evidence, read_model
from pyro_disco.fields.uai.writing import write_files
from pyro_disco.runtime.checks import (
    as_integers,
    check_choice,
    check_count,
    check_range,
    new_rng,
    warn,
)
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.precision import float64_device
from pyro_disco.runtime.workers import SentToWorkers

_BYTES_PER_DRAWN_LABEL = 12  # an int64, and a few copies as bytes


class MapResult(NamedTuple):
    labels: Tensor
    energy: Tensor
    lower_bound: Tensor  # on the least energy; −inf when unknown


class Estimate(NamedTuple):
    value: Tensor
    stderr: Tensor


class FactorGraph(SentToWorkers, TorchDistribution):
    """A distribution over int64 labels: p(y) ∝ exp(−Σᵢ unary[i, yᵢ] − Σ_F table_F[y_F]).

    :param energies: (*batch, V, L) unaries. ``+inf`` forbids a label.
    :param logits: the same with the opposite sign, as a network gives them. Pass one of the two.
    :param factors: groups of :class:`Factors`.
    :param label_counts: (V,), for variables that have fewer than L labels.
    :param num_sweeps: the Gibbs sweeps per chain where exact inference is over its budget. Setting it
        accepts that approximation, which otherwise draws a warning.

    >>> agree = Factors([[0, 1], [1, 2]], energies=[[0.0, 2.0], [2.0, 0.0]])
    >>> graph = FactorGraph(energies=torch.zeros(3, 2), factors=[agree])
    >>> graph.clamp([1, -1, -1]).marginals()[:, 1]
    tensor([1.0000, 0.8808, 0.7900])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    holds_a_model = False

    def __init__(
        self,
        *,
        energies: Any = None,
        logits: Any = None,
        factors: Iterable[Factors] = (),
        label_counts: Any = None,
        num_sweeps: int | None = None,
    ) -> None:
        unary = assembly.read_unaries(energies, logits, event_dim=1)
        counts = assembly.read_label_counts(label_counts, unary)
        groups = assembly.read_factors(factors, unary, counts)
        if label_counts is not None:
            unary = assembly.forbid_missing_labels(unary, counts)
        self._assemble(unary, groups, counts, unary.shape[-2:-1], num_sweeps)

    @classmethod
    def grid(
        cls,
        *,
        energies: Any = None,
        logits: Any = None,
        pair_energies: Mapping[Any, Any],
        num_sweeps: int | None = None,
    ) -> "FactorGraph":
        """A graph over an image or a volume, with unaries of shape (*batch, H, W, L) or (*batch, D, H, W, L).

        :param pair_energies: for each offset, such as (row, column), a table whose entry [a, b] has label a
            at pixel p and b at p + offset; or (tables, index_image), where index_image (*batch, H, W) is read
            at p. Factors that would stick out of the grid are dropped.

        >>> potts = 1 - torch.eye(3)
        >>> FactorGraph.grid(logits=torch.zeros(5, 4, 4, 3), pair_energies={(0, 1): potts, (1, 0): potts})
        FactorGraph(batch_shape=(5,), event_shape=(4, 4), num_labels=3, num_factors=24)
        """
        event_dim = grid_dimensions(pair_energies)
        unary = assembly.read_unaries(energies, logits, event_dim)
        shape, num_labels = unary.shape[-1 - event_dim : -1], unary.shape[-1]
        groups = [grid_factors(shape, num_labels, *entry) for entry in pair_energies.items()]
        return cls._from_checked(unary.flatten(-1 - event_dim, -2), groups, shape, num_sweeps)

    @classmethod
    def from_uai(
        cls, path: str | PathLike[str], evidence: str | PathLike[str] | None = None
    ) -> "FactorGraph":
        """Read a MARKOV or BAYES file, and clamp the variables of an evidence file.

        Either may be compressed with gzip, bzip2 or xz. A model named .LG holds logarithms.
        """
        unary, factors, counts = read_model(path)
        graph = cls.__new__(cls)  # the constructor would check and copy everything again
        graph._assemble(unary, factors, counts, unary.shape[:1], None)
        return graph if evidence is None else graph.clamp(read_evidence(evidence, counts))

    @classmethod
    def _from_checked(
        cls,
        unary: Tensor,
        groups: Sequence[Factors],
        event_shape: Sequence[int],
        num_sweeps: int | None,
    ) -> "FactorGraph":
        graph = cls.__new__(cls)
        graph._assemble(
            unary, groups, assembly.read_label_counts(None, unary), event_shape, num_sweeps
        )
        return graph

    def _assemble(
        self,
        unary: Tensor,
        groups: Sequence[Factors],
        label_counts: np.ndarray,
        event_shape: Sequence[int],
        num_sweeps: int | None,
    ) -> None:
        batch_shape = assembly.broadcast_batches(unary, list(groups))
        if not batch_shape.numel():
            unary, groups = assembly.stand_in_for_empty(unary), ()
        unary = assembly.fold_into_unaries(unary, [group for group in groups if group.arity == 1])
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)
        assembly.check_some_label_is_allowed(
            unary, self.event_shape, "its unaries forbid all. Allow one."
        )
        self._unary, self._label_counts = unary, label_counts
        self._factors = tuple(group for group in groups if group.arity > 1 and len(group.variables))
        self._num_sweeps = None if num_sweeps is None else check_count("num_sweeps", num_sweeps)
        self._plans: dict[bytes, Plan | None] = {}

    @property
    def num_labels(self) -> int:
        return self._unary.shape[-1]

    @property
    def support(self) -> Any:
        return constraints.independent(
            constraints.integer_interval(0, self.num_labels - 1), self.event_dim
        )

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FactorGraph":
        graph = copy.copy(self)
        graph._batch_shape = (
            torch.empty(self.batch_shape, device="meta").expand(tuple(batch_shape)).shape
        )
        return graph

    def clamp(self, given: Any) -> "FactorGraph":
        """The distribution given some labels, with the same event shape. −1 leaves a variable free."""
        labels = self._flat_labels("given", given, lowest=-1)[..., None]
        others = (labels >= 0) & (labels != torch.arange(self.num_labels, device=labels.device))
        graph = self.expand(labels.shape[:-2])
        if not graph.batch_shape.numel():
            return graph
        graph._unary = torch.where(others, torch.inf, self._unary)
        cause = "given sets it to a label that the graph forbids. Change it, or free it with -1."
        assembly.check_some_label_is_allowed(graph._unary, self.event_shape, cause)
        return graph

    def energy(self, value: Any) -> Tensor:
        """The energy of labellings (…, *batch, *event). It is differentiable in the unaries and tables."""
        return self._beside_unaries(self._energy(value))

    def log_prob(self, value: Any) -> Tensor:
        """The exact, normalised log probability. Past the budget of exact inference it raises."""
        alternatives = (
            "To train on it, observe graph.pseudolikelihood(); to compare labellings, use energy()."
        )
        labels = self._flat_labels("value", value)
        potentials = self._potentials()
        exact = Exact.required(potentials, self._plans, "log_prob", alternatives)
        unary, factors = self._unary, self._factors
        if potentials.has_large_energies:
            unary, factors = lowered_graph(unary, factors)
        energy = _energy_of(labels, unary, factors)
        log_partition = exact.log_partition_without_constants().reshape(self._distinct_shape())
        return self._beside_unaries(-energy - log_partition.to(energy.device))

    def pseudolikelihood(self) -> Pseudolikelihood:
        """A stand-in for training at any size, whose ``log_prob`` is Σᵢ ln p(yᵢ | y₋ᵢ). −1 is unknown."""
        return Pseudolikelihood(self)

    def log_partition(self) -> Tensor:
        """ln Σ exp(−energy), exact and differentiable. Past the budget of exact inference it raises."""
        exact = Exact.required(
            self._potentials(), self._plans, "log_partition", "Use estimate_log_partition()."
        )
        return self._unflatten(exact.log_partition())

    def estimate_log_partition(
        self, *, num_chains: int | None = None, num_sweeps: int = 5000
    ) -> Estimate:
        """ln Σ exp(−energy) by annealed importance sampling, as a ``value`` and its ``stderr``.

        It warns when a few chains carry all the weight, for then both tend to be too low.

        :param num_chains: by default from 64 to 2,048, more for smaller graphs.
        """
        potentials = self._potentials()
        num_chains = (
            ais.default_chains(potentials)
            if num_chains is None
            else check_count("num_chains", num_chains, 2)
        )
        estimate = ais.estimate_log_partition(
            potentials, num_chains, check_count("num_sweeps", num_sweeps), new_rng()
        )
        return Estimate(*map(self._unflatten, estimate))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Independent draws: exact within the budget, and past it the ends of annealed Gibbs chains."""
        shape = torch.Size(sample_shape) + self.batch_shape
        check_fits(
            _BYTES_PER_DRAWN_LABEL * (shape + self.event_shape).numel(),
            "The draws",
            "Draw fewer at a time, or use marginals().",
        )
        potentials, rng = self._potentials(), new_rng()
        num_draws = shape.numel() // potentials.num_graphs
        draws = np.empty((*shape, potentials.num_variables), np.int64)
        if num_draws:
            if exact := Exact.within_budget(potentials, self._plans):
                labels = exact.sample(num_draws, rng)
            else:
                labels = gibbs_draws(potentials, num_draws, self._fallback_sweeps(), rng)
            # The labels come as (draw, distinct graph, variable), where copies of a graph count as draws.
            sizes = enumerate(self._distinct_shape(), -1 - len(self._distinct_shape()))
            distinct_axes = [axis for axis, size in sizes if size > 1]
            by_draw = np.moveaxis(draws, distinct_axes, range(-1 - len(distinct_axes), -1))
            by_draw[...] = labels.reshape(by_draw.shape)
        return torch.from_numpy(draws).reshape(shape + self.event_shape).to(self._unary.device)

    def marginals(
        self, method: str = "auto", *, num_chains: int = 8, num_sweeps: int | None = None
    ) -> Tensor:
        """(*batch, *event, L): the probability of each label at each variable.

        :param method: ``"exact"``, which is differentiable; ``"gibbs"``, which counts labels as the chains
            run and keeps no draws; or ``"auto"``, exact within the budget.
        :param num_sweeps: of each Gibbs chain, burn-in included.
        """
        check_choice("method", method, ("auto", "exact", "gibbs"))
        _check_effort(num_chains, num_sweeps)
        potentials, shape = self._potentials(), (*self.event_shape, self.num_labels)
        if exact := self._exact_for(
            method, potentials, 'marginals("exact")', 'Use marginals("gibbs").'
        ):
            return self._unflatten(exact.marginals(), shape)
        num_sweeps = num_sweeps or self._fallback_sweeps(accepted=method == "gibbs")
        return self._unflatten(
            gibbs_marginals(potentials, num_chains, num_sweeps, new_rng()), shape
        )

    def map(
        self, method: str = "auto", *, num_chains: int = 1, num_sweeps: int | None = None
    ) -> MapResult:
        """The best ``labels`` found, their ``energy``, and a ``lower_bound`` on the least energy (−inf if unknown).

        :param method: ``"exact"``; ``"trws"``, for pairwise graphs; ``"anneal"``, which has no bound; or
            ``"auto"``, exact within the budget and else the better of the other two.
        :param num_chains: of annealing, whose best end is returned.
        :param num_sweeps: of annealing; for ``"trws"``, the most iterations.
        """
        check_choice("method", method, ("auto", "exact", "trws", "anneal"))
        _check_effort(num_chains, num_sweeps)
        potentials = self._potentials()
        if exact := self._exact_for(
            method, potentials, 'map("exact")', 'Use map("trws") or map("anneal").'
        ):
            best = minimize.by_elimination(potentials, exact)
        elif method == "trws":
            search = partial(minimize.by_message_passing, max_iterations=num_sweeps, rng=new_rng())
            best = minimize.in_plain_units(search, potentials)
        else:
            means = minimize.by_annealing if method == "anneal" else minimize.by_any_means
            search = partial(means, num_chains=num_chains, num_sweeps=num_sweeps, rng=new_rng())
            best = minimize.in_plain_units(search, potentials)
        labels = self._unflatten(best.labels, self.event_shape, torch.long)
        return MapResult(labels, self._unflatten(best.energies), self._unflatten(best.bounds))

    def to_uai(
        self, path: str | PathLike[str], evidence: str | PathLike[str] | None = None
    ) -> None:
        """Write a MARKOV file, of logarithms if named .LG, compressed if named .gz, .bz2 or .xz.

        A grid's pixels are numbered row by row.
        Clamps are written into the model as zeros. ``evidence`` names a second file that lists them too.
        """
        if self.batch_shape.numel() != 1:
            raise ValueError(
                f"A UAI file holds one graph, not a batch of {tuple(self.batch_shape)}. Write each apart."
            )
        write_files(path, evidence, self._potentials())

    def __repr__(self) -> str:
        return (
            f"FactorGraph(batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}, "
            f"num_labels={self.num_labels}, num_factors={sum(len(group.variables) for group in self._factors)})"
        )

    def _energy(self, value: Any) -> Tensor:
        return _energy_of(self._flat_labels("value", value), self._unary, self._factors)

    def _beside_unaries(self, values: Tensor) -> Tensor:
        return values.to(self._unary.dtype).to(self._unary.device)

    def _flat_labels(self, name: str, value: Any, lowest: int = 0) -> Tensor:
        """Checked labels of shape (…, *batch, V)."""
        labels = as_integers(name, value).to(self._unary.device)
        leading = labels.shape[: max(labels.dim() - self.event_dim, 0)]
        sizes = zip(reversed(leading), reversed(self.batch_shape), strict=False)
        if labels.shape[len(leading) :] != self.event_shape or any(
            1 != a != b != 1 for a, b in sizes
        ):
            raise ValueError(
                f"{name} has shape {tuple(labels.shape)}. Pass one label per variable, in a shape that ends "
                f"with the event shape {tuple(self.event_shape)} and broadcasts with the batch shape "
                f"{tuple(self.batch_shape)}."
            )
        unknown = (
            "-1 marks an unknown label."
            if lowest < 0
            else "Only clamp() and pseudolikelihood() take -1."
        )
        check_range(
            name, labels, lowest, self.num_labels - 1, f"Number the labels from 0. {unknown}"
        )
        return labels.flatten(-self.event_dim).expand(
            *np.broadcast_shapes(leading, self.batch_shape), -1
        )

    def _distinct_shape(self) -> torch.Size:
        """The batch shape without the copies that ``expand`` adds."""
        return assembly.broadcast_batches(self._unary, self._factors)

    def _potentials(self, with_copies: bool = False) -> Potentials:
        """Built anew for each call, because an optimiser may have changed the tensors in place."""
        shape = self.batch_shape if with_copies else self._distinct_shape()
        return assembly.flatten_batch(self._unary, self._factors, self._label_counts, shape)

    def _unflatten(
        self, values: Any, shape: Sequence[int] = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        """Per-graph results (B, …) as a tensor (*batch, *shape) beside the unaries."""
        tensor = torch.as_tensor(values).to(dtype or self._unary.dtype).to(self._unary.device)
        return (
            tensor.reshape((*self._distinct_shape(), *shape))
            .expand((*self.batch_shape, *shape))
            .contiguous()
        )

    def _exact_for(
        self, method: str, potentials: Potentials, what: str, alternatives: str
    ) -> Exact | None:
        if method == "exact":
            return Exact.required(potentials, self._plans, what, alternatives)
        return Exact.within_budget(potentials, self._plans) if method == "auto" else None

    def _fallback_sweeps(self, accepted: bool = False) -> int:
        if self._num_sweeps is None and not accepted:
            warn(
                f"This graph is too large for exact inference, so annealed Gibbs chains of {DEFAULT_SWEEPS} sweeps "
                "stand in. Build it with num_sweeps= to accept that, or run MCMC and check it with diagnose()."
            )
            self._num_sweeps = DEFAULT_SWEEPS
        return self._num_sweeps or DEFAULT_SWEEPS


def _energy_of(labels: Tensor, unary: Tensor, factors: Sequence[Factors]) -> Tensor:
    """In float64, so on the CPU if the labels' device has none."""
    labels = labels.to(float64_device(labels.device))
    chosen = unary.to(labels.device).expand(*labels.shape, -1).gather(-1, labels[..., None])
    total = chosen.sum((-1, -2), dtype=torch.float64)
    for group in factors:
        chosen = group.energies.to(labels.device).flatten()[group.entries(labels)]
        total = total + chosen.sum(-1, dtype=torch.float64)
    return total


def _check_effort(num_chains: int, num_sweeps: int | None) -> None:
    check_count("num_chains", num_chains)
    if num_sweeps is not None:
        check_count("num_sweeps", num_sweeps)
