"""The factor graph as a Pyro distribution. Its solvers are listed in ``solvers/methods.py``."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from scipy import sparse
from torch import Tensor

from pyro_disco.fields import arguments, batches, potts
from pyro_disco.fields.contrastive import Contrastive
from pyro_disco.fields.energy import energy_of
from pyro_disco.fields.factors import Factors
from pyro_disco.fields.folding import fold_into_unaries
from pyro_disco.fields.grid import PairEnergies, PairWeights, grid_dimensions, grid_groups
from pyro_disco.fields.magnitudes import lowered_graph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.fields.solvers import methods
from pyro_disco.fields.solvers.elimination_order import Plans
from pyro_disco.fields.solvers.sampling import DEFAULT_SWEEPS
from pyro_disco.fields.support import Labellings
from pyro_disco.fields.uai.reading import read_evidence, read_model
from pyro_disco.fields.uai.writing import write_files
from pyro_disco.runtime.checks import as_integers, check_count, new_rng, warn
from pyro_disco.runtime.files import FilePath
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.pickling import PicklesAsTensors
from pyro_disco.runtime.workers import SentToWorkers

_BYTES_PER_DRAWN_LABEL = 12  # an int64, and a few copies as bytes


class MapResult(NamedTuple):
    labels: Tensor
    energy: Tensor
    lower_bound: Tensor  # on the least energy; −inf when unknown


class Estimate(NamedTuple):
    value: Tensor
    stderr: Tensor


class FactorGraph(SentToWorkers, PicklesAsTensors, TorchDistribution):
    """A distribution over int64 labels: p(y) ∝ exp(−Σᵢ unary[i, yᵢ] − Σ_F table_F[y_F]).

    :param energies: (*batch, V, L) unaries. ``+inf`` forbids a label.
    :param logits: the same with the opposite sign, as a network gives them. Pass one of the two.
    :param factors: groups of :class:`Factors`.
    :param label_counts: (V,), for variables that have fewer than L labels.
    :param num_sweeps: the Gibbs sweeps per chain where exact inference is over its budget. Setting
        it accepts that approximation, which otherwise draws a warning.

    >>> agree = Factors([[0, 1], [1, 2]], energies=[[0.0, 2.0], [2.0, 0.0]])
    >>> graph = FactorGraph(energies=torch.zeros(3, 2), factors=[agree])
    >>> graph.clamp([1, -1, -1]).marginals()[:, 1]
    tensor([1.0000, 0.8808, 0.7900])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    holds_a_model = False

    _has_warned = False  # that chains stand in for exact inference

    def __init__(
        self,
        *,
        energies: ArrayLike | Tensor | None = None,
        logits: ArrayLike | Tensor | None = None,
        factors: Iterable[Factors] = (),
        label_counts: ArrayLike | Tensor | None = None,
        num_sweeps: int | None = None,
    ) -> None:
        unary = arguments.read_unaries(energies, logits, event_dim=1)
        counts = arguments.read_label_counts(label_counts, unary)
        groups = arguments.read_factors(factors, unary, counts)
        if label_counts is not None:
            unary = arguments.forbid_missing_labels(unary, counts)
        self._assemble(unary, groups, counts, unary.shape[-2:-1], num_sweeps)

    @classmethod
    def grid(
        cls,
        *,
        energies: ArrayLike | Tensor | None = None,
        logits: ArrayLike | Tensor | None = None,
        pair_energies: PairEnergies,
        pair_weights: PairWeights | None = None,
        num_sweeps: int | None = None,
    ) -> "FactorGraph":
        """A graph over an image or a volume.

        :param energies: (*batch, H, W, L) or (*batch, D, H, W, L) unaries.
        :param logits: the same with the opposite sign. Pass one of the two.
        :param pair_energies: for each offset, such as (row, column), a table (*batch, L, L) whose
            entry [a, b] has label a at pixel p and b at p + offset; or a pair of tables (T, L, L)
            and an index image (*batch, H, W), which is read at p. Factors that would stick out of
            the grid are dropped.
        :param pair_weights: for any of those offsets, an image (*batch, H, W) whose value at p
            multiplies that factor's table. It may leave out the pixels that have no such factor,
            as ``diff`` does.
        :param num_sweeps: the Gibbs sweeps per chain where exact inference is over its budget.

        >>> potts = 1 - torch.eye(3)
        >>> neighbours = {(0, 1): potts, (1, 0): potts}
        >>> FactorGraph.grid(logits=torch.zeros(5, 4, 4, 3), pair_energies=neighbours)
        FactorGraph(batch_shape=(5,), event_shape=(4, 4), num_labels=3, num_factors=24)
        """
        event_dim = grid_dimensions(pair_energies)
        unary = arguments.read_unaries(energies, logits, event_dim)
        shape = unary.shape[-1 - event_dim : -1]
        groups = grid_groups(shape, unary.shape[-1], pair_energies, pair_weights)
        return cls._from_checked(unary.flatten(-1 - event_dim, -2), groups, shape, num_sweeps)

    @classmethod
    def potts(
        cls,
        coupling: ArrayLike | Tensor,
        *,
        energies: ArrayLike | Tensor | None = None,
        logits: ArrayLike | Tensor | None = None,
        edges: ArrayLike | Tensor | sparse.sparray | None = None,
        weights: ArrayLike | Tensor | PairWeights | None = None,
        num_sweeps: int | None = None,
    ) -> "FactorGraph":
        """The Potts model: p(y) ∝ exp(Σᵢ logits[i, yᵢ] + coupling·Σ_(i,j) weightᵢⱼ·[yᵢ = yⱼ]).

        :param coupling: a number, or (*batch). If it is positive, neighbours tend to agree.
        :param energies: (*batch, H, W, L) unaries; with ``edges``, (*batch, V, L).
        :param logits: the same with the opposite sign. Pass one of the two.
        :param edges: (E, 2) pairs of neighbours, or a (V, V) matrix, sparse or not, whose entries
            are weights. A pair that is given in both directions counts once. By default, each
            pixel of a grid has four neighbours.
        :param weights: (*batch, E), one for each of the pairs. On a grid, {offset: number or
            image} as in :meth:`grid`, and these offsets are then the neighbours.
        :param num_sweeps: the Gibbs sweeps per chain where exact inference is over its budget.

        >>> chain = FactorGraph.potts(2.0, logits=torch.zeros(3, 2), edges=[[0, 1], [1, 2]])
        >>> chain.clamp([1, -1, -1]).marginals()[:, 1]
        tensor([1.0000, 0.8808, 0.7900])
        """
        event_dim = 1 if edges is not None else potts.grid_dimensions_of(weights)
        advice = "" if edges is not None else " If they are no grid, pass edges."
        unary = arguments.read_unaries(energies, logits, event_dim, advice)
        shape = unary.shape[-1 - event_dim : -1]
        groups = potts.potts_groups(coupling, unary, shape, edges, weights)
        return cls._from_checked(unary.flatten(-1 - event_dim, -2), groups, shape, num_sweeps)

    @classmethod
    def from_uai(
        cls, path: FilePath, evidence: FilePath | None = None, *, check_sums: bool = True
    ) -> "FactorGraph":
        """Read a graph from UAI files, which may be compressed with gzip, bzip2 or xz.

        :param path: a MARKOV or BAYES file. One named .LG holds logarithms.
        :param evidence: a file of observed labels, to clamp.
        :param check_sums: False takes BAYES tables as they stand, though they do not sum to 1.
        """
        unary, factors, counts = read_model(path, check_sums)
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
        counts = arguments.read_label_counts(None, unary)
        graph = cls.__new__(cls)
        graph._assemble(unary, groups, counts, event_shape, num_sweeps)
        return graph

    def _assemble(
        self,
        unary: Tensor,
        groups: Sequence[Factors],
        label_counts: np.ndarray,
        event_shape: Sequence[int],
        num_sweeps: int | None,
    ) -> None:
        batch_shape = batches.broadcast_batches(unary, groups)
        if not batch_shape.numel():
            unary = batches.stand_in_for_empty(unary)
            groups = ()
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)
        self._unary = fold_into_unaries(unary, groups)
        cause = "its unaries forbid all. Allow one."
        arguments.check_some_label_is_allowed(self._unary, self.event_shape, cause)
        self._label_counts = label_counts
        self._factors = tuple(group for group in groups if group.arity > 1 and len(group.variables))
        self._num_sweeps = None if num_sweeps is None else check_count("num_sweeps", num_sweeps)
        self._plans: Plans = {}

    @property
    def num_labels(self) -> int:
        """L, the most labels that a variable has."""
        return self._unary.shape[-1]

    @property
    def support(self) -> Any:
        """Labellings of the event shape, with integers from 0 to L − 1."""
        return Labellings(self.num_labels, self.event_dim)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "FactorGraph":
        """The same graphs in a larger batch. No tensor is copied.

        :param batch_shape: a shape to which the present batch shape broadcasts.
        :param _instance: part of torch's signature, and ignored.
        """
        graph = copy.copy(self)
        batch = torch.empty(self.batch_shape, device="meta")
        graph._batch_shape = batch.expand(tuple(batch_shape)).shape
        return graph

    def clamp(self, given: ArrayLike | Tensor) -> "FactorGraph":
        """The distribution given some labels, with the same event shape.

        :param given: (…, *batch, *event) labels, with −1 where a variable stays free.
        """
        labels = self._flat_labels("given", given, lowest=-1)[..., None]
        graph = self.expand(labels.shape[:-2])
        if not graph.batch_shape.numel():
            return graph
        every_label = torch.arange(self.num_labels, device=labels.device)
        is_ruled_out = (labels >= 0) & (labels != every_label)
        graph._unary = torch.where(is_ruled_out, torch.inf, self._unary)
        cause = "given sets it to a label that the graph forbids. Change it, or free it with -1."
        arguments.check_some_label_is_allowed(graph._unary, self.event_shape, cause)
        return graph

    def energy(self, value: ArrayLike | Tensor) -> Tensor:
        """(…, *batch): the energy, which is differentiable in the unaries and tables.

        :param value: (…, *batch, *event) labels.
        """
        return self._beside_unaries(self._energy(value))

    def log_prob(self, value: ArrayLike | Tensor) -> Tensor:
        """(…, *batch): the exact, normalised log probability. Past the exact budget it raises.

        :param value: (…, *batch, *event) labels.
        """
        labels = self._flat_labels("value", value)
        potentials = self._potentials()
        unary, factors = self._unary, self._factors
        if potentials.has_large_energies:  # a constant would swamp the difference below
            unary, factors = lowered_graph(unary, factors)
            potentials, _ = potentials.without_constants()
        log_partition = self._solve(
            "log_partition", potentials=potentials, refusal=methods.NO_LOG_PROB
        )
        energy = energy_of(labels, unary, factors)
        log_partition = log_partition.reshape(self._distinct_shape()).to(energy.device)
        return self._beside_unaries(-energy - log_partition)

    def pseudolikelihood(self) -> Pseudolikelihood:
        """A stand-in for training at any size: ``log_prob`` is Σᵢ ln p(yᵢ | y₋ᵢ). −1 is unknown."""
        return Pseudolikelihood(self)

    def contrastive(self, num_sweeps: int = 20) -> Contrastive:
        """A stand-in for training at any size, whose gradient is nearly the likelihood's.

        Its ``log_prob(y)`` is the energy where a chain from y ends, minus that of y. −1 is unknown.

        :param num_sweeps: of that chain. More cost more time, and leave less bias.
        """
        return Contrastive(self, check_count("num_sweeps", num_sweeps))

    def log_partition(self) -> Tensor:
        """(*batch): ln Σ exp(−energy), exact and differentiable. Past the budget it raises."""
        return self._unflatten(self._solve("log_partition"))

    def estimate_log_partition(
        self, *, num_chains: int | None = None, num_sweeps: int = 5000
    ) -> Estimate:
        """ln Σ exp(−energy) by annealed importance sampling: a ``value`` and its ``stderr``.

        Both are (*batch). It raises if a few chains carry all the weight, for then both would be
        too low.

        :param num_chains: by default from 64 to 2,048, more for smaller graphs.
        :param num_sweeps: of each chain, one at each temperature.
        """
        if num_chains is not None:
            num_chains = check_count("num_chains", num_chains, 2)
        num_sweeps = check_count("num_sweeps", num_sweeps)
        value, stderr = self._solve(
            "estimate_log_partition", num_chains=num_chains, num_sweeps=num_sweeps
        )
        return Estimate(self._unflatten(value), self._unflatten(stderr))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Independent draws: exact within the budget, and else the ends of annealed Gibbs chains.

        :param sample_shape: the leading axes of the result, (*sample_shape, *batch, *event).
        """
        shape = torch.Size(sample_shape) + self.batch_shape
        num_bytes = _BYTES_PER_DRAWN_LABEL * shape.numel() * self.event_shape.numel()
        check_fits(num_bytes, "The draws", "Draw fewer at a time, or use marginals().")
        potentials = self._potentials()
        rng = new_rng()
        num_draws = shape.numel() // potentials.num_graphs
        draws = np.empty((*shape, potentials.num_variables), np.int64)
        if num_draws:
            labels = self._solve("sample", potentials=potentials, num_draws=num_draws, rng=rng)
            batches.place_draws(labels, self._distinct_shape(), draws)
        return torch.from_numpy(draws).reshape(shape + self.event_shape).to(self._unary.device)

    def marginals(
        self, method: str = "auto", *, num_chains: int = 8, num_sweeps: int | None = None
    ) -> Tensor:
        """(*batch, *event, L): the probability of each label at each variable.

        :param method: ``"exact"``, which is differentiable; ``"gibbs"``, which counts labels as
            the chains run and keeps no draws; or ``"auto"``, exact within the budget.
        :param num_chains: the Gibbs chains on each graph.
        :param num_sweeps: of each Gibbs chain, burn-in included. By default the graph's, or 200.
        """
        arguments.check_effort(num_chains, num_sweeps)
        marginals = self._solve("marginals", method, num_chains=num_chains, num_sweeps=num_sweeps)
        return self._unflatten(marginals, (*self.event_shape, self.num_labels))

    def map(
        self, method: str = "auto", *, num_chains: int = 1, num_sweeps: int | None = None
    ) -> MapResult:
        """The best ``labels`` found, their ``energy``, and a ``lower_bound`` on the least energy.

        The labels are (*batch, *event), and the others (*batch). An unknown bound is −inf.

        :param method: ``"exact"``; ``"trws"``, for pairwise graphs; ``"anneal"``, which has no
            bound; or ``"auto"``, exact within the budget and else the better of the other two.
        :param num_chains: of annealing, whose best end is returned.
        :param num_sweeps: of annealing; for ``"trws"``, the most iterations.
        """
        arguments.check_effort(num_chains, num_sweeps)
        best = self._solve("map", method, num_chains=num_chains, num_sweeps=num_sweeps)
        labels = self._unflatten(best.labels, self.event_shape, torch.long)
        return MapResult(labels, self._unflatten(best.energies), self._unflatten(best.bounds))

    def to_uai(self, path: FilePath, evidence: FilePath | None = None) -> None:
        """Write a MARKOV file. A grid's pixels are numbered row by row, and clamps become zeros.

        :param path: it holds logarithms if named .LG, and is compressed if named .gz, .bz2 or .xz.
        :param evidence: a second file, to list the clamps in too.
        """
        if self.batch_shape.numel() != 1:
            raise ValueError(
                f"A UAI file holds one graph, not a batch of {tuple(self.batch_shape)}. Write each "
                "apart."
            )
        write_files(path, evidence, self._potentials())

    def __repr__(self) -> str:
        num_factors = sum(len(group.variables) for group in self._factors)
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"FactorGraph({shapes}, num_labels={self.num_labels}, num_factors={num_factors})"

    def _solve(
        self,
        task: str,
        name: str = "auto",
        *,
        potentials: Potentials | None = None,
        refusal: str | None = None,
        **options: object,
    ) -> Any:
        """The flat results of a row of the table of methods, on this graph or on ``potentials``."""
        potentials = potentials or self._potentials()
        method, problem = methods.choose(task, name, potentials, self._plans, refusal)
        if method.needs_consent and options.get("num_sweeps") is None:
            options["num_sweeps"] = self._fallback_sweeps(accepted=name != "auto")
        return method.run(problem, options)

    def _fallback_sweeps(self, accepted: bool) -> int:
        if self._num_sweeps is None and not accepted and not self._has_warned:
            warn(methods.GIBBS_STANDS_IN)
            self._has_warned = True
        return self._num_sweeps or DEFAULT_SWEEPS

    def _energy(self, value: ArrayLike | Tensor) -> Tensor:
        return energy_of(self._flat_labels("value", value), self._unary, self._factors)

    def _flat_labels(self, name: str, value: ArrayLike | Tensor, lowest: int = 0) -> Tensor:
        """Checked labels of shape (…, *batch, V)."""
        labels = as_integers(name, value).to(self._unary.device)
        return arguments.read_labels(
            name, labels, self.batch_shape, self.event_shape, lowest, self.num_labels - 1
        )

    def _distinct_shape(self) -> torch.Size:
        """The batch shape without the copies that ``expand`` adds."""
        return batches.broadcast_batches(self._unary, self._factors)

    def _potentials(self, with_copies: bool = False) -> Potentials:
        """Built anew for each call, because an optimiser may have changed the tensors in place."""
        shape = self.batch_shape if with_copies else self._distinct_shape()
        return batches.flatten_batch(self._unary, self._factors, self._label_counts, shape)

    def _unflatten(
        self, values: Any, shape: Sequence[int] = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        """Per-graph results (B, …) as a tensor (*batch, *shape) beside the unaries."""
        flat = self._beside_unaries(torch.as_tensor(values), dtype)
        distinct = flat.reshape((*self._distinct_shape(), *shape))
        return distinct.expand((*self.batch_shape, *shape)).contiguous()

    def _beside_unaries(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(dtype or self._unary.dtype).to(self._unary.device)
