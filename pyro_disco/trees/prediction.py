"""Marginals and best labellings of whole images."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from pyro_disco.fields.minimize import by_any_means
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.sampling import gibbs_marginals
from pyro_disco.threads import thread_map
from pyro_disco.trees.factor_types import reach_of
from pyro_disco.trees.model import Structure, default_chains
from pyro_disco.trees.patches import Patch, cut_into_patches
from pyro_disco.trees.tiles import Tile
from pyro_disco.trees.unrolled import Tables, energies_of, to_potentials, unroll

Solver = Callable[[Potentials, np.random.Generator], np.ndarray]  # gives (variable, label) probabilities
LARGEST_WHOLE_IMAGE = 2**21  # pixels
PATCHES = {2: (768, 64), 3: (64, 16)}  # by the number of axes: a core's side, and its least halo
_PIXELS_AT_ONCE = 200_000


def marginal_solver(num_chains: int | None, num_sweeps: int) -> Solver:
    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        count = num_chains or default_chains(potentials.max_labels)
        # Finitely many draws cannot show that a label is impossible, so part of one draw is spread evenly.
        doubt = 0.5 / (count * num_sweeps)
        return (1 - doubt) * gibbs_marginals(potentials, count, num_sweeps, rng)[0] + doubt / potentials.max_labels

    return solve


def map_solver(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
    return np.eye(potentials.max_labels, dtype=bool)[by_any_means(potentials, 1, None, rng).labels[0]]


class Predictor:
    """Gives probabilities (*shape, L), which are all zero on a background that has no class."""

    def __init__(self, structure: Structure, weights: Tables, solver: Solver, rng: np.random.Generator) -> None:
        self._structure, self._solver, self._rng = structure, solver, rng
        on_cpu = Tables([table.detach().cpu().float() for table in weights.nodes], weights.trust.detach().cpu())
        self._energies = energies_of(structure.forests, on_cpu)

    def __call__(self, images: Sequence[np.ndarray], given: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Small images are solved several at a time, and large ones patch by patch."""
        sizes = np.array([image.size for image in given])
        batches = np.cumsum(sizes) // _PIXELS_AT_ONCE
        for is_large, numbers in groupby(range(len(images)), lambda number: sizes[number] > LARGEST_WHOLE_IMAGE):
            for _, batch in groupby(numbers, batches.__getitem__):
                own_images, own_given = zip(*((images[number], given[number]) for number in batch), strict=True)
                yield from (
                    map(self._by_patches, own_images, own_given) if is_large else self._solve(own_images, own_given)
                )

    def _by_patches(self, image: np.ndarray, given: np.ndarray) -> np.ndarray:
        probabilities = np.empty((*given.shape, self._structure.num_labels), np.float32)
        side, halo = PATCHES[given.ndim]
        reach = reach_of(self._structure.factor_types) + self._structure.features.reach
        for patch in cut_into_patches(given.shape, side, max(halo, reach)):
            (solved,) = self._solve([image[patch.window]], [given[patch.window]], [patch])
            probabilities[patch.core] = solved[patch.inner]
        return probabilities

    def _solve(
        self, images: Sequence[np.ndarray], given: Sequence[np.ndarray], patches: Sequence[Patch] | None = None
    ) -> list[np.ndarray]:
        data, rngs = self._structure.read(images, given, patches), self._rng.spawn(len(images))

        def solve(image: int) -> np.ndarray:
            known = self._structure.known_labels(data.background_of(image), given[image])
            probabilities = (known[..., None] == np.arange(data.num_labels)).astype(np.float32)
            graph = unroll(self._structure.forests, data, Tile(image))
            if len(graph.labels):
                solved = self._solver(to_potentials(graph, self._energies), rngs[image])
                probabilities[~data.view(data.is_given, image)] = solved[~graph.is_given]
            return probabilities

        return thread_map(solve, range(len(images)))
