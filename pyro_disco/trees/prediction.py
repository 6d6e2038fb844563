"""Marginals and best labellings of whole images."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from pyro_disco.fields.minimize import by_any_means
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.sampling import gibbs_marginals
from pyro_disco.threads import thread_map
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.model import Structure, default_chains
from pyro_disco.trees.tiles import Tile
from pyro_disco.trees.unrolled import Tables, energies_of, to_potentials, unroll

Solver = Callable[[Potentials, np.random.Generator], np.ndarray]  # gives (variable, label) probabilities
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


def solve_images(
    structure: Structure,
    weights: Tables,
    images: Sequence[np.ndarray],
    given: Sequence[np.ndarray],
    solver: Solver,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield each image's probabilities (H, W, L). They are all zero on a background that has no class."""
    with torch.no_grad():
        energies = energies_of(
            structure.forests, Tables([w.cpu().float() for w in weights.nodes], weights.trust.detach())
        )

    def solve(data: Dataset, image: int, own_given: np.ndarray, own_rng: np.random.Generator) -> np.ndarray:
        known = structure.known_labels(data.background_of(image), own_given)
        probabilities = (known[..., None] == np.arange(data.num_labels)).astype(np.float32)
        graph = unroll(structure.forests, data, Tile(image))
        if len(graph.labels):
            probabilities[~data.view(data.is_given, image)] = solver(to_potentials(graph, energies), own_rng)[
                ~graph.is_given
            ]
        return probabilities

    batches = np.cumsum([image.size for image in given]) // _PIXELS_AT_ONCE
    for batch in np.unique(batches):
        first, last = np.searchsorted(batches, [batch, batch + 1])
        data = structure.read(images[first:last], given[first:last])
        tasks = [(data, n, given[first + n], own_rng) for n, own_rng in enumerate(rng.spawn(last - first))]
        yield from thread_map(lambda task: solve(*task), tasks)
