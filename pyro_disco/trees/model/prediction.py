"""Marginals, best labellings and swept draws of whole images."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.methods import choose
from pyro_disco.fields.solvers.minimize import by_any_means
from pyro_disco.fields.solvers.sampling import gibbs_marginals
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.patches import Patch, cut_into_patches
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.factor_types import reach_of
from pyro_disco.trees.model.forests import Tables, energies_of
from pyro_disco.trees.model.graphs import NUM_SWEEPS, to_potentials
from pyro_disco.trees.model.mean_field import mean_field
from pyro_disco.trees.model.structure import Structure
from pyro_disco.trees.model.unrolling import compact, unroll

LARGEST_WHOLE_IMAGE = 2**21  # pixels
PATCHES = {2: (768, 64), 3: (64, 16)}  # by the number of axes: a core's side, and its least halo
_PIXELS_AT_ONCE = 200_000
_LEAST_DOUBT = 1e-6


class Solver(NamedTuple):
    """Gives a row of numbers for each pixel."""

    solve: Callable[[Potentials, np.random.Generator], np.ndarray]  # (variable, column)
    of_known: Callable[[np.ndarray], np.ndarray]  # from labels (*shape) to (*shape, column)
    share_of_tables: float = 1.0
    gives_draws: bool = False


def default_chains(num_labels: int) -> int:
    """The chains' own variance adds to the Brier score, and binary chains are cheap."""
    return 64 if num_labels == 2 else 16


def marginal_solver(num_labels: int, num_chains: int | None, num_sweeps: int) -> Solver:
    """Gives probabilities, which are all zero on a background that has no class."""
    count = num_chains or default_chains(num_labels)

    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        frequencies = gibbs_marginals(potentials, count, num_sweeps, rng)[0]
        # Finitely many draws cannot show that a label is impossible, so half of one is spread.
        doubt = 0.5 / (count * num_sweeps)
        return (1 - doubt) * frequencies + doubt / num_labels

    return Solver(solve, partial(_one_hot, num_labels))


def mean_field_solver(num_labels: int, share_of_tables: float) -> Solver:
    """Gives probabilities too, for a field of pairs."""

    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        beliefs = mean_field(potentials)
        return (1 - _LEAST_DOUBT) * beliefs + _LEAST_DOUBT / num_labels

    return Solver(solve, partial(_one_hot, num_labels), share_of_tables)


def map_solver(num_labels: int) -> Solver:
    """Gives the best labelling that it finds, as probabilities."""

    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        return _one_hot(num_labels, by_any_means(potentials, 1, None, rng).labels[0])

    return Solver(solve, partial(_one_hot, num_labels))


def draw_solver(count: int, method: str) -> Solver:
    """Gives independent draws, by one of the methods of ``FactorGraph.sample``."""

    def solve(potentials: Potentials, rng: np.random.Generator) -> np.ndarray:
        chosen, problem = choose("sample", method, potentials, {})
        options = {"num_draws": count, "num_sweeps": NUM_SWEEPS, "rng": rng}
        return chosen.run(problem, options)[:, 0].T

    def of_known(labels: np.ndarray) -> np.ndarray:
        return labels[..., None].astype(np.int16).repeat(count, -1)

    return Solver(solve, of_known, gives_draws=True)


def _one_hot(num_labels: int, labels: np.ndarray) -> np.ndarray:
    return (labels[..., None] == np.arange(num_labels)).astype(np.float32)


class Predictor:
    """Runs a solver on images, and gives its rows as (*shape, column)."""

    def __init__(
        self, structure: Structure, weights: Tables, solver: Solver, rng: np.random.Generator
    ) -> None:
        self._structure = structure
        self._solver = solver
        self._rng = rng
        on_cpu = weights.map(lambda tensor: tensor.detach().cpu().float())
        self._energies = energies_of(structure.forests, on_cpu).weakened(solver.share_of_tables)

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
        results = self._solver.of_known(given)
        side, least_halo = PATCHES[given.ndim]
        reach = reach_of(self._structure.factor_types) + self._structure.features.reach
        for patch in cut_into_patches(given.shape, side, max(least_halo, reach)):
            (solved,) = self._solve([image[patch.window]], [given[patch.window]], [patch])
            results[patch.core] = solved[patch.inner]
        return results

    def _solve(
        self,
        images: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        patches: Sequence[Patch] | None = None,
    ) -> list[np.ndarray]:
        table = self._structure.read(images, given, patches)
        if self._solver.gives_draws:
            rngs = self._rng.spawn(len(images))
        else:  # an estimate must not depend on the image's place in the call
            rngs = [copy.deepcopy(self._rng).spawn(1)[0] for _ in images]

        def solve(image: int) -> np.ndarray:
            known = self._structure.known_labels(table.background_of(image), given[image])
            results = self._solver.of_known(known)
            graph = compact(unroll(self._structure.forests, table, Tile(image)))
            if len(graph.labels):
                solved = self._solver.solve(to_potentials(graph, self._energies), rngs[image])
                results[~table.view(table.is_given, image)] = solved[~graph.is_given]
            return results

        return thread_map(solve, range(len(images)))
