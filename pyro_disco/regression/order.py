"""Notice rows that come in groups or in time order. Held out one by one, they flatter a fit."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

_FEWEST_ROWS = 200
_MOST_ROWS = 5000
_NUM_BLOCKS = 25
_NUM_FOLDS = 3
_LEAST_RATIO = 1.3
_LEAST_EXCESS = 0.1  # in the target's mean deviations


def blocks_of_neighbours(num_rows: int) -> np.ndarray:
    return np.arange(num_rows) * _NUM_BLOCKS // num_rows


def neighbours_leak(compact: np.ndarray, target: np.ndarray) -> bool:
    """Whether rows are predicted much worse once their neighbours are held out with them."""
    compact = compact[:_MOST_ROWS]
    target = target[:_MOST_ROWS]
    if len(target) < _FEWEST_ROWS or not _has_an_order(compact):
        return False
    scattered = np.random.default_rng(0).permutation(len(target))
    by_rows = _held_out_error(compact, target, scattered)
    by_blocks = _held_out_error(compact, target, blocks_of_neighbours(len(target)))
    least_excess = _LEAST_EXCESS * abs(target - np.median(target)).mean()
    return bool(by_blocks > max(_LEAST_RATIO * by_rows, by_rows + least_excess))


def _has_an_order(compact: np.ndarray) -> bool:
    """In shuffled rows, the mean square of a step is twice the variance."""
    return bool((np.square(np.diff(compact, axis=0)).mean(0) < compact.var(0)).any())


def _held_out_error(compact: np.ndarray, target: np.ndarray, blocks: np.ndarray) -> float:
    """Splines bridge the gaps of a smooth table that is only sorted, where trees do not."""
    trees = HistGradientBoostingRegressor(learning_rate=0.3, max_iter=30, min_samples_leaf=5)
    splines = make_pipeline(SplineTransformer(n_knots=12, extrapolation="linear"), Ridge(0.01))
    folds = PredefinedSplit(blocks % _NUM_FOLDS)
    guesses = [cross_val_predict(model, compact, target, cv=folds) for model in (trees, splines)]
    return float(min(abs(guess - target).mean() for guess in guesses))
