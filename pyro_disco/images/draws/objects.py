"""Draw numbered objects: which pixels are of any object, and at which contacts two of them meet."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from pyro_disco.images.compiled.objects import number_objects
from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise
from pyro_disco.images.io.objects import BACKGROUND, INSIDE, SEAM
from pyro_disco.images.measures.objects import ObjectDoubt


class Parting(NamedTuple):
    """The defaults serve where nothing was held out."""

    weights: tuple[float, ...] = (1.5, 1.0, 0.0, 0.0, 0.0, 0.0)  # of a contact's terms
    least_area: int = 0  # pixels. Less is a speck.
    offset: float = 0.0  # of the log odds of a cut in the draws, at which the counts are right
    of_image: float = 0.2  # the share of the noise that all the contacts of an image have in common
    doubt: ObjectDoubt = ObjectDoubt()

    def best_objects(self, marginals: np.ndarray, fragments: Fragments) -> np.ndarray:
        foreground = marginals[..., INSIDE] + marginals[..., SEAM] > 0.5
        joined = fragments.joined(fragments.terms @ self.weights > 0)
        return number_objects(foreground, fragments.numbers, joined, self.least_area)

    def drawn_objects(
        self, foreground: np.ndarray, fragments: Fragments, offset: float, normals: np.ndarray
    ) -> np.ndarray:
        """:param normals: at least one more than there are contacts."""
        own = normals[1 : 1 + len(fragments.terms)]
        mixed = np.sqrt(self.of_image) * normals[0] + np.sqrt(1 - self.of_image) * own
        logistic = log_ndtr(mixed) - log_ndtr(-mixed)
        joined = fragments.joined(fragments.terms @ self.weights + self.offset + offset > logistic)
        return number_objects(foreground, fragments.numbers, joined, self.least_area)


class ObjectSampler:
    """:param marginals: (*shape, 3)."""

    def __init__(self, marginals: np.ndarray, fragments: Fragments, parting: Parting) -> None:
        self._fragments = fragments
        self._parting = parting
        likely = fragments.joined(fragments.terms @ parting.weights > 0)[fragments.numbers]
        self.of_foreground = GumbelMax(foreground_of(marginals), likely)

    def __call__(
        self, noise: SmoothNoise, offsets: np.ndarray, white: Iterator[np.ndarray]
    ) -> np.ndarray:
        """Numbers (*shape) int32. It takes two items of ``white``.

        :param offsets: (3,), for the logits of the background, of any object, and of a cut.
        """
        foreground = self.of_foreground(noise, offsets[:SEAM], white) > 0
        return self._parting.drawn_objects(foreground, self._fragments, offsets[SEAM], next(white))


def foreground_of(marginals: np.ndarray) -> np.ndarray:
    """(*shape, 2)"""
    return np.stack([marginals[..., BACKGROUND], marginals[..., INSIDE] + marginals[..., SEAM]], -1)
