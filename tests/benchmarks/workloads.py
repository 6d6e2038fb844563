"""The grids that the speed figures are measured on: unaries N(0, 1), tables N(0, 0.5²), random
table indices.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from pyro_disco import FactorGraph

NEAR = [(0, 1), (1, 0)]
WITHIN_TWO = [
    (row, column) for row in range(3) for column in range(-2, 3) if (row, column) > (0, 0)
]
BODY = [*NEAR, (0, 5), (5, 0), (5, 5), (5, -5), (0, 20), (20, 0), (20, 20), (20, -20)]


@dataclass(frozen=True)
class Workload:
    side: int
    num_labels: int
    offsets: list
    num_tables: int

    def resized(self, side):
        return replace(self, side=side)

    def arrays(self, seed=0):
        """The unaries, and {offset: (tables, index image)}."""
        rng = np.random.default_rng(seed)
        shape = (self.side, self.side)
        size = self.num_labels
        unary = torch.tensor(rng.normal(size=(*shape, size)), dtype=torch.float32)
        pairs = {
            offset: (
                torch.tensor(
                    rng.normal(0, 0.5, (self.num_tables, size, size)), dtype=torch.float32
                ),
                torch.tensor(rng.integers(self.num_tables, size=shape)),
            )
            for offset in self.offsets
        }
        return unary, pairs


W1 = Workload(100, 2, [*WITHIN_TWO, (0, 3)], 64)
W2 = Workload(256, 8, NEAR, 64)
W3 = Workload(150, 31, BODY, 32)


def build(unary, pairs, **options):
    return FactorGraph.grid(energies=unary, pair_energies=pairs, **options)


def spin_glass(offsets, seed, side=100):
    """Normal couplings, and no unaries."""
    rng = np.random.default_rng(seed)
    couplings = torch.tensor(rng.normal(size=(len(offsets), 64, 1, 1)), dtype=torch.float32)
    index = torch.tensor(rng.integers(64, size=(len(offsets), side, side)))
    pairs = zip(couplings * (2 * torch.eye(2) - 1), index, strict=True)
    return torch.zeros(side, side, 2), dict(zip(offsets, pairs, strict=True))


def random_field(seed, side=100):
    """A ferromagnet with normal unaries."""
    unary = torch.tensor(np.random.default_rng(seed).normal(size=(side, side, 2))).float()
    return unary, dict.fromkeys(NEAR, (-1.2 * torch.eye(2)[None], torch.zeros(side, side).long()))


BINARY = {
    "W1": W1.arrays,
    "a flat spin glass": partial(spin_glass, NEAR),
    "a spin glass with far pairs": partial(spin_glass, [*NEAR, (7, 11)]),
    "a random field": random_field,
}
