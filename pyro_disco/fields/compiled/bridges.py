"""Sweeps while the energies go over from one graph's to another's."""

from typing import Any

import numpy as np

from pyro_disco.fields.compiled.layout import Blocks, Pairwise
from pyro_disco.fields.compiled.multilabel import sweep_labels_in_lanes
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width


@inlined
def _blend(start: np.ndarray | None, end: Any, share: float, out: Any) -> None:
    if start is not None:
        first, last, blended = start.reshape(-1), end.reshape(-1), out.reshape(-1)
        kept, taken = np.float32(1 - share), np.float32(share)
        for place in range(len(blended)):
            blended[place] = kept * first[place] + taken * last[place]


@compiled
def sweep_along(
    start: Pairwise,
    end: Pairwise,
    between: Pairwise,
    width: Width,
    block: Blocks,
    labels: np.ndarray,
    shares: np.ndarray,
    seed: int,
) -> float:
    """One sweep at each share of the way. Returns the sum of their changes in energy."""
    heat = np.zeros((1, 1))
    jobs = np.zeros((1, 2), np.int64)
    at_one = np.ones((1, 1, 1), np.float32)
    for sweep, share in enumerate(shares):
        _blend(start.unary, end.unary, share, between.unary)
        _blend(start.tables, end.tables, share, between.tables)
        _blend(start.weights, end.weights, share, between.weights)
        sweep_labels_in_lanes(between, None, width, block, labels, heat, jobs, at_one, seed, sweep)
    return heat[0, 0]
