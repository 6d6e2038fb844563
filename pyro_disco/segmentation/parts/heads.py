"""The small networks that a DiscoField trains, as a part. Each leaves one fold out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.data.hold_out import Fold, Tile, grouped_tiles
from pyro_disco.images.data.training_set import TrainingSet
from pyro_disco.runtime.checks import require
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.parts.base import (
    Arrays,
    Task,
    logits_as_array,
    state_as_arrays,
    state_from_arrays,
)
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.augmentation import all_moves, moved, views_to_average
from pyro_disco.segmentation.unet.crops import Crops
from pyro_disco.segmentation.unet.inputs import NetworkInputs, centres
from pyro_disco.segmentation.unet.model import FEATURE_STRIDE, Head, padded_shape
from pyro_disco.segmentation.unet.stages import train
from pyro_disco.segmentation.unet.training import Trainer, usual_steps

_MOST_HEADS = 16
_OF_OBJECTS = (1.0, 1.0, 6.0)  # a seam has few pixels, and decides a count


class Heads(nn.Module):
    """Each sees the image flipped in its own way. Thick slices are images to it."""

    by_slices = False
    emphasis: tuple[float, ...] | None = None  # of each label in the loss

    def __init__(self, task: Task, count: int, seed: int) -> None:
        super().__init__()
        features = task.features
        num_given = task.num_labels if task.has_given else 0
        self.by_slices = task.by_slices
        self.emphasis = _OF_OBJECTS if task.parts_objects else None
        means, scales, compresses = features.standardization
        copies = 3 if task.by_slices else 1
        standardize = Standardization([*means] * copies, [*scales] * copies, compresses)
        self.inputs = NetworkInputs(standardize, num_given)
        self.moves: list[int] = []
        sizes = self.inputs.count, task.num_labels, features.num_axes - task.by_slices
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.members = nn.ModuleList(
                Head(*sizes, task.num_features).float() for _ in range(count)
            )

    @property
    def heads(self) -> list[Head]:
        return [member for member in self.members if isinstance(member, Head)]

    def fit(
        self,
        examples: TrainingSet,
        scenes: Sequence[Scene],
        folds: Sequence[Fold],
        num_steps: int | None,
        rng: np.random.Generator,
        bar: tqdm,
    ) -> None:
        """:param scenes: of the shared examples, and then of the private ones."""
        team = current_team()
        targets = [example.targets() for example in examples.shared + examples.private]
        private = _private_tiles(examples)
        seed = int(rng.integers(2**62))
        crops_of = self.cropper(scenes, targets)
        crops = [crops_of((team.share_of(tiles) or tiles) + private) for tiles, _ in folds]
        checks = [crops_of(held_out) if held_out else None for _, held_out in folds]
        count = num_steps or max(team.gather(usual_steps(crops[0])))
        trainers = [
            Trainer(
                head,
                crops[number],
                checks[number],
                count,
                [seed, number, team.rank],
                emphasis=self.emphasis,
            )
            for number, head in enumerate(self.heads)
        ]
        bar.reset(count * len(trainers))
        bar.set_description("Training the heads")
        self.moves = list(train(trainers, scenes[0].image.shape[-1], bar.update).moves)

    def cropper(
        self, scenes: Sequence[Scene], targets: Sequence[np.ndarray]
    ) -> Callable[[Sequence[Tile]], Crops]:
        """From some tiles of these scenes to their crops."""
        if not self.by_slices:
            return partial(Crops, scenes, targets, inputs=self.inputs)
        slices = [one for scene in scenes for one in scene.slices()]
        of_slices = [one for volume in targets for one in volume]
        firsts = np.cumsum([0, *map(len, targets)])

        def crops_of(tiles: Sequence[Tile]) -> Crops:
            parts = [
                Tile(firsts[image] + place, window[1:])
                for image, window, _ in tiles
                for place in range(window[0].start, window[0].stop)
            ]
            return Crops(slices, of_slices, parts, self.inputs)

        return crops_of

    @property
    def reads_features(self) -> bool:
        return self.heads[0].reader is not None

    def drop_features(self) -> None:
        for head in self.heads:
            head.reader = None

    def logits(self, scene: Scene) -> np.ndarray:
        """(head, *shape, L)"""
        return self._logits(range(len(self.members)), scene)

    def logits_of(self, number: int, scene: Scene) -> np.ndarray:
        return self._logits([number], scene)[0]

    @torch.no_grad()
    def _logits(self, numbers: Sequence[int], scene: Scene) -> np.ndarray:
        if scene.given.ndim > self.heads[0].num_axes:
            return np.stack([self._logits(numbers, one) for one in scene.slices()], 1)
        self.eval()
        shape = padded_shape(scene.given.shape)
        like = self.heads[0].last.weight

        def as_batch(values: Tensor) -> Tensor:
            return values[None].movedim(-1, 1).to(like)

        image = as_batch(torch.from_numpy(self.inputs(scene, list(map(centres, shape)))))
        features = []
        if scene.features is not None:
            features = [as_batch(scene.features.at([centres(n, FEATURE_STRIDE) for n in shape]))]
        views = views_to_average(self.moves)

        def of_head(number: int) -> np.ndarray:
            flips = views[number % len(views)]
            inputs = [moved(values, flips) for values in (image, *features)]
            logits = moved(self.heads[number](*inputs)[0], flips)
            return logits_as_array(logits[:, *map(slice, scene.given.shape)])

        return np.stack(list(map(of_head, numbers)))

    def save(self) -> tuple[dict[str, Any], Arrays]:
        settings = {
            "num_heads": len(self.members),
            "moves": self.moves,
            "by_slices": self.by_slices,
        }
        return settings, state_as_arrays(self.members)

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        require(1 <= settings["num_heads"] <= _MOST_HEADS, "network")
        task = task._replace(by_slices=bool(settings.get("by_slices")))
        require(task.features.num_axes - task.by_slices >= 2, "network")
        heads = cls(task, settings["num_heads"], seed=0)
        heads.moves = load_members(heads.members, task, settings, arrays)
        return heads


def load_members(
    members: nn.Module, task: Task, settings: dict[str, Any], arrays: Arrays
) -> list[int]:
    """Returns the moves that they were trained with."""
    moves = [int(move) for move in settings["moves"]]
    require(set(moves) <= set(all_moves(task.features.num_axes)), "moves")
    state = state_from_arrays(arrays, members) or {}
    require(state and all(tensor.isfinite().all() for tensor in state.values()), "network")
    members.load_state_dict(state)
    return moves


def _private_tiles(examples: TrainingSet) -> list[Tile]:
    if not any((example.targets() >= 0).any() for example in examples.private):
        return []
    first = len(examples.shared)
    return [tile._replace(image=first + tile.image) for tile in grouped_tiles(examples.private)]
