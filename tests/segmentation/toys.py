"""A task whose errors come in whole regions, as those of real images do."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from pyro_disco.segmentation import scene


def smooth(rng, shape, blur):
    field = gaussian_filter(rng.normal(size=shape), (0, *[blur] * (len(shape) - 1)), mode="wrap")
    return field / field.std()


def cells(count, shape=(24, 24), seed=0):
    """The mask is where the image passes a threshold that is hidden, and varies slowly."""
    rng = np.random.default_rng(seed)
    images = smooth(rng, (count, *shape), 2.5)
    thresholds = 0.25 * smooth(rng, images.shape, 6)
    return images.astype(np.float32), (images > thresholds).astype(int)


def save_tiny_backbone(folder, kind="dinov2"):
    """With random weights."""
    import transformers

    configs = {
        "dinov2": {
            "hidden_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "patch_size": 8,
        },
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]},
        "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
    }
    config = transformers.AutoConfig.for_model(kind, image_size=32, **configs[kind])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    return folder


def overconfident_network(num_channels=1):
    """Its logits are five times too large, and it leans towards the second class."""
    network = torch.nn.Conv2d(num_channels, 2, 1)
    network.weight.data[:] = torch.tensor([0, 35 / num_channels]).reshape(2, 1, 1, 1)
    network.bias.data[:] = torch.tensor([0, 7])
    return network


def wells(count, seed=0, lean=0.0, shape=(16, 16)):
    """Each image has one hidden threshold, which ``lean`` moves."""
    rng = np.random.default_rng(seed)
    images = smooth(rng, (count, *shape), 2).astype(np.float32)
    thresholds = rng.normal(0.3 + np.reshape(lean, (-1, 1, 1)), 0.2, (count, 1, 1))
    return images, (images > thresholds).astype(int)


def discs_that_touch(count, seed=0, side=32):
    """Numbered masks. A disc is brightest at its centre, and most touch another."""
    rng = np.random.default_rng(seed)
    grid = np.indices((side, side))[None]
    images, masks = [], []
    for _ in range(count):
        centres = []
        for centre in rng.uniform(1, side - 2, (rng.integers(6, 24), 2)):
            centres += [centre] * all(np.hypot(*(centre - other)) > 6.5 for other in centres)
        distances = np.hypot(*(grid - np.reshape(centres, (-1, 2, 1, 1))).swapaxes(0, 1))
        radii = rng.uniform(4, 5, len(centres))[distances.argmin(0)]
        masks.append((1 + distances.argmin(0)) * (distances.min(0) < radii))
        images.append((masks[-1] > 0) * (2 - distances.min(0) / 4))
    images = gaussian_filter(np.array(images), (0, 0.7, 0.7))
    return rng.normal(images, 0.15).astype(np.float32), np.array(masks)


def seams_of(field, monkeypatch):
    """The most that a probability changes when an image is labelled in patches."""
    image = cells(1, (40, 530), seed=2)[0][0]
    expected = field.predict_proba(image)
    monkeypatch.setattr(scene, "LARGEST_WHOLE_IMAGE", 100)
    monkeypatch.setattr(scene, "PATCHES", {2: (128, scene.PATCHES[2][1])})
    return abs(field.predict_proba(image) - expected).max()
