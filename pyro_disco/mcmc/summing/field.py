"""Sum one field out: exactly, or with the gradient that persistent chains give."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_disco.fields.chains.schedules import burn_in
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.inner_chains import InnerChain
from pyro_disco.fields.tables import stored_tensors
from pyro_disco.implicit.scopes import is_under_a_guide
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Values
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64

_FIRST_RETEST = 16  # steps. Each later one waits twice as long
_MOST_TEST_STEPS = 1024
_MOST_ROUNDED_PROBES = 50  # in a row. A start or a leapfrog step may be far from the posterior


class Unavailable(TorchDistribution):
    """Stands for a sum that is over the budget. Guides may look at it, but nobody may score it."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, name: str, batch_shape: Any = ()) -> None:
        self._name = name
        super().__init__(torch.Size(batch_shape), torch.Size([0]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Unavailable":
        return Unavailable(self._name, batch_shape)

    def log_prob(self, value: Tensor) -> NoReturn:
        raise ValueError(
            f"The field {self._name!r} is too large to sum out exactly, so marginalized(model) has "
            "only a gradient, for SVI. For MCMC, use Gibbs(model), which works at any size."
        )


class SummedField:
    _num_rounded_probes = 0

    def __init__(self, name: str) -> None:
        self.name = name
        self._likelihood: FieldLikelihood | None = None
        self._rng = np.random.default_rng(0)  # for checks, on which no result depends
        self._chains: dict[str, _PersistentChain] = {}
        self._earlier_data: Values = {}
        self._earlier_call: tuple[Any, ...] = ()

    def probe(self, model: BoundModel, values: Values, data: Values) -> None:
        self._find_likelihood(model, values, data)
        try:
            self._found.check_rounding()
        except ValueError:
            self._num_rounded_probes += 1
            if self._num_rounded_probes >= _MOST_ROUNDED_PROBES:
                raise
        else:
            self._num_rounded_probes = 0

    def _find_likelihood(self, model: BoundModel, values: Values, data: Values) -> None:
        """Which pixel each term follows is kept while the arguments and the data stay."""
        self._has_new_data = data.keys() != self._earlier_data.keys() or not all(
            _same_values(value, self._earlier_data[name]) for name, value in data.items()
        )
        if self._has_new_data:
            self._earlier_data = {name: value.detach().clone() for name, value in data.items()}
        call = values[self.name].shape, *model.args, *model.kwargs.values()
        is_same_call = len(call) == len(self._earlier_call) and all(
            map(_is_same_argument, call, self._earlier_call)
        )
        self._earlier_call = call
        if self._likelihood is not None and is_same_call and not self._has_new_data:
            self._likelihood.terms.model = model
            with suppress(ValueError):
                self._likelihood.probe(values)
                if self._likelihood.holds_at_random(self._rng, 1):
                    return
        self._likelihood = None
        with torch.no_grad():
            likelihood = FieldLikelihood(model, model.run(values), self.name)
        likelihood.probe(values)
        if not likelihood.holds_at_random(self._rng, 1):
            likelihood.terms.widen()
        if likelihood.terms.is_coupled:
            site = likelihood.terms.site_of(int(likelihood.terms.form.groups.argmax()))
            raise ValueError(
                f"Site {site!r} couples the pixels of {self.name!r}, so they cannot be summed out. "
                "Sample the plain model with Gibbs(model), which takes any likelihood."
            )
        self._likelihood = likelihood

    @property
    def _found(self) -> FieldLikelihood:
        assert self._likelihood is not None
        return self._likelihood

    @property
    def graph(self) -> FactorGraph:
        return self._found.graph

    @property
    def site_names(self) -> list[str]:
        return list(self._found.terms_by_label[0])

    def owns(self, site: str) -> np.ndarray:
        """Which of a site's flat terms follow this field."""
        return self._found.owners_of(site) >= 0

    def mean_terms(self, site: str) -> Tensor:
        """Over the labels. Terms that are equal under all may still differ in their gradients."""
        return self._terms(site).mean(1)

    def _terms(self, site: str) -> Tensor:
        """(term, label)"""
        by_label = [terms[site].flatten().cpu() for terms in self._found.terms_by_label]
        return torch.stack(by_label, 1).double()

    def log_evidence(self, data: Values, scale: float) -> Tensor | None:
        """(*batch): ln Σ p(labels)·p(data | labels), on the CPU. None if nobody may have it."""
        prior = copy.copy(self.graph)
        prior._unary = in_float64(prior._unary)
        logits = self._logits(data) / scale
        best = logits.detach().amax(-1, keepdim=True)
        posterior = copy.copy(prior)
        posterior._unary = prior._unary + (best - logits).to(prior._unary.device)
        if not (posterior._unary < FORBIDDEN).any(-1).all():
            raise ValueError(
                f"Some pixel of {self.name!r} has no label under which the data are possible. "
                "Widen the likelihood, or start from parameters that fit the data."
            )

        if _is_within_budget(prior):
            log_ratio = posterior.log_partition() - prior.log_partition()
            return scale * (log_ratio.cpu() + best.sum((-1, -2)))
        if not is_under_a_guide():
            return None
        return scale * self._by_chains(prior, posterior, logits)

    def _logits(self, data: Values) -> Tensor:
        """(*batch, V, L): the log likelihood of each label of each pixel."""
        graph = self.graph
        logits = torch.zeros(graph.shape().numel(), graph.num_labels, device="cpu").double()
        for site in data:
            owners = torch.from_numpy(self._found.owners_of(site))
            is_owned = owners >= 0
            logits = logits.index_add(0, owners[is_owned], self._terms(site)[is_owned])
        return logits.reshape(*graph.batch_shape, -1, graph.num_labels)

    def _by_chains(self, prior: FactorGraph, posterior: FactorGraph, logits: Tensor) -> Tensor:
        """Its gradient is that of the log evidence, on average. Its value is the log likelihood."""
        if not self._chains:
            self._start_chains(prior)
        labels = self._chains["posterior"].draw(posterior, afresh=self._has_new_data)
        flat_labels = labels.cpu().reshape(*logits.shape[:-1], 1)
        log_likelihood = logits.gather(-1, flat_labels).sum((-1, -2))

        tensors = [part for group in prior._factors for part in stored_tensors(group.tables)]
        if not any(tensor.requires_grad for tensor in (prior._unary, *tensors)):
            return log_likelihood
        drawn = self._chains["prior"].draw(prior, afresh=self._has_new_data)
        contrast = (prior._energy(drawn) - prior._energy(labels)).cpu()
        return log_likelihood + contrast - contrast.detach()

    def _start_chains(self, prior: FactorGraph) -> None:
        if prior._num_sweeps is None:
            raise ValueError(
                f"The field {self.name!r} is too large to sum out exactly. Persistent chains can "
                "give SVI its gradient, but the loss is then no ELBO, and cannot compare models. "
                "Build the field with num_sweeps= to accept that."
            )
        self._chains = {side: _PersistentChain(self.name) for side in ("prior", "posterior")}


class _PersistentChain:
    """Each step is long enough to forget the last, as a guide's draws jump from step to step."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._chain = InnerChain(new_rng())
        self._num_calls = 0
        self._next_test = 0
        self._num_steps = 0

    def draw(self, graph: FactorGraph, *, afresh: bool) -> Tensor:
        potentials = graph._potentials(with_copies=True)
        if self._num_calls == self._next_test:
            self._test(potentials, counts_matter=graph._unary.requires_grad)
        self._num_calls += 1

        temperatures = np.ones(self._num_steps)
        if afresh:  # the labels belong to other data
            self._chain.labels = None
            temperatures = np.append(burn_in(self._num_steps), temperatures)
        self._chain.labels = self._chain.draw(potentials, temperatures)
        return torch.from_numpy(self._chain.labels).long().reshape(graph.shape())

    def _test(self, potentials: Potentials, counts_matter: bool) -> None:
        statistics = partial(_statistics, potentials, counts_matter)
        mixing = self._chain.test(potentials, statistics, _MOST_TEST_STEPS)
        self._num_steps = mixing.num_steps
        is_early = self._num_calls < 4 * _FIRST_RETEST  # the parameters are still on their way
        if not mixing.has_mixed and not is_early:
            raise ValueError(
                f"The chains that sum out the field {self._name!r} do not mix: after "
                f"{_MOST_TEST_STEPS:,} sweeps, they still depend on their start. SVI's gradient "
                "would be wrong. Keep the parameters away from couplings that freeze the field."
            )
        self._next_test = max(2 * self._num_calls, _FIRST_RETEST)


def _is_within_budget(graph: FactorGraph) -> bool:
    return Exact.within_budget(graph._potentials(), graph._plans) is not None


def _statistics(potentials: Potentials, counts_matter: bool, labels: np.ndarray) -> np.ndarray:
    """(chain, statistic)"""
    columns = [potentials.energies(labels).sum(1)]
    if counts_matter:
        columns += [(labels == label).sum((1, 2)) for label in (0, potentials.max_labels - 1)]
    return np.stack(columns, 1)


def _is_same_argument(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, torch.Size) and first == second)


def _same_values(first: Tensor, second: Tensor) -> bool:
    is_alike = first.shape == second.shape and first.dtype == second.dtype
    return is_alike and torch.allclose(first, second, 0, 0, equal_nan=True)
