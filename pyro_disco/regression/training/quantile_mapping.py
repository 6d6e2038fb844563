"""Bend an output's scale so that, over all rows, its draws take values as often as its targets do.

The score hardly feels a long tail, which carries the mean, or how counts share their mass.
"""

import numpy as np
import torch
from torch import Tensor

from pyro_disco.regression.model.extremes import NUM_EXTREMES, Extremes, are_extreme, learn_extremes
from pyro_disco.regression.model.outcome_transform import NUM_KNOTS
from pyro_disco.regression.model.predictor import VALUES_AT_ONCE, Predictor
from pyro_disco.regression.reading.training_set import TrainingSet
from pyro_disco.regression.support import Support

_MOST_ROWS = 20_000
_NUM_DRAWS = 200_000
_MOST_DRAWS_A_ROW = 100
# Of the draws' variance. Where the inputs explain more, a bend would move well-predicted rows.
_LEAST_NOISE = 0.3
_FEWEST_IN_A_BIN = 15
_MOST_TIED_VALUES = 16
_LEAST_SHARE_OF_TIES = 0.01
_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # among the targets above the tied ones
_SLOPES = (0.5, 3.0)  # of a tail


def match_frequencies(
    predictor: Predictor,
    training_set: TrainingSet,
    generator: torch.Generator,
) -> None:
    """Set the knots of the outputs that are skewed, heavy-tailed or tied, and mostly noise."""
    outcomes = predictor.outcomes
    has_ties = predictor.bounds.isfinite().any(0)
    is_uneven = outcomes.is_logarithmic | predictor.targets.is_heavy | has_ties
    if not is_uneven.any():
        return
    rows = torch.arange(len(training_set.targets))[training_set.rows_in_proportion()]
    rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
    draws = _free_draws(predictor, training_set.matrix[rows], generator)
    bounded = outcomes.bound(draws)
    is_noisy = bounded.var(0).mean(0) > _LEAST_NOISE * bounded.var((0, 1))
    for output in (is_uneven & is_noisy).nonzero()[:, 0].tolist():
        targets = training_set.targets[rows, output].numpy()
        targets = targets[~are_extreme(targets)]  # match_extremes sees to those
        knots = _knots(draws[..., output].numpy(), targets, outcomes.supports[output])
        if knots is not None:
            outcomes.knots[output] = torch.from_numpy(knots)


def match_extremes(
    predictor: Predictor,
    training_set: TrainingSet,
    generator: torch.Generator,
) -> None:
    """Give the draws the few huge targets that they miss."""
    outcomes = predictor.outcomes
    rows = torch.arange(len(training_set.targets))[training_set.rows_in_proportion()]

    found = np.zeros((2, predictor.num_outputs, NUM_EXTREMES))
    for output, targets in enumerate(training_set.targets[rows].T.numpy()):
        is_extreme = are_extreme(targets)
        if not is_extreme.any():
            continue
        some = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
        draws, draws_there = (
            outcomes.conform(_free_draws(predictor, training_set.matrix[part], generator))[
                ..., output
            ]
            for part in (some, rows[is_extreme][:_MOST_ROWS])
        )
        found[:, output] = learn_extremes(targets, is_extreme, draws.numpy(), draws_there.numpy())
    values, chances = torch.from_numpy(found)
    if chances.any():
        predictor.extremes = Extremes(
            values.round().where(outcomes.is_whole[:, None], values), chances
        )


def _free_draws(predictor: Predictor, matrix: Tensor, generator: torch.Generator) -> Tensor:
    count = min(_NUM_DRAWS // len(matrix), _MOST_DRAWS_A_ROW)
    blocks = []
    for rows in matrix.split(VALUES_AT_ONCE // (count * predictor.num_outputs) + 1):
        shape = (count, len(rows), predictor.noise_size)
        noise = torch.randn(shape, generator=generator, dtype=torch.float64)
        blocks.append(predictor.draw_freely(rows, noise))
    return torch.cat(blocks, 1)


def _knots(draws: np.ndarray, targets: np.ndarray, support: Support) -> np.ndarray | None:
    """(2, NUM_KNOTS), from the draws' scale to the targets'. None if the data are too few."""
    levels, ends = _landmarks(targets, support.is_whole)
    if not len(levels):
        return None
    # Across a gap between tied values, two knots have one level. The map must still rise.
    step = np.ptp(targets)
    nudge = max(1e-9 * step, 2 * np.spacing(abs(draws).max()))
    starts = np.quantile(draws, levels) + nudge * np.arange(len(levels))
    low_slope = _slope_of_a_tail(starts[0] - draws, ends[0] - targets, support.low)
    slope = _slope_of_a_tail(draws - starts[-1], targets - ends[-1], support.high)

    # Outer knots carry those slopes on.
    above = step * np.arange(1, NUM_KNOTS - len(starts))
    starts = np.r_[starts[0] - step, starts, starts[-1] + above]
    ends = np.r_[ends[0] - low_slope * step, ends, ends[-1] + slope * above]
    return np.stack([starts, ends])


def _landmarks(targets: np.ndarray, is_whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """Shares of the targets, and the value that each share lies below."""
    values, counts = np.unique(targets, return_counts=True)
    totals = counts.cumsum()
    fewest = max(_FEWEST_IN_A_BIN, _LEAST_SHARE_OF_TIES * len(targets))
    tied = np.argsort(-counts, kind="stable")[:_MOST_TIED_VALUES]
    tied = tied[counts[tied] >= fewest]
    half = 0.5 * is_whole
    marks = {(totals[place] - counts[place], values[place] - half) for place in tied}
    marks |= {(totals[place], values[place] + half) for place in tied}

    start = totals[tied].max(initial=0)
    for level in _LEVELS:
        place = np.searchsorted(totals, start + level * (len(targets) - start))
        if totals[place] - start >= _FEWEST_IN_A_BIN <= len(targets) - totals[place]:
            marks.add((totals[place], values[place] + half))
    inner = [mark for mark in sorted(marks) if 0 < mark[0] < len(targets)]
    below, ends = np.reshape(inner, (-1, 2)).T
    return below / len(targets), ends


def _slope_of_a_tail(draws: np.ndarray, targets: np.ndarray, limit: float) -> float:
    """That which gives the draws above 0 the mean of the targets there."""
    if np.isfinite(limit) or draws.max() <= 0:
        return 1.0
    return float(np.clip(targets.clip(min=0).mean() / draws.clip(min=0).mean(), *_SLOPES))
