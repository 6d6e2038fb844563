import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco import DepthTests, IntensityTests
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.trees.compiled.layout import REFERENCE_DEPTH
from pyro_disco.trees.compiled.routing import respond
from pyro_disco.trees.features.planes import UNIT, box_averages
from pyro_disco.trees.model.forests import energies_of
from pyro_disco.trees.model.graphs import to_potentials
from pyro_disco.trees.model.unaries import TREE_TERMS
from pyro_disco.trees.model.unrolling import NO_LEAF, compact, unroll
from tests.trees.toys import blocks, cubes, discs, quick_field, volume_field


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
    planes = data.planes_of(2)
    by_depth = isinstance(features, DepthTests)
    for forest in structure.forests:
        expected = []
        for offsets, root in zip(forest.offsets, forest.roots, strict=True):
            for anchor in np.ndindex(*(16 - offsets.max(0))):
                node = root
                members = anchor + offsets
                while forest.left_children[node]:
                    response = naive_response(planes, members, forest.tests[node], by_depth)
                    site = data.sites(np.array([512 + anchor[0] * 16 + anchor[1]]))
                    assert respond(data.planes, offsets, site, forest.tests[[node]]) == response
                    node = forest.left_children[node] + (response > forest.thresholds[node])
                touches_background = by_depth and not task[0][2][*members.T].all()
                expected.append((*(members @ [16, 1]), NO_LEAF if touches_background else node))
        *_, (members,), (leaves,) = unroll([forest], data, Tile(2), np.ones((16, 16), bool))
        assert sorted(map(tuple, np.column_stack([members, leaves]))) == sorted(expected)


def test_every_factor_of_a_volume_reaches_the_leaf_of_a_naive_walk():
    volumes, labels = (part[:, :5, :6, :7] for part in cubes(2))
    structure = volume_field().fit(volumes, labels)._structure
    data = structure.read(volumes[..., None], list(np.full_like(labels, -1)))
    planes = data.planes_of(1).astype(int)
    shape = np.array([5, 6, 7])
    for forest in structure.forests:
        expected = []
        for offsets, root in zip(forest.offsets, forest.roots, strict=True):
            for anchor in np.ndindex(*(shape - offsets.max(0))):
                node = root
                members = anchor + offsets
                while forest.left_children[node]:
                    probes = forest.tests[node, :10].reshape(2, 5)
                    a, b = (
                        planes[*(members[p[0]] + p[1:4]).clip(0, shape - 1), p[4]] for p in probes
                    )
                    node = forest.left_children[node] + (
                        a + forest.tests[node, 10] * b > forest.thresholds[node]
                    )
                expected.append((*(members @ [42, 7, 1]), node))
        *_, (members,), (leaves,) = unroll([forest], data, Tile(1))
        assert sorted(map(tuple, np.column_stack([members, leaves]))) == sorted(expected)


def test_box_averages_match_a_naive_mean():
    channels = np.random.default_rng(0).normal(size=(7, 9, 2))
    padded = np.pad(channels, ((2, 2), (2, 2), (0, 0)), "edge")
    means = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (0, 1)).mean((3, 4))
    assert_allclose(
        box_averages(channels, (0, 2)) / UNIT, np.dstack([channels, means]), atol=1 / UNIT
    )


def test_the_users_graph_and_the_solvers_agree_on_a_depth_image():
    images, labels = discs([3000, 5000], side=16)
    dtf = quick_field(DepthTests(), boosted_stages=1).fit(images, labels)
    table = dtf._structure.read([images[0, ..., None]], [np.full((16, 16), -1)])
    graph = compact(unroll(dtf._structure.forests, table, Tile(0)))
    draws = np.where(images[0] > 0, np.random.default_rng(0).integers(3, size=(5, 16, 16)), 0)
    on_foreground = draws[:, None, images[0] > 0].astype(np.uint8)
    with torch.no_grad():
        energies = energies_of(dtf._structure.forests, dtf._tables())
        expected = dtf(images[0]).energy(draws)
        plain = to_potentials(graph, energies)
        tilted = to_potentials(graph, energies, [*TREE_TERMS, lambda unary, *_: unary + 1])
    assert_allclose(plain.energies(on_foreground)[:, 0], expected, rtol=1e-5)
    assert_allclose(tilted.unary, plain.unary + 1)
