"""A network that the user has trained, as a part."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.runtime.checks import WrongNetworkError
from pyro_disco.segmentation.parts.base import (
    Arrays,
    Task,
    logits_as_array,
    state_as_arrays,
    state_from_arrays,
)
from pyro_disco.segmentation.scene import Scene


class UsersNetwork(nn.Module):
    """It gets the image's values as they are, as floats with the channels first."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        assert task.module is not None
        self.module = copy.deepcopy(task.module)  # which cannot drift from its calibration
        self.num_labels = task.num_labels

    def save(self) -> tuple[dict[str, Any], Arrays]:
        return {}, state_as_arrays(self.module)

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        network = cls(task)
        state = state_from_arrays(arrays, network.module)
        if state is None:
            raise WrongNetworkError(
                "network has other weights than the one that this DiscoField was fitted with. Pass "
                "a module of the same architecture."
            )
        network.module.load_state_dict(state)
        return network

    @torch.no_grad()
    def logits(self, scene: Scene) -> np.ndarray:
        self.module.eval()
        inputs = torch.from_numpy(scene.image.astype(np.float32)).movedim(-1, 0)[None].contiguous()
        like = next(
            (weight for weight in self.module.parameters() if weight.is_floating_point()), inputs
        )
        output = self.module(inputs.to(like))
        if isinstance(output, Mapping) and "out" in output:  # as torchvision's models give it
            output = output["out"]
        self._check(output, inputs)
        return logits_as_array(_to_logits(output[0].float()))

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


def _to_logits(output: Tensor) -> Tensor:
    """One channel is the second of two classes. A last softmax is undone."""
    if len(output) == 1:
        return torch.cat([torch.zeros_like(output), output])
    are_chances = (output >= 0).all() and ((output.sum(0) - 1).abs() < 1e-3).all()
    return output.log() if are_chances else output
