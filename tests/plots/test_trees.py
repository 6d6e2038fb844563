import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from pyro_disco.plots import plot_leaf_patches, plot_tree_tables
from pyro_disco.trees.inspection import mean_patches, pick_tree
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(6)


@pytest.fixture(scope="module")
def dtf():
    return quick_field().fit(IMAGES, LABELS)


def test_the_tables_shown_are_sums_along_the_path(dtf):
    ax = Figure().subplots()
    assert plot_tree_tables(dtf, factor_type=2, ax=ax) is ax
    root, left, right = dtf.weights[1].detach()[3:]
    assert_allclose(
        [image.get_array() for image in ax.images], np.stack([root, root + left, root + right])
    )


def test_the_leaves_patches_average_to_the_mean_patch(dtf):
    _, counts, patches = mean_patches(dtf, pick_tree(dtf, 0, 1), IMAGES, None, radius=2)
    padded = np.pad(IMAGES, ((0, 0), (2, 2), (2, 2), (0, 0)), "edge")
    expected = (
        np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))
        .mean((0, 1, 2))
        .transpose(1, 2, 0)
    )
    assert_allclose(np.average(patches, 0, counts), expected)
    assert np.ptp(patches[:, 2, 2].mean(1)) > 100  # dark and bright blocks reach different leaves
    assert (
        len(plot_leaf_patches(dtf, IMAGES, 0, 1, max_leaves=3, ax=Figure().subplots()).images) == 3
    )


def test_a_tree_that_does_not_exist_is_named(dtf):
    with pytest.raises(ValueError, match="factor_type must be at most 2"):
        plot_tree_tables(dtf, 3)
