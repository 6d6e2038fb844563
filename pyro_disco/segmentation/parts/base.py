"""What a part must do, and what it is given to do it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from pyro_disco.images.data.hold_out import Fold, Tile
from pyro_disco.images.data.patches import Patch
from pyro_disco.images.data.training_set import TrainingSet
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


class Training(NamedTuple):
    """Every rank has the same, but for its private examples."""

    examples: TrainingSet
    tiles: list[Tile]
    folds: list[Fold]
    num_checked: int  # the first so many folds weigh the parts and calibrate the draws
    num_steps: int | None
    rng: np.random.Generator
    bar: tqdm


class Fitted(NamedTuple):
    by_fold: Sequence["Part"]  # at least for the checked folds; none saw its fold's held-out tiles
    finish: Callable[[], "Part"]  # gives the one that predicts; called only if the part is kept


class Part(Protocol):
    @classmethod
    def fit(cls, task: Task, training: Training) -> Fitted: ...

    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        """(*shape, L), from (*shape, channel) and label indices (*shape), −1 where unknown."""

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
