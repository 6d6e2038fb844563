import numpy as np

from pyro_disco.images.folds import deal_into_groups
from tests.trees.toys import blocks


def test_copies_of_an_image_are_held_out_together():
    labels = np.tile(blocks(30)[1], (3, 1, 1))
    tiles = deal_into_groups(labels, labels >= 0)
    groups = np.array([tile.group for tile in tiles]).reshape(3, 30)
    assert (groups == groups[0]).all()
    assert len(set(groups[0])) == 24
