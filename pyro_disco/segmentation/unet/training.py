"""Train one head."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pyro_disco.images.measures.scores import brier_scores
from pyro_disco.runtime.optim import Muon, Schedule, trapezoid
from pyro_disco.runtime.ranks import current_team, training_device
from pyro_disco.runtime.threads import stop_if_cancelled
from pyro_disco.segmentation.unet.augmentation import Augmentation
from pyro_disco.segmentation.unet.crops import Batch, Crops
from pyro_disco.segmentation.unet.model import Head

_FEWEST_STEPS = 200
_MOST_STEPS = 1500
_ENOUGH_EPOCHS = 60
_MUON_RATE = 0.02
_ADAM_RATE = 8e-3
_WARMUP_STEPS = 20
_DECAYING_SHARE = 0.7  # of the steps
_WITHOUT_FEATURES = 0.2  # of the crops, so that a head can do without the encoder
# Features are computed once, so noise stands in for what other images would do to them.
_NOISE_OF_A_CROP = 0.6
_NOISE_OF_A_BLOCK = 0.7


def usual_steps(crops: Crops) -> int:
    """From the amount of data alone, so that a seed gives the same fit on a slower machine."""
    per_step = crops.batch_size * math.prod(crops.shape)
    return int(np.clip(_ENOUGH_EPOCHS * crops.num_targets / per_step, _FEWEST_STEPS, _MOST_STEPS))


class Trainer:
    """Of one head. With several ranks, each draws its share of a batch, and all take one step."""

    def __init__(
        self,
        head: Head,
        crops: Crops,
        held_out: Crops | None,
        num_steps: int,
        seed: Sequence[int],
        rate: float = 1.0,
        emphasis: Sequence[float] | None = None,
    ) -> None:
        self._team = current_team()
        self._device = training_device()
        self.head = head.to(self._device)
        head.to(memory_format=head.layout)  # type: ignore[call-overload]
        self._emphasis = head.last.weight.new_tensor(emphasis) if emphasis else None
        self.crops = crops
        self.held_out = held_out
        self.num_steps = num_steps
        self._num_taken = 0
        self._rng = np.random.default_rng(seed)
        self._probing_seed, torch_seed = self._rng.integers(2**62, size=2).tolist()
        self._generator = torch.Generator().manual_seed(torch_seed)
        hidden = set(head.hidden_weights())
        others = [weight for weight in head.parameters() if weight not in hidden]
        optimizers = [
            torch.optim.AdamW(
                others, rate * _ADAM_RATE, (0.9, 0.99), fused=self._device.type == "cpu"
            ),
            Muon(head.hidden_weights(), rate * _MUON_RATE),
        ]
        self._schedule = Schedule(optimizers, trapezoid(num_steps, _WARMUP_STEPS, _DECAYING_SHARE))

    def run(self, augmentation: Augmentation, share: float, on_step: Callable[[], object]) -> None:
        """Until that share of all the steps is taken."""
        batch_size = max(math.ceil(self.crops.batch_size / self._team.size), 2)
        self.head.train()
        while self._num_taken < share * self.num_steps:
            stop_if_cancelled()
            self.head.zero_grad()
            batch = self._with_noise(self.crops.batch(batch_size, augmentation, self._rng))
            logits, labels = self._logits(batch), batch.labels.to(self._device)
            if self._emphasis is not None:  # which would else lean the probabilities its way
                logits = logits + self._emphasis.log().view(-1, *[1] * (labels.ndim - 1))
            total = cross_entropy(logits, labels, self._emphasis, ignore_index=-1, reduction="sum")
            (total / max(int((batch.labels >= 0).sum()), 1)).backward()
            self._team.average_(
                [weight.grad for weight in self.head.parameters() if weight.grad is not None]
            )
            self._schedule.step()
            self._num_taken += 1
            on_step()
        self.head.eval()
        self._team.average_([stat for stat in self.head.buffers() if stat.is_floating_point()])
        if not all(tensor.isfinite().all() for tensor in self.head.state_dict().values()):
            raise FloatingPointError("Training diverged. Check the images for extreme values.")

    @torch.no_grad()
    def held_out_scores(
        self, augmentations: Sequence[Augmentation], num_batches: int
    ) -> list[float]:
        """Brier scores, on crops from the same places."""
        if self.held_out is None:
            return []
        size = self.held_out.batch_size * num_batches
        scores = []
        for augmentation in augmentations:
            batch = self.held_out.batch(
                size, augmentation, np.random.default_rng(self._probing_seed)
            )
            chances = self._logits(batch).softmax(1).movedim(1, -1).cpu().numpy()
            labels = batch.labels.numpy()
            squares = brier_scores(chances[labels >= 0], labels[labels >= 0])
            scores.append(float(squares.sum() / max(len(squares), 1)))
        return scores

    def _logits(self, batch: Batch) -> Tensor:
        features = None if batch.features is None else batch.features.to(self._device)
        return self.head(batch.images.to(self._device), features)

    def _with_noise(self, batch: Batch) -> Batch:
        if batch.features is None:
            return batch
        features = batch.features.movedim(1, -1)
        count, *blocks, width = features.shape
        draw = partial(torch.randn, generator=self._generator, device="cpu")
        features.add_(draw(count, *[1] * len(blocks), width), alpha=_NOISE_OF_A_CROP)
        features.add_(draw(*blocks, width), alpha=_NOISE_OF_A_BLOCK)
        features[torch.from_numpy(self._rng.random(count) < _WITHOUT_FEATURES)] = 0
        return batch
