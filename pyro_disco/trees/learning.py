"""The whole of training: boosted stages, trees, pseudolikelihood, refinement."""

from collections.abc import Sequence

import numpy as np
import torch
from tqdm.auto import tqdm

from pyro_disco.threads import thread_map
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features import FeatureTests
from pyro_disco.trees.forest import arity_of, factor_type_of_nodes, grow_forests
from pyro_disco.trees.model import Structure
from pyro_disco.trees.pseudolikelihood import Terms, fit_pseudolikelihood
from pyro_disco.trees.refinement import refine
from pyro_disco.trees.stages import banks_after_a_stage, fit_stage, num_marginal_planes
from pyro_disco.trees.tiles import cut_into_tiles, group_of_pixels
from pyro_disco.trees.unrolled import Tables, unroll

_NUM_STAGES = 2
_PRIOR_SCALE = 0.02
_MAX_TERMS = 300_000
_LBFGS_STEPS = 40


def learn(
    images: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    given: Sequence[np.ndarray],
    num_labels: int,
    factor_types: Sequence[FactorType],
    features: FeatureTests,
    rng: np.random.Generator,
) -> tuple[Structure, Tables]:
    data = Dataset.build(features, images, labels, given, num_labels, num_marginal_planes(features, num_labels))
    tiles = cut_into_tiles(data)
    groups, banks = group_of_pixels(data, tiles), banks_after_a_stage(features, num_labels)
    stages = [
        fit_stage(data, groups, features, stage == 0, rng)
        for stage in tqdm(range(_NUM_STAGES), "Boosting the field's unaries", leave=False)
    ]
    forests = grow_forests(data, np.flatnonzero(data.is_target), factor_types, banks, features.num_tests, rng)
    graphs = thread_map(lambda tile: unroll(forests, data, tile), tiles)
    scales = torch.tensor([kind.prior_scale or _PRIOR_SCALE for kind in factor_types])
    nodes = [scales[factor_type_of_nodes(f)].reshape(-1, *[1] * arity_of(f)) ** -2 for f in forests]
    precisions = Tables(nodes, torch.tensor(1.0))
    terms = Terms(forests, graphs, _MAX_TERMS / data.is_target.sum(), rng)
    start = fit_pseudolikelihood(terms, precisions, _LBFGS_STEPS)
    *_, weights = tqdm(refine(forests, graphs, start, precisions, rng), "Refining the field", leave=False)
    return Structure(features, stages, forests, num_labels), weights
