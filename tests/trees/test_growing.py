import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyro_disco.trees.compiled.growing import Limits, Slopes, classes_to_split
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.growth import grow_nodes
from pyro_disco.trees.planes import UNIT, box_averages
from pyro_disco.trees.tiles import Tile, cut_into_tiles
from pyro_disco.trees.unrolled import route_factors
from scipy.stats import entropy

from pyro_disco import DecisionTreeField, DepthTests, FactorType, IntensityTests
from pyro_disco.runtime.simd import width_of
from pyro_disco.trees.compiled.layout import REFERENCE_DEPTH
from pyro_disco.trees.compiled.routing import respond
from tests.trees.toys import blocks, discs, quick_field


def naive_response(planes, members, test, by_depth):
    values = []
    for member, down, across, plane in (test[:4], test[4:8]):
        scale = REFERENCE_DEPTH / planes[(*members[member], 0)] if by_depth else 1
        place = np.clip(
            members[member] + np.rint(scale * np.array([down, across])).astype(int),
            0,
            np.array(planes.shape[:2]) - 1,
        )
        values.append(int(planes[(*place, plane)]))
    return values[0] + test[8] * values[1]


@pytest.mark.parametrize(
    ("features", "task"),
    [(IntensityTests(), blocks(3)), (DepthTests(), discs([2500, 3000, 5000], side=16))],
)
def test_every_factor_reaches_the_leaf_of_a_naive_walk(features, task):
    structure = quick_field(features).fit(*task)._structure
    data = structure.read([np.atleast_3d(image) for image in task[0]], [np.full((16, 16), -1)] * 3)
    planes, by_depth = data.view(data.planes.values, 2), isinstance(features, DepthTests)
    for forest in structure.forests:
        expected = set()
        for offsets, root in zip(forest.offsets, forest.roots, strict=True):
            for anchor in np.ndindex(*(16 - offsets.max(0))):
                node, members = root, anchor + offsets
                while forest.left_children[node]:
                    response = naive_response(planes, members, forest.tests[node], by_depth)
                    site = data.sites(np.array([512 + anchor[0] * 16 + anchor[1]]))
                    assert respond(data.planes, offsets, site, forest.tests[[node]]) == response
                    node = forest.left_children[node] + (response > forest.thresholds[node])
                expected.add((*(members @ [16, 1]), node))
        members, leaves = route_factors(forest, data, Tile(2), np.ones((16, 16), bool))
        assert sorted(map(tuple, np.column_stack([members, leaves]))) == sorted(expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_root_takes_the_best_split_under_either_criterion(seed):
    rng = np.random.default_rng(seed)
    ranks, labels = rng.integers(21, size=(300, 12), dtype=np.uint8), rng.choice([0, 5, 120], 300)
    values = np.column_stack([rng.normal(size=(300, 3)), np.ones(300)]).astype(np.float32)

    def best(gain):
        splits = [
            (test, rank)
            for test in range(12)
            for rank in range(20)
            if 8 <= (ranks[:, test] <= rank).sum() <= 292
        ]
        return max(
            splits,
            key=lambda split: sum(
                gain((ranks[:, split[0]] <= split[1]) == side) for side in (0, 1)
            ),
        )

    by_entropy = tuple(grow_nodes(ranks, classes_to_split(labels), Limits(2, 8, 12), rng)[0])
    assert by_entropy[:2] == best(lambda side: -side.sum() * entropy(np.bincount(labels[side])))
    by_slopes = tuple(grow_nodes(ranks, Slopes(values, width_of(4)), Limits(2, 8, 12), rng)[0])
    assert by_slopes[:2] == best(
        lambda side: (values[side, :3].sum(0) ** 2).sum() / (side.sum() + 5)
    )


def test_box_averages_match_a_naive_mean():
    channels = np.random.default_rng(0).normal(size=(7, 9, 2))
    padded = np.pad(channels, ((2, 2), (2, 2), (0, 0)), "edge")
    means = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (0, 1)).mean((3, 4))
    assert_allclose(
        box_averages(channels, (0, 2)) / UNIT, np.dstack([channels, means]), atol=1 / UNIT
    )


def test_copies_of_an_image_are_held_out_together():
    images, labels = (np.tile(part, (3, 1, 1)) for part in blocks(30, channels=1))
    features = IntensityTests().calibrate(images[..., None])
    tiles = cut_into_tiles(
        Dataset.build(features, images[..., None], labels, np.full_like(labels, -1), 2)
    )
    groups = np.array([tile.group for tile in tiles]).reshape(3, 30)
    assert (groups == groups[0]).all()
    assert len(set(groups[0])) == 24


def test_a_factor_type_may_look_less_far_than_the_others():
    kinds = [FactorType([(0, 0)], 2, 6), FactorType([(0, 0), (0, 1)], 2, 6, max_offset=1)]
    dtf = DecisionTreeField(
        kinds, IntensityTests(max_offset=6), objective="pseudolikelihood", progress=False
    )
    unary, pair = (
        abs(forest.tests[:, [1, 2, 5, 6]]).max()
        for forest in dtf.fit(*blocks(6))._structure.forests
    )
    assert (unary > 1, pair) == (True, 1)
