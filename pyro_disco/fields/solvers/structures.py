"""Remember what depends only on a graph's structure, since a model builds it anew at each run."""

from functools import lru_cache
from typing import Any

import numpy as np

from pyro_disco.fields.potentials import Potentials

_MOST_REMEMBERED_ENDS = 2**18


def notes_on(potentials: Potentials, free: np.ndarray) -> dict[str, Any]:
    """One dictionary for all graphs with these factors, shapes and free variables."""
    num_ends = len(free) + sum(group.variables.numel() for group in potentials.factors)
    if num_ends > _MOST_REMEMBERED_ENDS:
        return {}
    groups = tuple(
        (group.variables.numpy().tobytes(), tuple(group.tables.shape[1:]))
        for group in potentials.factors
    )
    return _notes((groups, potentials.max_labels, potentials.num_labels.tobytes(), free.tobytes()))


@lru_cache(maxsize=16)
def _notes(structure: object) -> dict[str, Any]:
    return {}
