"""Score a field's tables on held-out graphs."""

import math

import numpy as np

from pyro_disco.fields.solvers.sampling import gibbs_marginals
from pyro_disco.images.measures.scores import brier_scores
from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.graphs import NUM_SWEEPS, to_potentials
from pyro_disco.trees.model.prediction import default_chains
from pyro_disco.trees.model.unrolling import Unrolled, join

_MOST_PIXELS = 120_000
_NUM_PARTS = 4  # for the threads


class HeldOutBrier:
    """The Brier score of marginals from short chains, as at prediction, on fixed noise."""

    def __init__(self, graphs: list[Unrolled], seed: int) -> None:
        step = math.ceil(sum(graph.num_free for graph in graphs) / _MOST_PIXELS)
        chosen = graphs[::step]
        num_parts = min(_NUM_PARTS, len(chosen))
        self._graphs = [join(chosen[first::_NUM_PARTS]) for first in range(num_parts)]
        self._seed = seed
        usual = default_chains(graphs[0].boosted.shape[1])
        affordable = usual / 8 * _MOST_PIXELS / sum(graph.num_free for graph in chosen)
        self._num_chains = int(np.clip(affordable, usual / 8, usual / 2))

    def __call__(self, energies: Tables) -> float:
        errors = current_team().map(lambda graph: self._errors(graph, energies), self._graphs)
        return float(np.concatenate(errors).mean())

    def _errors(self, graph: Unrolled, energies: Tables) -> np.ndarray:
        potentials = to_potentials(graph, energies)
        rng = np.random.default_rng(self._seed)

        def estimate() -> np.ndarray:
            return gibbs_marginals(potentials, self._num_chains, NUM_SWEEPS, rng)[
                0, graph.is_target
            ]

        # The chains' own variance would favour weak couplings.
        return brier_scores(estimate(), graph.labels[graph.is_target], again=estimate())
