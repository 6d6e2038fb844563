"""Fit the tables, choosing their prior scales and when to stop on held-out images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from pyro_disco.fields.sampling import gibbs_marginals
from pyro_disco.ranks import Team
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.forest import arity_of, factor_type_of_nodes
from pyro_disco.trees.model import NUM_SWEEPS, default_chains
from pyro_disco.trees.pseudolikelihood import Terms, fit_pseudolikelihood
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.refinement import CHECKPOINTS, refine
from pyro_disco.trees.unrolled import Tables, Unrolled, energies_of, join, to_potentials

Scales = tuple[float, float]  # for the unary types and for the others, where the user set none

_PAPER_SCALES = (1.0, 0.1)
_FIRST_SCALES = (0.03, 0.5)
_FIRST_BOOSTED_SCALES = (0.03, 0.03)  # boosting has left less to learn
_SCALE_STEP = 4.0
_MAX_TRIALS = 4
_MAX_TRIALS_ON_MUCH_DATA = 3
_MAX_TERMS = 250_000
_MAX_PAPER_TERMS = 1_000_000
_VALIDATION_PIXELS = 120_000
_KEPT_SHARES = (0.75, 0.5, 0.3)
_CLEAR_GAIN = 0.02
_LBFGS_TERMS = 1_500_000  # steps times terms; small data can afford to converge
_FEWEST_STEPS, _MOST_STEPS = 20, 50


@dataclass
class _Trial:
    """The best weights so far under some prior scales, and the refinement that may still improve on them."""

    scales: Scales
    weights: Tables
    num_steps: int
    brier: float
    checkpoints: Iterator[tuple[int, Tables]]


class WeightFitter:
    def __init__(
        self,
        recipe: Recipe,
        forests: Sequence[Forest],
        training: list[Unrolled],
        validation: list[Unrolled],
        rng: np.random.Generator,
        show: Callable[[str], None],
        team: Team,
    ) -> None:
        """Each rank has its own ``training`` graphs, and all have the same ``validation`` graphs."""
        self._team = team
        self._factor_types, self._forests, self._training = recipe.factor_types, forests, training
        self._rng, self._show, self._validation_seed = rng, show, int(rng.integers(2**62))
        budget = _MAX_TERMS if recipe.refines else _MAX_PAPER_TERMS
        self._num_targets = sum(team.gather(sum(int(graph.is_target.sum()) for graph in training)))
        self._share, self._everything = recipe.subsample or budget / self._num_targets, training + team.own(validation)
        self._terms = Terms(forests, training, self._share, rng, team)
        self._num_lbfgs_steps = int(np.clip(_LBFGS_TERMS / self._num_targets, _FEWEST_STEPS, _MOST_STEPS))
        self._is_boosted = recipe.num_stages > 0
        self._last_fit: Tables | None = None
        if recipe.refines:  # tiny data has nothing to spare, and is validated on itself
            self._validation = _spread_sample(validation or [graph for own in team.gather(training) for graph in own])

    def convex_fit(self) -> tuple[list[FactorType], Tables]:
        return self._with_scales(_PAPER_SCALES), fit_pseudolikelihood(self._terms, self._precisions(_PAPER_SCALES), 200)

    def search(self) -> tuple[list[FactorType], Tables]:
        """Step the scales while a short trial improves; then refine the best trial, and keep its best checkpoint."""
        best = self._search_scales()
        for num_steps, weights in best.checkpoints:
            self._offer(best, num_steps, weights)
        if self._is_boosted:
            self._lean_on_boosting(best)
        return self._with_scales(best.scales), best.weights if self._is_boosted else self._refit(best)

    def _refit(self, best: _Trial) -> Tables:
        """Without boosted stages, nothing has learned from the held-out images yet. Repeat the best fit with them."""
        precisions, terms = (
            self._precisions(best.scales),
            Terms(self._forests, self._everything, self._share, self._rng, self._team),
        )
        weights = fit_pseudolikelihood(terms, precisions, 2 * self._num_lbfgs_steps, best.weights)
        if best.num_steps:
            checkpoints = refine(self._forests, self._everything, weights, precisions, self._rng, self._team)
            *_, (_, weights) = islice(checkpoints, 1 + CHECKPOINTS.index(best.num_steps))
        return weights

    def _lean_on_boosting(self, best: _Trial) -> None:
        """Weaken the tables if that clearly improves the marginals.

        Where whole regions are in doubt, local factors cannot give both smooth draws and the boosted stages'
        marginals. Part of the tables always stays, so that neighbours still depend on each other.
        """
        nodes, trust = best.weights
        for share in _KEPT_SHARES:
            weights = Tables([share * table for table in nodes], trust + (1 - share) * (1 - trust) / 3)
            self._offer(best, best.num_steps, weights, _CLEAR_GAIN)

    def _search_scales(self) -> _Trial:
        tried = [_FIRST_BOOSTED_SCALES if self._is_boosted else _FIRST_SCALES]
        best = self._try(tried[0])
        max_trials = _MAX_TRIALS if self._num_targets < _MAX_TERMS / 4 else _MAX_TRIALS_ON_MUCH_DATA
        is_open = {kind.arity > 1 for kind in self._factor_types if kind.prior_scale is None}
        for is_joint in sorted(is_open, reverse=True):
            for step in (_SCALE_STEP, 1 / _SCALE_STEP):
                while len(tried) < max_trials:
                    unary, joint = best.scales
                    scales = (unary, joint * step) if is_joint else (unary * step, joint)
                    if scales in tried:
                        break
                    tried.append(scales)
                    best = min(best, self._try(scales), key=lambda trial: trial.brier)
        return best

    def _try(self, scales: Scales) -> _Trial:
        precisions = self._precisions(scales)

        start = self._last_fit = fit_pseudolikelihood(self._terms, precisions, self._num_lbfgs_steps, self._last_fit)
        trial = _Trial(
            scales, start, 0, np.inf, refine(self._forests, self._training, start, precisions, self._rng, self._team)
        )
        for num_steps, weights in ((0, start), next(trial.checkpoints)):
            self._offer(trial, num_steps, weights)
        return trial

    def _offer(self, trial: _Trial, num_steps: int, weights: Tables, least_gain: float = 0.0) -> None:
        brier = self._brier(weights)
        self._show(f"prior scales {trial.scales[0]:.3g} and {trial.scales[1]:.3g}: held-out Brier score {brier:.4f}")
        if brier < (1 - least_gain) * trial.brier:
            trial.weights, trial.num_steps, trial.brier = weights, num_steps, brier

    def _brier(self, weights: Tables) -> float:
        """Of marginals from short chains, as at prediction. Every call uses the same noise.

        The product of two independent errors leaves out the chains' own variance, which would favour weak couplings.
        """
        energies = energies_of(self._forests, weights)
        size = sum(int((~graph.is_given).sum()) for graph in self._validation)
        usual = default_chains(self._terms.num_labels)
        num_chains = int(np.clip(usual / 8 * _VALIDATION_PIXELS / size, usual / 8, usual / 2))

        def squared_errors(graph: Unrolled) -> np.ndarray:
            potentials, rng = to_potentials(graph, energies), np.random.default_rng(self._validation_seed)
            truth = np.eye(potentials.max_labels)[graph.labels[graph.is_target]]
            first, second = (
                gibbs_marginals(potentials, num_chains, NUM_SWEEPS, rng)[0, graph.is_target] for _ in range(2)
            )
            return ((first - truth) * (second - truth)).sum(1)

        return float(np.concatenate(self._team.map(squared_errors, self._validation)).mean())

    def _with_scales(self, scales: Scales) -> list[FactorType]:
        return [replace(kind, prior_scale=kind.prior_scale or scales[kind.arity > 1]) for kind in self._factor_types]

    def _precisions(self, scales: Scales) -> Tables:
        by_type = torch.tensor([kind.prior_scale for kind in self._with_scales(scales)], dtype=torch.float32) ** -2
        nodes = [by_type[factor_type_of_nodes(f)].reshape(-1, *[1] * arity_of(f)) for f in self._forests]
        return Tables(nodes, torch.tensor(1.0, dtype=torch.float32))


def _spread_sample(graphs: list[Unrolled], num_parts: int = 4) -> list[Unrolled]:
    """Evenly spaced graphs within the validation budget, joined into a few for the threads."""
    size = sum(int((~graph.is_given).sum()) for graph in graphs)
    chosen = graphs[:: -(-size // _VALIDATION_PIXELS)]
    return [join(chosen[first::num_parts]) for first in range(min(num_parts, len(chosen)))]
