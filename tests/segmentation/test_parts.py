import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch.nn.functional import pixel_shuffle

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.patches import whole
from pyro_disco.runtime.optim import orthogonalised
from pyro_disco.segmentation.blend import fit_blend
from pyro_disco.segmentation.encoder.feature_map import FeatureMap
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.augmentation import Augmentation, all_moves
from pyro_disco.segmentation.unet.crops import Crops
from pyro_disco.segmentation.unet.inputs import NetworkInputs
from pyro_disco.segmentation.unet.model import Head, spread_blocks
from pyro_disco.segmentation.unet.stages import train
from pyro_disco.segmentation.unet.training import Trainer
from tests.segmentation.toys import cells


def crops_of(images, labels, window=None, features=None):
    """The images have channels."""
    shape, count = labels.shape[1:], images.shape[-1]
    scenes = [Scene(image, np.full(shape, -1), whole(shape), features) for image in images]
    tiles = [Tile(n, window or scene.patch.core) for n, scene in enumerate(scenes)]
    inputs = NetworkInputs(Standardization([0] * count, [1] * count, False), 0)
    return Crops(scenes, labels.astype(np.int16), tiles, inputs)


def test_crops_move_images_and_labels_together_and_show_only_their_tiles_labels():
    images, _ = cells(2, (32, 130))
    images[:, :, 100:] = 9
    crops = crops_of(images[..., None], images > 0, window=(slice(0, 32), slice(0, 100)))
    augmentation = Augmentation(all_moves(2), {"scale": 1})
    inputs, labels, _ = crops.batch(50, augmentation, np.random.default_rng(0))
    assert labels.shape == (50, 32, 64)
    assert torch.equal((inputs[:, 0] > 0)[labels >= 0], labels[labels >= 0] == 1)
    assert (inputs == 9).any()
    assert (labels[inputs[:, 0] == 9] == -1).all()


@pytest.mark.parametrize("shape", [(150, 120), (40, 45, 50)])
def test_crops_move_the_features_with_the_pixels(shape):
    """Each pixel, and each cell of five, holds its own place."""
    places = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) / 10
    by_cell = torch.tensor(places[(slice(2, None, 5),) * len(shape)])
    features = FeatureMap(by_cell, np.full(len(shape), 5), np.zeros(len(shape)))
    crops = crops_of(places[None], np.ones((1, *shape)), features=features)
    batch = crops.batch(
        40, Augmentation(all_moves(len(shape)), {"scale": 1}), np.random.default_rng(0)
    )
    pool = torch.nn.functional.avg_pool2d if len(shape) == 2 else torch.nn.functional.avg_pool3d
    errors = 10 * (pool(batch.images, 4) - batch.features).abs()
    assert errors.mean() < 0.3
    assert errors.max() < 2.1  # beyond the last cell's centre


def augmentation_for(images, labels):
    crops = crops_of(images, labels)
    head = Head(images.shape[-1], 2, 2, 0)
    return train([Trainer(head, crops, crops, 120, [0])], images.shape[-1], lambda: None)


def test_only_moves_that_leave_the_task_alone_are_used():
    """The label is the sign of the pixel below, which mirroring leaves true."""
    images = np.random.default_rng(0).choice([-1, 1], (16, 16, 16, 1)).astype(np.float32)
    assert augmentation_for(images, np.roll(images[..., 0], -1, 1) > 0).moves == [-1]


def test_only_changes_that_hide_the_label_are_weakened():
    """A slight difference of two channels tells it, which a tint changes, and a gain does not."""
    grey, hue = cells(32, (16, 16))[0].reshape(2, 16, 16, 16)
    images = np.stack([grey / 4 + hue / 4, grey / 4 - hue / 4], -1)
    strengths = augmentation_for(images, hue > 0).strengths
    assert strengths.get("tint", 0) < 0.3
    assert min(strengths["gain"], strengths["scale"]) == 1


def test_blocks_become_pixels_as_in_torch():
    blocks = torch.randn(2, 3, 4, 3, 5)
    expected = pixel_shuffle(blocks.flatten(1, 2), 2)
    assert torch.equal(spread_blocks(blocks.transpose(1, 2).flatten(1, 2)), expected)


def test_a_step_is_near_the_orthogonal_factor_of_its_gradient():
    gradient = torch.randn(8, 30)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    in_its_basis = left.T @ orthogonalised(gradient) @ right.T
    assert_allclose(in_its_basis, torch.eye(8), atol=0.35)
    assert_allclose(in_its_basis, in_its_basis.diag().diag(), atol=1e-4)


def test_the_blend_finds_the_true_temperature_and_biases():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2, 20_000, 3))
    chances = softmax(1.5 * logits + [-0.5, 0, 0.5], -1)
    labels = rng.multinomial(1, chances).argmax(-1)
    labels[:, ::7] = -1
    blend, brier = fit_blend(logits, labels)
    assert blend.weights["network"] == pytest.approx(1.5, rel=0.04)
    assert_allclose(blend.biases, [-0.5, 0, 0.5], atol=0.04)
    assert brier == pytest.approx(1 - (chances**2).sum(-1).mean(), rel=0.02)
