"""The U-Nets in models of format 3, as a part. They predict, and are no longer trained."""

from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from pyro_disco.runtime.checks import require
from pyro_disco.segmentation.parts.base import Arrays, Task, logits_as_array, state_as_arrays
from pyro_disco.segmentation.parts.heads import load_members
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.augmentation import moved, views_to_average
from pyro_disco.segmentation.unet.inputs import NetworkInputs, centres
from pyro_disco.segmentation.unet.model import UNet


class TrainedNetwork(nn.Module):
    """It averages over its U-Nets, and over the flips that they were trained with."""

    def __init__(self, task: Task, count: int) -> None:
        super().__init__()
        num_axes = task.features.num_axes
        num_given = task.num_labels if task.has_given else 0
        self.inputs = NetworkInputs(task.features.standardization, num_given)
        self.moves: list[int] = []
        sizes = self.inputs.count, task.num_labels, num_axes
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            self.members = nn.ModuleList(UNet(*sizes).float() for _ in range(count))

    @torch.no_grad()
    def logits(self, scene: Scene) -> np.ndarray:
        self.eval()
        pixels = torch.from_numpy(self.inputs(scene, list(map(centres, scene.given.shape))))
        inputs = pixels.movedim(-1, 0)[None].to(next(self.parameters()))
        views = list(product(self.members, views_to_average(self.moves)))
        total = sum(moved(unet(moved(inputs, flips)), flips)[0] for unet, flips in views)
        return logits_as_array(torch.as_tensor(total) / len(views))

    def save(self) -> tuple[dict[str, Any], Arrays]:
        return {"num_unets": len(self.members), "moves": self.moves}, state_as_arrays(self.members)

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        require(settings["num_unets"] in (1, 2), "network")
        network = cls(task, settings["num_unets"])
        network.moves = load_members(network.members, task, settings, arrays)
        return network
