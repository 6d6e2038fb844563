"""Train the U-Net."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.crops import Crops
from pyro_disco.segmentation.muon import Muon
from pyro_disco.segmentation.symmetries import Moves, all_moves, moved
from pyro_disco.segmentation.unet import UNet

_FEWEST_STEPS = 150
_MOST_STEPS = 1800
_ENOUGH_EPOCHS = 50
_MUON_RATE = 0.02
_ADAM_RATE = 3e-3
_WARMUP_STEPS = 20
_DECAYING_SHARE = 0.7  # of a run's steps
_BATCHES_TO_PROBE = 6
_HARMLESS_RISE = 1.2  # of the held-out loss


def usual_steps(crops: Crops) -> int:
    """From the amount of data alone, so that a seed gives the same fit on a slower machine."""
    per_step = crops.batch_size * math.prod(crops.shape)
    return int(np.clip(_ENOUGH_EPOCHS * crops.num_targets / per_step, _FEWEST_STEPS, _MOST_STEPS))


def training_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
        self._muon = Muon(network.hidden_weights())
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.99), foreach=True)

    def run(self, crops: Crops, moves: Moves, num_steps: int, decays: bool = True) -> None:
        team = current_team()
        batch_size = max(math.ceil(crops.batch_size / team.size), 2)
        self._network.train()
        for step in range(num_steps):
            self._network.zero_grad()
            self._loss(*crops.batch(batch_size, moves, self._rng)).backward()
            team.average_([own.grad for own in self._network.parameters() if own.grad is not None])
            decay = (1 - step / num_steps) / _DECAYING_SHARE if decays else 1
            share = min((step + 1) / _WARMUP_STEPS, decay, 1)
            self._adam.param_groups[0]["lr"] = share * _ADAM_RATE
            self._adam.step()
            self._muon.step(share * _MUON_RATE)
            self._on_step()
        self._network.eval()
        statistics = [own for own in self._network.buffers() if own.is_floating_point()]
        team.average_(statistics)
        if not all(own.isfinite().all() for own in self._network.state_dict().values()):
            raise FloatingPointError("Training diverged. Check the images for extreme values.")

    @torch.no_grad()
    def harmless_moves(self, held_out: Crops) -> list[int]:
        """Those that hardly raise the loss of a network that has seen none.

        A street scene may be mirrored but not turned over, and a micrograph may be both.
        """
        size = _BATCHES_TO_PROBE * held_out.batch_size
        images, labels = held_out.batch(size, (), self._rng, jitters=False)
        most = _HARMLESS_RISE * self._loss(images, labels)
        moves = [
            move
            for move in all_moves(len(held_out.shape))
            if self._loss(moved(images, [move]), moved(labels, [move])) <= most
        ]
        return current_team().gather(moves)[0]

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self._network(images.to(self._device))
        return cross_entropy(logits, labels.to(self._device), ignore_index=-1)
