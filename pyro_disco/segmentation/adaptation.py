"""Train copies of the heads a little further, on a few images of a new batch."""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from pyro_disco.images.data.hold_out import Fold, group_folds, grouped_tiles
from pyro_disco.images.data.training_set import Example
from pyro_disco.images.io.no_data import filled
from pyro_disco.runtime.ranks import side_by_side
from pyro_disco.segmentation.blend import fit_blend
from pyro_disco.segmentation.encoding import knowing, with_features
from pyro_disco.segmentation.marginals import Marginals, with_given
from pyro_disco.segmentation.parts.heads import Heads
from pyro_disco.segmentation.scene import Scene, patch_by_patch
from pyro_disco.segmentation.unet.augmentation import Augmentation
from pyro_disco.segmentation.unet.training import Trainer

_MOST_HEADS = 5
_NUM_STEPS = 120
_RATE = 0.3  # of the first training's
_CHANGES = {"gain": 0.4}


def tune_heads(
    marginals: Marginals, examples: Sequence[Example], rng: np.random.Generator, bar: tqdm
) -> tuple[Marginals, list[np.ndarray]]:
    """And each example's probabilities, by the head that left it out."""
    first = marginals.parts["network"]
    assert isinstance(first, Heads)
    folds = [fold for fold in group_folds(grouped_tiles(examples), _MOST_HEADS) if fold.held_out]
    heads = copy.deepcopy(first)
    members = (first.heads[number % len(first.heads)] for number in range(len(folds)))
    heads.members = nn.ModuleList(map(copy.deepcopy, members))
    scenes = [Scene(filled(one.image), one.given, one.patch) for one in examples]
    if encoder := marginals.encoder:
        scenes = with_features(encoder, scenes, rng, bar)
        encoder = knowing(encoder, scenes, [example.group for example in examples])

    targets = [example.labels for example in examples]
    crops_of = heads.cropper(scenes, targets)
    seed = int(rng.integers(2**62))
    trainers = [
        Trainer(
            head,
            crops_of(fold.train),
            None,
            _NUM_STEPS,
            [seed, n],
            _RATE,
            heads.emphasis,
        )
        for n, (head, fold) in enumerate(zip(heads.heads, folds, strict=True))
    ]
    bar.reset(_NUM_STEPS * len(trainers))
    bar.set_description("Adapting the heads")
    augmentation = Augmentation(heads.moves, _CHANGES)
    side_by_side(lambda trainer: trainer.run(augmentation, 1.0, bar.update), trainers)
    head_of = _head_of_each_image(folds)

    def held_out(number: int) -> np.ndarray:
        return patch_by_patch(
            partial(heads.logits_of, head_of[number]), scenes[number], heads.by_slices
        )

    logits = side_by_side(held_out, range(len(examples)))
    blend, _ = fit_blend(logits, targets)
    pairs = zip(logits, scenes, strict=True)
    probabilities = [with_given(blend({"network": one}), scene.given) for one, scene in pairs]
    heads.to(next(first.parameters()))
    return Marginals({"network": heads}, blend, encoder), probabilities


def _head_of_each_image(folds: Sequence[Fold]) -> dict[int, int]:
    return {tile.image: number for number, fold in enumerate(folds) for tile in fold.held_out}
