"""Trees that test whole rows, and mean field, against naive versions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

from pyro_disco import IntensityTests
from pyro_disco.fields.factors import Factors
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import width_of
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS, NUM_LEVELS, Forest, ObliviousTrees
from pyro_disco.trees.compiled.levels import gains_of_level
from pyro_disco.trees.compiled.splits import Slopes
from pyro_disco.trees.features.planes import propose_from
from pyro_disco.trees.model.mean_field import mean_field
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Ensemble, set_energies, with_padded_tables


def naive_responses(planes, test):
    shape = np.array(planes.shape[:-1])
    places = np.moveaxis(np.indices(shape), 0, -1)
    first, second = (
        planes[*np.moveaxis((places + probe[1:-1]).clip(0, shape - 1), -1, 0), probe[-1]].astype(
            int
        )
        for probe in test[:-1].reshape(2, -1)
    )
    return first + test[-1] * second


@pytest.mark.parametrize("shape", [(1, 1), (9, 33), (3, 300), (40, 2), (4, 5, 6)])
def test_oblivious_and_deep_trees_agree_with_a_naive_walk(shape):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(*shape, 2))
    features = IntensityTests(max_offset=20, position=True).calibrate([image])
    unknown = [np.full(shape, -1)]
    table = PixelTable.build(features, [image], unknown, unknown, 3)
    tests = propose_from(features.banks(), NUM_LEVELS, (1, len(shape)), rng)
    thresholds = rng.integers(-500, 1500, NUM_LEVELS).astype(np.float32)
    tables = rng.normal(size=(2**NUM_LEVELS, 3)).astype(np.float32)
    leaves = 0
    for test, threshold in zip(tests, thresholds, strict=True):
        leaves = 2 * leaves + (naive_responses(table.planes_of(0), test) > threshold)

    nodes = np.arange(2 * len(tables) - 1)
    levels = np.log2(nodes + 1).astype(int)
    deep = Forest(
        offsets=np.zeros((1, 1, len(shape)), np.int64),
        roots=np.zeros(1, np.int64),
        factor_types=np.zeros(1, np.int64),
        tests=tests[levels % NUM_LEVELS],
        thresholds=thresholds[levels % NUM_LEVELS],
        left_children=np.where(levels < NUM_LEVELS, 2 * nodes + 1, 0).astype(np.uint32),
    )
    for stage in (
        with_padded_tables(ObliviousTrees(tests[None], thresholds[None], tables[None])),
        Ensemble(deep, np.vstack([tables[1:], tables])),
    ):
        table.boosted[:] = 0
        set_energies(table, stage, ~table.is_given)
        assert_allclose(table.view(table.boosted, 0), tables[leaves])


def test_a_levels_gains_match_a_naive_sum():
    rng = np.random.default_rng(0)
    ranks = rng.integers(21, size=(3, 200), dtype=np.uint8)
    leaves = rng.integers(3, size=200, dtype=np.uint32)  # the fourth is empty
    values = np.column_stack([rng.normal(size=(200, 3)), rng.random(200)]).astype(np.float32)
    gains = gains_of_level(ranks, np.array([2, 0]), leaves, 2, Slopes(values, width_of(4)))
    for place, rank in np.ndindex(2, MAX_THRESHOLDS):
        children = 2 * leaves + (ranks[[2, 0][place]] > rank)
        sums = np.array([values[children == child].sum(0) for child in range(8)])
        expected = ((sums[:, :3] ** 2).sum(1) / (sums[:, 3] + 10)).sum()
        assert gains[place, rank] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("num_labels", [2, 5])
def test_mean_field_nears_its_fixed_point_and_keeps_clamps(num_labels):
    unary = torch.randn(1, 6, num_labels)
    unary[0, 2, 1:] = torch.inf
    pairs = torch.tensor([[0, 1], [2, 1], [2, 3], [5, 3], [4, 5], [0, 5]], dtype=torch.int32)
    tables = 0.5 * torch.randn(6, num_labels, num_labels)
    factors = Factors.trusted(pairs, tables, torch.arange(6, dtype=torch.int32)[None])
    beliefs = mean_field(Potentials(unary, (factors,), np.full(6, num_labels)))
    energies = unary[0].numpy().copy()
    for (first, second), table in zip(pairs.tolist(), tables.numpy(), strict=True):
        energies[first] += table @ beliefs[second]
        energies[second] += beliefs[first] @ table
    assert_allclose(beliefs, softmax(-energies, 1), atol=0.005)
    assert beliefs[2, 0] == 1
