"""Sets of a latent's entries, each known by a number."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_MOST_MEMBERS = 2**24  # over all the sets that are spelled out at once


class Unions:
    """0 is the empty set, and 1 + i holds entry i alone. A higher number is a union of lower ones.

    Only the unions are stored, so a set of a million pixels costs nothing more when it is copied.
    """

    def __init__(self, num_entries: int) -> None:
        self.num_entries = num_entries
        self._count = 1 + num_entries
        self._layers: list[sparse.csr_array] = []  # (new set, earlier set)

    def gathered(self, places: np.ndarray, sets: np.ndarray, size: int) -> np.ndarray:
        """(size,): at each place, the union of the sets that are sent there."""
        places, sets = (part.ravel() for part in np.broadcast_arrays(places, sets))
        places, sets = places[sets > 0], sets[sets > 0]
        result = np.zeros(size, np.int64)
        result[places] = sets
        is_new = np.zeros(size, bool)
        is_new[places[result[places] != sets]] = True
        if num_new := int(is_new.sum()):
            chosen = is_new[places]
            edges = (is_new.cumsum() - 1)[places[chosen]], sets[chosen]
            ones = np.ones(len(edges[0]), bool)
            self._layers.append(sparse.csr_array((ones, edges), shape=(num_new, self._count)))
            result[is_new] = self._count + np.arange(num_new)
            self._count += num_new
        return result

    def along(self, sets: np.ndarray, axes: Sequence[int] | None = None) -> np.ndarray:
        """The unions along these axes, or all, which are kept with a length of 1."""
        axes = tuple(range(sets.ndim) if axes is None or not sets.ndim else axes)
        highest = np.asarray(sets.max(axes, keepdims=True, initial=0))
        if ((sets == highest) | (sets == 0)).all():
            return highest
        places = np.arange(highest.size).reshape(highest.shape)
        return self.gathered(places, sets, highest.size).reshape(highest.shape)

    def of(self, *arrays: np.ndarray) -> np.ndarray:
        """Entry by entry, after broadcasting."""
        shape = np.broadcast_shapes(*(sets.shape for sets in arrays))
        parts = [np.broadcast_to(sets, shape) for sets in arrays if sets.any()]
        if len(parts) < 2:
            return parts[0] if parts else np.zeros(shape, np.int64)
        return self.along(np.stack(parts), [0])[0, ...]

    def of_all(self, *arrays: np.ndarray) -> np.ndarray:
        """One set, with no axes."""
        return self.of(*(self.along(sets).reshape(()) for sets in arrays))

    def members(self, sets: np.ndarray) -> sparse.csr_array | None:
        """(set, entry). None if that is too large to spell out."""
        edges = np.arange(len(sets)), sets
        rows = sparse.csr_array((np.ones(len(sets), bool), edges), shape=(len(sets), self._count))
        for layer in reversed(self._layers):
            earlier, these = rows[:, : layer.shape[1]], rows[:, layer.shape[1] :]
            if np.diff(layer.indptr)[these.indices].sum() > _MOST_MEMBERS:
                return None
            rows = earlier + these @ layer
        return rows[:, 1:]
