"""The parts of a DiscoField. Each turns an image into logits (*shape, L)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.images.patches import Patch
from pyro_disco.segmentation.symmetries import moved, views_to_average
from pyro_disco.segmentation.unet import UNet
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Stage, set_energies

_FARTHEST_INPUT = 16  # standard deviations, as for the trees
_LOWEST_LOGIT = -100.0  # below the highest


@dataclass(frozen=True)
class NetworkInputs:
    """Standardised channels, and one for each class if the field learns from given labels."""

    features: IntensityTests
    num_given_channels: int

    def __call__(self, image: np.ndarray, given: np.ndarray) -> Tensor:
        """(C, *shape)"""
        standard = self.features._standardised(image)
        one_hot = given[..., None] == np.arange(self.num_given_channels)
        channels = [standard.clip(-_FARTHEST_INPUT, _FARTHEST_INPUT), one_hot]
        return torch.from_numpy(np.concatenate(channels, -1, dtype=np.float32)).movedim(-1, 0)

    @property
    def num_channels(self) -> int:
        return self.features.num_channels + self.num_given_channels


class TrainedNetwork(nn.Module):
    """Ours. It averages over its U-Nets, and over the flips that they were trained with."""

    def __init__(self, inputs: NetworkInputs, num_labels: int, seed: int, count: int = 1) -> None:
        super().__init__()
        self.inputs = inputs
        self.moves: list[int] = []
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            sizes = inputs.num_channels, num_labels, inputs.features.num_axes
            self.members = nn.ModuleList(UNet(*sizes).float() for _ in range(count))

    @staticmethod
    def averaging(networks: Sequence["TrainedNetwork"]) -> "TrainedNetwork":
        """It takes the first one over."""
        first, *others = networks
        first.members.extend(unet for own in others for unet in own.unets)
        return first

    @property
    def unets(self) -> list[UNet]:
        return [own for own in self.members if isinstance(own, UNet)]

    @torch.no_grad()
    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        self.eval()
        inputs = self.inputs(image, given)[None].to(self.unets[0].head.weight)
        views = list(product(self.unets, views_to_average(self.moves)))
        total = sum(moved(unet(moved(inputs, flips)), flips)[0] for unet, flips in views)
        return _as_array(torch.as_tensor(total) / len(views))


class UsersNetwork(nn.Module):
    """It gets the image's values as they are, as floats with the channels first."""

    def __init__(self, module: nn.Module, num_labels: int) -> None:
        super().__init__()
        self.module = module
        self.num_labels = num_labels

    @torch.no_grad()
    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        self.module.eval()
        inputs = torch.from_numpy(image.astype(np.float32)).movedim(-1, 0)[None].contiguous()
        weight = next((own for own in self.module.parameters() if own.is_floating_point()), inputs)
        output = self.module(inputs.to(weight))
        if isinstance(output, Mapping) and "out" in output:  # as torchvision's models give it
            output = output["out"]
        self._check(output, inputs)
        return _as_array(_to_logits(output[0].float()))

    def _check(self, output: object, inputs: Tensor) -> None:
        expected = (1, self.num_labels, *inputs.shape[2:])
        allowed = [expected, (1, 1, *expected[2:])] if self.num_labels == 2 else [expected]
        if not isinstance(output, Tensor) or output.shape not in allowed:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"network turned an image of shape {tuple(inputs.shape)} into {found}, and not "
                f"{expected}. It must give each pixel a logit for each of the {self.num_labels} "
                "classes in labels, in ascending order."
            )
        if output.isnan().any() or output.isposinf().any():
            raise ValueError(
                "network gave NaN or infinite logits. It gets the images as you pass them, so put "
                "any scaling into the module."
            )


@dataclass(frozen=True)
class BoostedTrees:
    features: IntensityTests
    ensemble: Stage
    num_labels: int

    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        known = [given]
        table = PixelTable.build(self.features, [image], known, known, self.num_labels, 0, [patch])
        set_energies(table, self.ensemble, ~table.is_given)
        return -table.view(table.boosted, 0)


def _to_logits(output: Tensor) -> Tensor:
    """One channel is the second of two classes. A last softmax is undone."""
    if len(output) == 1:
        return torch.cat([torch.zeros_like(output), output])
    are_chances = (output >= 0).all() and ((output.sum(0) - 1).abs() < 1e-3).all()
    return output.log() if are_chances else output


def _as_array(logits: Tensor) -> np.ndarray:
    lowered = (logits - logits.amax(0)).float().clamp(min=_LOWEST_LOGIT)
    return lowered.movedim(0, -1).cpu().numpy()
