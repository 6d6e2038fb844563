"""Fit the tables, choosing their prior scales and when to stop on held-out images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.model.forests import Tables, arity_of, energies_of, factor_type_of_nodes
from pyro_disco.trees.model.unrolling import Unrolled
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.training.held_out import HeldOutBrier
from pyro_disco.trees.training.pseudolikelihood import Terms, fit_pseudolikelihood
from pyro_disco.trees.training.refinement import refine


class _Scales(NamedTuple):
    """The prior scales of the factor types for which the user set none."""

    unary: float
    joint: float

    def stepped(self, is_joint: bool, step: float) -> "_Scales":
        if is_joint:
            return self._replace(joint=self.joint * step)
        return self._replace(unary=self.unary * step)


_PAPER_SCALES = _Scales(1.0, 0.1)
_PAPER_STEPS = 200
_FIRST_SCALES = _Scales(0.03, 0.5)
_FIRST_BOOSTED_SCALES = _Scales(0.03, 0.03)  # boosting has left less to learn
_SCALE_STEP = 4.0
_MAX_TRIALS = 4
_MAX_TRIALS_ON_MUCH_DATA = 3
_MAX_TERMS = 250_000
_MAX_PAPER_TERMS = 1_000_000
_KEPT_SHARES = (0.75, 0.5, 0.3)
_CLEAR_GAIN = 0.02
_LBFGS_TERMS = 1_500_000  # steps times terms; small data can afford to converge
_FEWEST_STEPS = 20
_MOST_STEPS = 50


@dataclass
class _Trial:
    """The best weights so far under some prior scales, and the refinement that may better them."""

    scales: _Scales
    weights: Tables
    checkpoints: Iterator[tuple[int, Tables]]
    num_steps: int = 0
    brier: float = math.inf


class WeightFitter:
    """Each rank has its own ``training`` graphs, and all have the same ``validation`` graphs."""

    def __init__(
        self,
        recipe: Recipe,
        forests: Sequence[Forest],
        training: list[Unrolled],
        validation: list[Unrolled],
        rng: np.random.Generator,
        show: Callable[[str], None],
    ) -> None:
        team = current_team()
        self._recipe = recipe
        self._forests = forests
        self._training = training
        self._everything = training + team.share_of(validation)
        self._rng = rng
        self._show = show
        validation_seed = int(rng.integers(2**62))

        own_targets = sum(int(graph.is_target.sum()) for graph in training)
        self._num_targets = sum(team.gather(own_targets))
        budget = _MAX_TERMS if recipe.refines else _MAX_PAPER_TERMS
        self._share = recipe.subsample or budget / self._num_targets
        self._terms = Terms(forests, training, self._share, rng)
        affordable_steps = _LBFGS_TERMS / self._num_targets
        self._num_lbfgs_steps = int(np.clip(affordable_steps, _FEWEST_STEPS, _MOST_STEPS))
        self._last_fit: Tables | None = None
        self.before_refit: Tables | None = None  # weights that the held-out images did not train
        if recipe.refines:
            # Tiny data has nothing to spare, and is validated on itself.
            validation = validation or [graph for share in team.gather(training) for graph in share]
            self._brier = HeldOutBrier(validation, validation_seed)

    def convex_fit(self) -> tuple[list[FactorType], Tables]:
        weights = fit_pseudolikelihood(self._terms, self._precisions(_PAPER_SCALES), _PAPER_STEPS)
        return self._with_scales(_PAPER_SCALES), weights

    def search(self) -> tuple[list[FactorType], Tables]:
        """Refine the best of some short trials, and keep its best checkpoint."""
        best = self._search_scales()
        for num_steps, weights in best.checkpoints:
            self._offer(best, num_steps, weights)
        if self._recipe.num_stages:
            self._lean_on_boosting(best)
        else:
            self.before_refit = best.weights
            best.weights = self._refit(best)
        return self._with_scales(best.scales), best.weights

    def _search_scales(self) -> _Trial:
        """Step each open scale up, and then down, while that improves a short trial."""
        tried = [_FIRST_BOOSTED_SCALES if self._recipe.num_stages else _FIRST_SCALES]
        best = self._try(tried[0])
        has_much_data = self._num_targets >= _MAX_TERMS / 4
        max_trials = _MAX_TRIALS_ON_MUCH_DATA if has_much_data else _MAX_TRIALS
        open_types = [kind for kind in self._recipe.factor_types if kind.prior_scale is None]
        for is_joint in sorted({kind.arity > 1 for kind in open_types}, reverse=True):
            for step in (_SCALE_STEP, 1 / _SCALE_STEP):
                while len(tried) < max_trials:
                    scales = best.scales.stepped(is_joint, step)
                    if scales in tried:
                        break
                    tried.append(scales)
                    best = min(best, self._try(scales), key=lambda trial: trial.brier)
        return best

    def _try(self, scales: _Scales) -> _Trial:
        precisions = self._precisions(scales)
        start = fit_pseudolikelihood(self._terms, precisions, self._num_lbfgs_steps, self._last_fit)
        self._last_fit = start
        checkpoints = refine(self._forests, self._training, start, precisions, self._rng)
        trial = _Trial(scales, start, checkpoints)
        self._offer(trial, 0, start)
        self._offer(trial, *next(checkpoints))
        return trial

    def _offer(
        self, trial: _Trial, num_steps: int, weights: Tables, least_gain: float = 0.0
    ) -> None:
        brier = self._brier(energies_of(self._forests, weights))
        unary, joint = trial.scales
        self._show(f"prior scales {unary:.3g} and {joint:.3g}: held-out Brier score {brier:.4f}")
        if brier < (1 - least_gain) * trial.brier:
            trial.weights = weights
            trial.num_steps = num_steps
            trial.brier = brier

    def _lean_on_boosting(self, best: _Trial) -> None:
        """Weaken the tables if that clearly improves the marginals.

        Where whole regions are in doubt, local factors cannot give both smooth draws and the
        boosted stages' marginals. Part of the tables always stays, so that neighbours still depend
        on each other.
        """
        nodes, trust = best.weights
        for share in _KEPT_SHARES:
            weakened = [share * tables for tables in nodes]
            raised_trust = trust + (1 - share) * (1 - trust) / 3
            self._offer(best, best.num_steps, Tables(weakened, raised_trust), _CLEAR_GAIN)

    def _refit(self, best: _Trial) -> Tables:
        """Repeat the best fit with the held-out images, which only boosted stages learn from."""
        precisions = self._precisions(best.scales)
        terms = Terms(self._forests, self._everything, self._share, self._rng)
        weights = fit_pseudolikelihood(terms, precisions, 2 * self._num_lbfgs_steps, best.weights)
        if not best.num_steps:
            return weights
        checkpoints = refine(self._forests, self._everything, weights, precisions, self._rng)
        for num_steps, weights in checkpoints:
            if num_steps == best.num_steps:
                return weights
        return weights

    def _with_scales(self, scales: _Scales) -> list[FactorType]:
        kinds = []
        for kind in self._recipe.factor_types:
            chosen = scales.joint if kind.arity > 1 else scales.unary
            kinds.append(replace(kind, prior_scale=kind.prior_scale or chosen))
        return kinds

    def _precisions(self, scales: _Scales) -> Tables:
        prior_scales = [kind.prior_scale for kind in self._with_scales(scales)]
        by_type = torch.tensor(prior_scales, dtype=torch.float32) ** -2
        nodes = [
            by_type[factor_type_of_nodes(forest)].reshape(-1, *[1] * arity_of(forest))
            for forest in self._forests
        ]
        return Tables(nodes, torch.tensor(1.0, dtype=torch.float32))
