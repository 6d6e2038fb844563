"""Give the training images their features, once for all the heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.data.keys import key_of_image
from pyro_disco.runtime.ranks import side_by_side
from pyro_disco.segmentation.encoder.backbone import Backbone
from pyro_disco.segmentation.encoder.content import Content
from pyro_disco.segmentation.encoder.encoder import Encoder
from pyro_disco.segmentation.encoder.feature_map import FeatureMap
from pyro_disco.segmentation.parts.base import Task
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.augmentation import Augmentation, all_changes

_MOST_VARIANTS = 2
_CELLS_OF_VARIANTS = 2**16  # in all. More images than that vary by themselves.


def encode(
    backbone: Backbone,
    task: Task,
    scenes: Sequence[Scene],
    num_shared: int,
    rng: np.random.Generator,
    bar: tqdm,
) -> tuple[Encoder, list[Scene]]:
    """All ranks hold the first ``num_shared`` scenes."""
    bar.set_description("Encoding the images")
    shared = list({key_of_image(one.image): one.image for one in scenes[:num_shared]}.values())
    standardize = task.features.standardization
    encoder = Encoder.fit(backbone, standardize, shared, by_slices=task.by_slices).of_first_rank()
    return encoder, with_features(encoder, scenes, rng, bar)


def with_features(
    encoder: Encoder, scenes: Sequence[Scene], rng: np.random.Generator, bar: tqdm
) -> list[Scene]:
    """An image that comes with several masks is encoded once."""
    keys = [key_of_image(scene.image) for scene in scenes]
    images = list({key: scene.image for key, scene in zip(keys, scenes, strict=True)}.values())
    bar.reset(len(images))
    num_cells = sum(image[..., 0].size for image in images) / encoder.cell**2
    num_variants = min(int(_CELLS_OF_VARIANTS / num_cells), _MOST_VARIANTS)
    seed = int(rng.integers(2**62))

    def encoded(number: int) -> dict[str, Any]:
        own_rng = np.random.default_rng([seed, number])
        variants = tuple(_variant(encoder, images[number], own_rng) for _ in range(num_variants))
        bar.update()
        return {"features": encoder(images[number]), "variants": variants}

    of_key = dict(zip(dict.fromkeys(keys), side_by_side(encoded, range(len(images))), strict=True))
    return [scene._replace(**of_key[key]) for key, scene in zip(keys, scenes, strict=True)]


def knowing(encoder: Encoder, scenes: Sequence[Scene], units: Sequence[int]) -> Encoder:
    """One that takes these scenes' content as the usual."""
    maps = [scene.features for scene in scenes if scene.features]
    return replace(encoder, content=Content.of(maps, units))


def _variant(encoder: Encoder, image: np.ndarray, rng: np.random.Generator) -> FeatureMap:
    """The features of a mirrored copy with another gain, tint and blur, mirrored back."""
    count = image.shape[-1]
    changed = Augmentation([], all_changes(count)).changed(encoder.standardize(image), rng)
    as_it_is = replace(encoder, standardize=Standardization([0] * count, [1] * count, False))
    features = as_it_is(np.flip(changed, -2))
    return features._replace(values=features.values.flip(-2))
