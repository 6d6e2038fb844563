"""A regressor's forests in a saved file. Every index is checked before a compiled loop sees it."""

from typing import NamedTuple

import numpy as np

from pyro_disco.regression.compiled.routing import LEAF
from pyro_disco.regression.forests import Forest
from pyro_disco.runtime.checks import check_count

_DTYPES = {
    "roots": np.int32,
    "columns": np.int32,
    "values": np.float64,
    "children": np.int32,
    "encodings": np.float64,
}


class TableShape(NamedTuple):
    num_columns: int
    num_categorical: int
    most_categories: int


def forests_to_arrays(opinions: list[list[Forest]]) -> dict[str, np.ndarray]:
    return {
        f"forest.{opinion}.{fold}.{key}": getattr(forest, key)
        for opinion, forests in enumerate(opinions)
        for fold, forest in enumerate(forests)
        for key in _DTYPES
    }


def forests_from_arrays(
    arrays: dict[str, np.ndarray], counts: list[int], shape: TableShape
) -> list[list[Forest]]:
    opinions = []
    for opinion, count in enumerate(counts):
        folds = range(check_count("num_forests", count))
        opinions.append([_read(arrays, f"forest.{opinion}.{fold}", shape) for fold in folds])
    return opinions


def _read(arrays: dict[str, np.ndarray], prefix: str, shape: TableShape) -> Forest:
    parts = {key: arrays[f"{prefix}.{key}"] for key in _DTYPES}
    forest = Forest(**parts)
    are_plain = all(
        own.dtype == _DTYPES[key] and np.isfinite(own).all() for key, own in parts.items()
    )
    if not (are_plain and _has_its_shapes(forest, shape) and _reaches_leaves(forest, shape)):
        raise ValueError(f"its trees {prefix} are wrong")
    return forest


def _has_its_shapes(forest: Forest, shape: TableShape) -> bool:
    count = forest.columns.size
    return (
        forest.roots.ndim == 1
        and forest.columns.shape == forest.values.shape == (count,)
        and forest.children.shape == (count, 2)
        and forest.encodings.shape == (shape.num_categorical, 1 + shape.most_categories)
    )


def _reaches_leaves(forest: Forest, shape: TableShape) -> bool:
    """Children come after their parents, so no path is endless."""
    count = len(forest.columns)
    parents = np.flatnonzero(forest.columns != LEAF)
    children = forest.children[parents]
    return bool(
        ((forest.roots >= 0) & (forest.roots < count)).all()
        and ((forest.columns >= LEAF) & (forest.columns < shape.num_columns)).all()
        and ((children > parents[:, None]) & (children < count)).all()
    )
