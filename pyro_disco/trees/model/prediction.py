"""Marginals and best labellings of whole images."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.minimize import by_any_means
from pyro_disco.fields.solvers.sampling import gibbs_marginals
from pyro_disco.images.folds import Tile
from pyro_disco.images.patches import Patch, cut_into_patches
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.factor_types import reach_of
from pyro_disco.trees.model.forests import Tables, energies_of
from pyro_disco.trees.model.graphs import to_potentials
from pyro_disco.trees.model.structure import Structure
from pyro_disco.trees.model.unrolling import compact, unroll

Solver = Callable[[Potentials, np.random.Generator], np.ndarray]  # to (variable, label) chances

LARGEST_WHOLE_IMAGE = 2**21  # pixels
PATCHES = {2: (768, 64), 3: (64, 16)}  # by the number of axes: a core's side, and its least halo
_PIXELS_AT_ONCE = 200_000


def default_chains(num_labels: int) -> int:
    """The chains' own variance adds to the Brier score, and binary chains are cheap."""
    return 64 if num_labels == 2 else 16


def marginal_solver(num_chains: int | None, num_sweeps: int) -> Solver:
    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        count = num_chains or default_chains(potentials.max_labels)
        frequencies = gibbs_marginals(potentials, count, num_sweeps, rng)[0]
        # Finitely many draws cannot show that a label is impossible, so half of one is spread.
        doubt = 0.5 / (count * num_sweeps)
        return (1 - doubt) * frequencies + doubt / potentials.max_labels

    return solve


def map_solver(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
    labels = by_any_means(potentials, 1, None, rng).labels[0]
    return np.eye(potentials.max_labels, dtype=bool)[labels]


class Predictor:
    """Gives probabilities (*shape, L), which are all zero on a background that has no class."""

    def __init__(
        self, structure: Structure, weights: Tables, solver: Solver, rng: np.random.Generator
    ) -> None:
        self._structure = structure
        self._solver = solver
        self._rng = rng
        on_cpu = weights.map(lambda tensor: tensor.detach().cpu().float())
        self._energies = energies_of(structure.forests, on_cpu)

    def __call__(
        self, images: Sequence[np.ndarray], given: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Small images are solved several at a time, and large ones patch by patch."""
        sizes = np.array([image.size for image in given])
        batches = np.cumsum(sizes) // _PIXELS_AT_ONCE
        are_large = sizes > LARGEST_WHOLE_IMAGE
        for _, group in groupby(range(len(images)), lambda n: (are_large[n], batches[n])):
            numbers = list(group)
            own_images = [images[number] for number in numbers]
            own_given = [given[number] for number in numbers]
            if are_large[numbers[0]]:
                yield from map(self._by_patches, own_images, own_given)
            else:
                yield from self._solve(own_images, own_given)

    def _by_patches(self, image: np.ndarray, given: np.ndarray) -> np.ndarray:
        probabilities = np.empty((*given.shape, self._structure.num_labels), np.float32)
        side, least_halo = PATCHES[given.ndim]
        reach = reach_of(self._structure.factor_types) + self._structure.features.reach
        for patch in cut_into_patches(given.shape, side, max(least_halo, reach)):
            (solved,) = self._solve([image[patch.window]], [given[patch.window]], [patch])
            probabilities[patch.core] = solved[patch.inner]
        return probabilities

    def _solve(
        self,
        images: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        patches: Sequence[Patch] | None = None,
    ) -> list[np.ndarray]:
        table = self._structure.read(images, given, patches)
        rngs = self._rng.spawn(len(images))

        def solve(image: int) -> np.ndarray:
            known = self._structure.known_labels(table.background_of(image), given[image])
            probabilities = (known[..., None] == np.arange(table.num_labels)).astype(np.float32)
            graph = compact(unroll(self._structure.forests, table, Tile(image)))
            if len(graph.labels):
                solved = self._solver(to_potentials(graph, self._energies), rngs[image])
                probabilities[~table.view(table.is_given, image)] = solved[~graph.is_given]
            return probabilities

        return thread_map(solve, range(len(images)))
