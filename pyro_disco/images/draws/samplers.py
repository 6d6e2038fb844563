"""From an image's marginals to its draws, whether those show classes or numbered objects."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise, num_clocks
from pyro_disco.images.draws.objects import ObjectSampler, Parting


class Drawing(NamedTuple):
    """``fragments`` are those of the marginals, for a caller that has them already."""

    noise: SmoothNoise
    parting: Parting | None = None  # of objects

    def num_clocks(self, num_labels: int) -> int:
        return 2 if self.parting else num_clocks(num_labels)

    def sampler(
        self, marginals: np.ndarray, fragments: Fragments | None = None
    ) -> Callable[[np.ndarray, Iterator], np.ndarray]:
        """From offsets (L,) of the logits, and white noise for each clock, to a draw."""
        if self.parting is None:
            return partial(GumbelMax(marginals), self.noise)
        sampler = ObjectSampler(marginals, fragments or Fragments.of(marginals), self.parting)
        return partial(sampler, self.noise)

    def draws(
        self,
        marginals: np.ndarray,
        offsets: np.ndarray,
        rng: np.random.Generator,
        fragments: Fragments | None = None,
    ) -> Iterator[np.ndarray]:
        """One for each row of ``offsets``."""
        sample = self.sampler(marginals, fragments)
        white = self.noise.white(marginals.shape[:-1], rng)
        return (sample(row, white) for row in offsets)
