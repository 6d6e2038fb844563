"""The U-Nets that a DiscoField trains, as a part."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.data.hold_out import Tile, grouped_tiles
from pyro_disco.images.data.patches import Patch
from pyro_disco.images.data.training_set import TrainingSet
from pyro_disco.runtime.checks import require
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.parts.base import (
    Arrays,
    Fitted,
    Task,
    Training,
    logits_as_array,
    state_as_arrays,
    state_from_arrays,
)
from pyro_disco.segmentation.unet.augmentation import all_moves, moved, views_to_average
from pyro_disco.segmentation.unet.crops import Crops
from pyro_disco.segmentation.unet.model import UNet
from pyro_disco.segmentation.unet.training import Augmentation, Trainer, usual_steps

_FARTHEST_INPUT = 16  # standard deviations, as for the trees
_PROBING_SHARE = 0.2  # of the steps up to the check, which come before any flips


@dataclass(frozen=True)
class NetworkInputs:
    """Standardised channels, and one for each class if the field learns from given labels."""

    standardize: Standardization
    num_given_channels: int

    def __call__(self, image: np.ndarray, given: np.ndarray) -> Tensor:
        """(C, *shape)"""
        one_hot = given[..., None] == np.arange(self.num_given_channels)
        channels = [self.standardize(image).clip(-_FARTHEST_INPUT, _FARTHEST_INPUT), one_hot]
        return torch.from_numpy(np.concatenate(channels, -1, dtype=np.float32)).movedim(-1, 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "features" in state:  # in a pickle of 0.1
            state["standardize"] = state.pop("features").standardization
        vars(self).update(state)


class TrainedNetwork(nn.Module):
    """It averages over its U-Nets, and over the flips that they were trained with."""

    def __init__(self, task: Task, seed: int, count: int = 1) -> None:
        super().__init__()
        self.inputs = _inputs_for(task)
        self.moves: list[int] = []
        num_channels = task.features.num_channels + self.inputs.num_given_channels
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            sizes = num_channels, task.num_labels, task.features.num_axes
            self.members = nn.ModuleList(UNet(*sizes).float() for _ in range(count))

    @property
    def unets(self) -> list[UNet]:
        return [member for member in self.members if isinstance(member, UNet)]

    @classmethod
    def fit(cls, task: Task, training: Training) -> Fitted:
        """One for each checked fold. The first finds out which augmentations do no harm."""
        examples, bar = training.examples, training.bar
        inputs = _inputs_for(task)
        all_crops = _crops_of_rank(examples, training.tiles, inputs)
        bar.total = training.num_steps or max(current_team().gather(usual_steps(all_crops)))
        num_steps = math.ceil(bar.total / 2)
        bar.set_description("Training the network")
        networks: list[TrainedNetwork] = []
        augmentation = Augmentation()
        for train, held_out in training.folds[: training.num_checked]:
            network = cls(task, int(training.rng.integers(2**62)))
            trainer = network._trainer(training)
            crops = _crops_of_rank(examples, train, inputs)
            probing_steps = 0
            if held_out and not networks:
                probing_steps = round(_PROBING_SHARE * num_steps)
                trainer.run(crops, augmentation, probing_steps, decays=False)
                augmentation = trainer.harmless_augmentation(
                    Crops(examples.shared, held_out, inputs)
                )
            trainer.run(crops, augmentation, num_steps - probing_steps)
            network.moves = list(augmentation.moves)
            networks.append(network)

        def finish() -> TrainedNetwork:
            first, *others = networks
            first.members.extend(unet for network in others for unet in network.unets)
            if not examples.is_scarce:
                bar.set_description("Training the network on all images")
                first._trainer(training).run(all_crops, augmentation, num_steps)
            return first.cpu()

        return Fitted(networks, finish)

    @torch.no_grad()
    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        self.eval()
        inputs = self.inputs(image, given)[None].to(self.unets[0].head.weight)
        views = list(product(self.unets, views_to_average(self.moves)))
        total = sum(moved(unet(moved(inputs, flips)), flips)[0] for unet, flips in views)
        return logits_as_array(torch.as_tensor(total) / len(views))

    def save(self) -> tuple[dict[str, Any], Arrays]:
        return {"num_unets": len(self.unets), "moves": self.moves}, state_as_arrays(self.members)

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        require(settings["num_unets"] in (1, 2), "network")
        network = cls(task, seed=0, count=settings["num_unets"])
        network.moves = [int(move) for move in settings["moves"]]
        require(set(network.moves) <= set(all_moves(task.features.num_axes)), "moves")
        state = state_from_arrays(arrays, network.members) or {}
        require(state and all(tensor.isfinite().all() for tensor in state.values()), "network")
        network.members.load_state_dict(state)
        return network

    def _trainer(self, training: Training) -> Trainer:
        team = current_team()
        return Trainer(self.unets[0], training.rng.spawn(team.size)[team.rank], training.bar.update)


def _inputs_for(task: Task) -> NetworkInputs:
    return NetworkInputs(task.features.standardization, task.num_labels if task.has_given else 0)


def _crops_of_rank(examples: TrainingSet, tiles: list[Tile], inputs: NetworkInputs) -> Crops:
    """Of this rank's share of these shared tiles, and of all its private images."""
    share = current_team().share_of(tiles) or tiles
    if any((example.targets() >= 0).any() for example in examples.private):
        first = len(examples.shared)
        private = grouped_tiles(examples.private)
        share = share + [tile._replace(image=first + tile.image) for tile in private]
    return Crops(examples.shared + examples.private, share, inputs)
