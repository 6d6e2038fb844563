"""Factorised stand-ins for the terms that couple pixels. They learn during the warm-up.

A sweep under the field and a stand-in is a proposal, so a poor one costs only time.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_LARGEST_ERROR = 30.0


class Proposal(NamedTuple):
    """The pixels that a proposal has changed."""

    pixels: np.ndarray
    cells: np.ndarray
    old: np.ndarray
    new: np.ndarray


class StandIn:
    energies: np.ndarray  # (pixel, label)

    def changes(self, proposal: Proposal, num_cells: int) -> np.ndarray:
        pixels, cells, old, new = proposal
        return np.bincount(
            cells, self.energies[pixels, new] - self.energies[pixels, old], num_cells
        )


class Tilt(StandIn):
    """One energy for each label, shared by the pixels that enter the same terms, as in a total.

    It learns to make proposals that lose as many pixels of a label as they gain.
    """

    def __init__(self, footprints: sparse.csr_array, num_labels: int) -> None:
        keys = footprints.T @ np.random.default_rng(0).random(footprints.shape[0])
        _, self._classes = np.unique(keys, return_inverse=True)
        self._tilts = np.zeros((self._classes.max() + 1, num_labels))
        self.energies = self._tilts[self._classes]

    def learn(self, proposal: Proposal, gain: float) -> None:
        first = self._classes[proposal.pixels] * self._tilts.shape[1]
        gained, lost = (
            np.bincount(first + labels, minlength=self._tilts.size).reshape(self._tilts.shape)
            for labels in (proposal.new, proposal.old)
        )
        self._tilts += gain * (gained - lost) / (gained + lost + 8) / 2
        self.energies = self._tilts[self._classes]


class Fitted(StandIn):
    """An energy for each pixel and label, fitted to what proposals did to the model's density."""

    def __init__(self, num_pixels: int, num_labels: int) -> None:
        self.energies = np.zeros((num_pixels, num_labels))

    def learn(self, proposal: Proposal, changes: np.ndarray, gain: float) -> None:
        """One step of normalised least mean squares."""
        pixels, cells, old, new = proposal
        sizes = np.bincount(cells, minlength=len(changes))[cells]
        errors = (changes - self.changes(proposal, len(changes)))[cells] / sizes
        steps = gain / 2 * errors.clip(-_LARGEST_ERROR, _LARGEST_ERROR)
        self.energies[pixels, new] += steps
        self.energies[pixels, old] -= steps
