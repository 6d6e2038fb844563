"""Train the U-Net."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pyro_disco.runtime.optim import Muon, Schedule, trapezoid
from pyro_disco.runtime.ranks import current_team, local_rank
from pyro_disco.segmentation.unet.augmentation import (
    Distortion,
    Moves,
    all_moves,
    exposed,
    moved,
    zoomed,
)
from pyro_disco.segmentation.unet.crops import Crops
from pyro_disco.segmentation.unet.model import UNet

_FEWEST_STEPS = 200
_MOST_STEPS = 3200
_ENOUGH_EPOCHS = 60
_MUON_RATE = 0.02
_ADAM_RATE = 3e-3
_WARMUP_STEPS = 20
_DECAYING_SHARE = 0.7  # of a run's steps
_BATCHES_TO_PROBE = 10
_HARMLESS_RISE = 1.2  # of the held-out loss
_DISTORTED_SHARE = 0.75  # of the batches


class Augmentation(NamedTuple):
    """What is done at random to the crops that a network learns from."""

    moves: Moves = ()
    distortions: Sequence[Distortion] = ()


def usual_steps(crops: Crops) -> int:
    """From the amount of data alone, so that a seed gives the same fit on a slower machine."""
    per_step = crops.batch_size * math.prod(crops.shape)
    return int(np.clip(_ENOUGH_EPOCHS * crops.num_targets / per_step, _FEWEST_STEPS, _MOST_STEPS))


def training_device() -> torch.device:
    """The GPU that the user has set, or else this rank's own."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # A launcher may show each rank only its own GPU, or start more ranks than there are GPUs.
    return torch.device("cuda", chosen or local_rank() % torch.cuda.device_count())


class Trainer:
    """With several ranks, each draws its share of a batch, and all take the same step."""

    def __init__(
        self, network: UNet, rng: np.random.Generator, on_step: Callable[[], object]
    ) -> None:
        self._device = training_device()
        self._network = network.to(self._device)
        network.to(memory_format=network.layout)  # type: ignore[call-overload]
        self._rng = rng
        self._on_step = on_step
        hidden = set(network.hidden_weights())
        others = [weight for weight in network.parameters() if weight not in hidden]
        self._optimizers = [
            torch.optim.AdamW(others, _ADAM_RATE, betas=(0.9, 0.99), foreach=True),
            Muon(network.hidden_weights(), _MUON_RATE),
        ]

    def run(
        self, crops: Crops, augmentation: Augmentation, num_steps: int, decays: bool = True
    ) -> None:
        team = current_team()
        batch_size = max(math.ceil(crops.batch_size / team.size), 2)
        self._network.train()
        curve = trapezoid(max(num_steps, 1), _WARMUP_STEPS, _DECAYING_SHARE if decays else 0)
        schedule = Schedule(self._optimizers, curve)
        for _ in range(num_steps):
            self._network.zero_grad()
            batch = crops.batch(batch_size, augmentation.moves, self._rng)
            for distort in augmentation.distortions:
                if self._rng.random() < _DISTORTED_SHARE:
                    batch = distort(batch, crops.num_channels, self._rng)
            self._loss(*batch).backward()
            team.average_(
                [weight.grad for weight in self._network.parameters() if weight.grad is not None]
            )
            schedule.step()
            self._on_step()
        self._network.eval()
        statistics = [buffer for buffer in self._network.buffers() if buffer.is_floating_point()]
        team.average_(statistics)
        if not all(tensor.isfinite().all() for tensor in self._network.state_dict().values()):
            raise FloatingPointError("Training diverged. Check the images for extreme values.")

    @torch.no_grad()
    def harmless_augmentation(self, held_out: Crops) -> Augmentation:
        """The changes that hardly raise the loss of a network that has seen none.

        A street scene may be mirrored but not turned over, and a micrograph may be both.
        """
        size = _BATCHES_TO_PROBE * held_out.batch_size
        images, labels = batch = held_out.batch(size, (), self._rng, jitters=False)
        loss = self._loss(images, labels)
        moves = [
            move
            for move in all_moves(len(held_out.shape))
            if self._loss(moved(images, [move]), moved(labels, [move])) <= _HARMLESS_RISE * loss
        ]
        # Scenes that have an up show things at all distances. Views from above have one scale.
        has_an_up = len(moves) < len(all_moves(len(held_out.shape)))
        distortions = [
            distort
            for distort in ((zoomed, exposed) if has_an_up else (exposed,))
            if self._loss(*distort(batch, held_out.num_channels, self._rng))
            <= _HARMLESS_RISE * loss
        ]
        return current_team().gather(Augmentation(moves, distortions))[0]

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self._network(images.to(self._device))
        return cross_entropy(logits, labels.to(self._device), ignore_index=-1)
