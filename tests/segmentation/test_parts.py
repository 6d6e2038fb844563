import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch.nn.functional import pixel_shuffle

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.patches import whole
from pyro_disco.images.data.training_set import Example
from pyro_disco.runtime.optim import orthogonalised
from pyro_disco.segmentation.blend import fit_blend
from pyro_disco.segmentation.unet.augmentation import all_moves
from pyro_disco.segmentation.unet.crops import Crops
from pyro_disco.segmentation.unet.model import UNet
from pyro_disco.segmentation.unet.training import Augmentation, Trainer
from tests.segmentation.toys import cells


def crops_of(images, labels, window=None):
    examples = [
        Example(
            image[..., None],
            mask.astype(np.int16),
            np.full(mask.shape, -1),
            whole(mask.shape),
            None,
        )
        for image, mask in zip(images, labels, strict=True)
    ]
    tiles = [Tile(n, window or example.patch.core) for n, example in enumerate(examples)]
    return Crops(examples, tiles, lambda image, given: torch.tensor(image).movedim(-1, 0))


def test_crops_move_images_and_labels_together_and_show_only_their_tiles_labels():
    images, _ = cells(2, (20, 130))
    images[:, :, 100:] = 9
    crops = crops_of(images, images > 0, window=(slice(0, 20), slice(0, 100)))
    inputs, labels = crops.batch(50, all_moves(2), np.random.default_rng(0), jitters=False)
    assert labels.shape == (50, 20, 64)
    assert torch.equal((inputs[:, 0] > 0)[labels >= 0], labels[labels >= 0] == 1)
    assert (inputs == 9).any()
    assert (labels[inputs[:, 0] == 9] == -1).all()


def test_only_moves_that_leave_the_task_alone_are_used():
    """The label is the sign of the pixel below, which mirroring leaves true."""
    images = np.random.default_rng(0).choice([-1, 1], (16, 8, 8)).astype(np.float32)
    crops = crops_of(images, np.roll(images, -1, 1) > 0)
    trainer = Trainer(UNet(1, 2, 2), np.random.default_rng(0), lambda: None)
    trainer.run(crops, Augmentation([-1]), 40)
    assert trainer.harmless_augmentation(crops).moves == [-1]


def test_blocks_become_pixels_as_in_torch():
    blocks = torch.randn(2, 12, 3, 5)
    assert torch.equal(UNet(1, 3, 2)._blocks_to_pixels(blocks), pixel_shuffle(blocks, 2))


def test_a_step_is_near_the_orthogonal_factor_of_its_gradient():
    gradient = torch.randn(8, 30)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    in_its_basis = left.T @ orthogonalised(gradient) @ right.T
    assert_allclose(in_its_basis, torch.eye(8), atol=0.35)
    assert_allclose(in_its_basis, in_its_basis.diag().diag(), atol=1e-4)


@pytest.mark.parametrize("weights", [{"a": 0.5, "b": 2.0}, {"a": 1.5}])
def test_the_blend_finds_the_true_weights_and_drops_a_part_that_earns_nothing(weights):
    rng = np.random.default_rng(0)
    logits = {name: rng.normal(size=(20_000, 3)) for name in "ab"}
    chances = softmax(sum(weight * logits[name] for name, weight in weights.items()), 1)
    labels = rng.multinomial(1, chances).argmax(1)
    assert fit_blend(logits, labels, fits_biases=False).weights == pytest.approx(weights, rel=0.06)
