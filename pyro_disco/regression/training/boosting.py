"""Fit boosted trees fold by fold, so that each row has a prediction that never saw it."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from pyro_disco.regression.compiled.routing import LEAF
from pyro_disco.regression.model.forests import Forest, encode
from pyro_disco.regression.reading.categories import RARE

_MOST_ROWS = 100_000
_MOST_TREES = 300
_RATE = 0.08
_ROWS_A_LEAF = 150
_FEATURES = 0.8
_PRIOR_ROWS = 10  # draw a category's mean towards 0
_FEW_OF_A_CATEGORY = 50


def boost(
    compact: np.ndarray,
    num_categorical: int,
    target: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
) -> tuple[list[Forest], np.ndarray]:
    """A forest for each fold, and each row's prediction by the forest that left it out."""
    weights = weights / weights.mean()
    codes = compact[:, compact.shape[1] - num_categorical :].astype(int).T - RARE
    forests = []
    predictions = np.empty(len(target))
    for fold in range(folds.max() + 1):
        is_held_out = folds == fold
        seen = np.where(is_held_out, 0, weights)
        encodings = _category_means(codes, target, seen)
        rows = encode(compact, encodings)
        _encode_out_of_fold(rows, codes, target, seen, folds)

        train = rng.permutation(np.flatnonzero(~is_held_out))[:_MOST_ROWS]
        check = rng.permutation(np.flatnonzero(is_held_out))[: _MOST_ROWS // 10]
        trees = _new_trees(len(train), int(rng.integers(2**31)))
        checks = {"X_val": rows[check], "y_val": target[check], "sample_weight_val": weights[check]}
        # Equal weights take a faster path if they are left out.
        trees.fit(rows[train], target[train], weights[train] if np.ptp(weights) else None, **checks)
        forests.append(flatten(trees, encodings))
        predictions[is_held_out] = forests[-1].predict_encoded(rows[is_held_out])
    return forests, predictions


def _new_trees(num_rows: int, seed: int) -> HistGradientBoostingRegressor:
    return HistGradientBoostingRegressor(
        learning_rate=_RATE,
        max_iter=_MOST_TREES,
        max_leaf_nodes=int(np.clip(num_rows / _ROWS_A_LEAF, 8, 255)),
        min_samples_leaf=10,
        l2_regularization=10,
        max_features=_FEATURES,
        early_stopping=True,
        n_iter_no_change=20,
        random_state=seed,
    )


def _category_means(codes: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    size = codes.max(initial=0) + 1
    means = np.empty((len(codes), size))
    for column, labels in enumerate(codes):
        totals = np.bincount(labels, weights * target, size)
        means[column] = totals / (np.bincount(labels, weights, size) + _PRIOR_ROWS)
    return means


def _encode_out_of_fold(
    rows: np.ndarray, codes: np.ndarray, target: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> None:
    """A small category's mean gives its rows' targets away, so they get that of other folds."""
    for column, labels in enumerate(codes, rows.shape[1] - len(codes)):
        is_small = np.bincount(labels)[labels] < _FEW_OF_A_CATEGORY
        for fold in np.unique(folds[is_small]):
            (means,) = _category_means(labels[None], target, weights * (folds != fold))
            is_hidden = is_small & (folds == fold)
            rows[is_hidden, column] = means[labels[is_hidden]]


def flatten(trees: HistGradientBoostingRegressor, encodings: np.ndarray) -> Forest:
    """Up to the best round. scikit-learn has no public view of these trees, so a test pins this."""
    num_kept = max(int(np.argmax(trees.validation_score_)), 1)
    parts = [predictor.nodes for (predictor,) in trees._predictors[:num_kept]]
    sizes = [len(part) for part in parts]
    roots = np.cumsum([0, *sizes[:-1]])
    nodes = np.concatenate(parts)
    is_leaf = nodes["is_leaf"] > 0
    columns = np.where(is_leaf, LEAF, nodes["feature_idx"])
    values = np.where(is_leaf, nodes["value"], nodes["num_threshold"])
    values[: sizes[0]][is_leaf[: sizes[0]]] += trees._baseline_prediction.item()
    children = np.stack([nodes["left"], nodes["right"]], 1) + roots.repeat(sizes)[:, None]
    roots, columns, children = (index.astype(np.int32) for index in (roots, columns, children))
    return Forest(roots, columns, values, children, encodings)
