import numpy as np
import pytest

from pyro_disco.images.data.hold_out import group_folds, grouped_tiles
from pyro_disco.images.data.patches import whole
from pyro_disco.images.data.training_set import Example
from tests.trees.toys import blocks

IMAGES, LABELS = blocks(90)


def examples_of(images, labels):
    unknown = np.full((16, 16), -1)
    pairs = zip(images, labels, strict=True)
    return [Example(image, mask, unknown, whole((16, 16)), None) for image, mask in pairs]


def groups_of(images, labels):
    return np.array([tile.group for tile in grouped_tiles(examples_of(images, labels))])


@pytest.mark.parametrize("count", [5, 30])
def test_one_image_with_several_masks_is_held_out_as_one(count):
    groups = groups_of(np.tile(IMAGES[:count], (3, 1, 1, 1)), LABELS[: 3 * count]).reshape(3, -1)
    assert (groups == groups[0]).all()
    assert len(set(groups[0])) == min(count, 24)


def test_augmented_copies_and_neighbours_stay_together():
    groups = groups_of(IMAGES, np.tile(LABELS[:30], (3, 1, 1))).reshape(3, 30)
    assert (groups == groups[0]).all()
    assert (np.diff(groups_of(IMAGES, LABELS)) >= 0).all()


def test_images_that_share_one_mask_can_still_be_held_out():
    assert len(set(groups_of(IMAGES[:10], LABELS[[0] * 10]))) == 10


def test_each_tile_is_held_out_once_unless_a_class_would_leave_with_it():
    labels = LABELS[:12].copy()
    labels[5, :4] = 2
    examples = examples_of(IMAGES[:12], labels)
    tiles = grouped_tiles(examples)
    for guard, expected in ((None, tiles), (examples, tiles[:5] + tiles[6:])):
        folds = group_folds(tiles, 4, guard)
        assert sorted(tile for fold in folds for tile in fold.held_out) == expected
        assert all(sorted(fold.train + fold.held_out) == tiles for fold in folds)
