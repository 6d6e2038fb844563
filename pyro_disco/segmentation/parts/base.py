"""What a part must do, and what it is given to do it."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.segmentation.scene import Scene
from pyro_disco.trees.features.intensity import IntensityTests

Arrays = dict[str, np.ndarray]

_LOWEST_LOGIT = -100.0  # below the highest
_NETWORK = "network."


class Task(NamedTuple):
    """What a part needs to know both to be fitted and to be loaded."""

    features: IntensityTests  # calibrated
    num_labels: int
    has_given: bool
    module: nn.Module | None  # the user's
    num_features: int = 0  # of the encoder
    parts_objects: bool = False
    by_slices: bool = False  # whether the heads take a volume's thick slices as images


class Part(Protocol):
    def logits(self, scene: Scene) -> np.ndarray:
        """(*shape, L); or (member, *shape, L) for an ensemble, which is then the only part."""

    def save(self) -> tuple[dict[str, Any], Arrays]:
        """Settings that JSON can hold, and arrays. Their keys are the file format."""

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> "Part":
        """Raises unless they are consistent."""


def logits_as_array(logits: Tensor) -> np.ndarray:
    """From (L, *shape)."""
    lowered = (logits - logits.amax(0)).float().clamp(min=_LOWEST_LOGIT)
    return lowered.movedim(0, -1).cpu().numpy()


def state_as_arrays(module: nn.Module) -> Arrays:
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in module.state_dict(prefix=_NETWORK).items()
    }


def state_from_arrays(arrays: Arrays, module: nn.Module) -> dict[str, Tensor] | None:
    """None unless it has the module's names and shapes. The file gives a scalar one axis."""
    saved = {
        name.removeprefix(_NETWORK): array
        for name, array in arrays.items()
        if name.startswith(_NETWORK)
    }
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if {name: array.shape for name, array in saved.items()} != {
        name: tuple(shape) or (1,) for name, shape in shapes.items()
    }:
        return None
    return {name: torch.from_numpy(array).reshape(shapes[name]) for name, array in saved.items()}
