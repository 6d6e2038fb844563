"""The paper's training: SGD with momentum under weight decay C, watched by the validation loss."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyro_disco import DiscoNet, EnergyScoreELBO, decide, energy_score
from pyro_disco.dissimilarities import Euclidean
from pyro_disco.experiments.hands.frames import HALF_CUBE, Frames, Split
from pyro_disco.experiments.hands.networks import (
    Discriminator,
    PointNet,
    disco_net,
    draw_poses,
    initialise,
)
from pyro_disco.runtime.progress import progress_bar

_VALIDATION_DRAWS = 100
_DIVERGED = 1e4  # a loss in half cubes, which no working network comes near


class Schedule(NamedTuple):
    batch_size: int
    epochs: float
    num_checks: int  # of the validation loss
    warm: bool = False  # see initialise


class Trial(NamedTuple):
    network: nn.Module
    decay: float
    seed: int
    curve: list[
        tuple[float, float]
    ]  # epochs and validation losses in mm, which end at infinity if it diverged

    @property
    def final_loss(self) -> float:
        return self.curve[-1][1]

    @property
    def has_learnt(self) -> bool:
        return self.final_loss < self.curve[0][1]


Learner = tuple[
    nn.Module, Callable[[Frames], float]
]  # a network, and a step of its training that returns the loss


def base_learner(decay: float, warm: bool) -> Learner:
    network = initialise(PointNet(), warm)
    optimizer = _sgd(network, decay)

    def step(batch: Frames) -> float:
        return _descend(
            optimizer,
            energy_score(network(batch.crops)[None], batch.poses, event_dim=2, gamma=0).mean(),
        )

    return network, step


def disco_learner(gamma: float, decay: float, warm: bool) -> Learner:
    network = initialise(disco_net(), warm)
    optimizer = _sgd(network, decay)
    elbo = EnergyScoreELBO(num_samples=2, gamma=gamma, weight=1, max_plate_nesting=1)

    def model(batch: Frames) -> None:
        with pyro.plate("frames", len(batch)):
            pyro.sample("pose", network(batch.crops), obs=batch.poses)

    def step(batch: Frames) -> float:
        return _descend(
            optimizer, elbo.differentiable_loss(model, lambda batch: None, batch) / len(batch)
        )

    return network, step


def gan_learner(
    encoder: nn.Module | None, decay: float, warm: bool, with_adam: bool = False
) -> Learner:
    """Both networks start from a copy of ``encoder``, if there is one.

    The generator's loss is non-saturating. Under the paper's momentum the two networks chase each
    other in circles, so ``with_adam`` has none.
    """
    generator = initialise(disco_net(), warm)
    critic = initialise(Discriminator(), warm)
    if encoder is not None:
        generator.encoder = copy.deepcopy(encoder)
        critic.encoder = copy.deepcopy(encoder)
    make_optimizer = _adam if with_adam else _sgd
    generator_optimizer = make_optimizer(generator, decay)
    critic_optimizer = make_optimizer(critic, decay)

    def step(batch: Frames) -> float:
        fakes = generator(batch.crops).rsample()
        features = critic.encoder(batch.crops)
        real, fake = critic(features, torch.stack([batch.poses, fakes.detach()]))
        _descend(critic_optimizer, (softplus(-real) + softplus(fake)).mean())
        loss = _descend(generator_optimizer, softplus(-critic(features.detach(), fakes)).mean())
        return loss + float(fakes.detach().abs().max())

    return generator, step


@torch.no_grad()
def encode(split: Split, encoder: nn.Module) -> Split:
    """With features in place of the crops to learn from, so that a fixed encoder runs only once."""
    return split._replace(
        train=replace(split.train, crops=encoder(split.train.crops)),
        validation=replace(split.validation, crops=encoder(split.validation.crops)),
    )


def train(
    name: str,
    learner: Callable[[float, bool], Learner],
    decay: float,
    seed: int,
    split: Split,
    schedule: Schedule,
) -> Trial:
    pyro.set_rng_seed(seed)
    network, step = learner(decay, schedule.warm)
    steps_per_epoch = math.ceil(len(split.train) / schedule.batch_size)
    trial = Trial(network, decay, seed, [])
    num_steps = math.ceil(schedule.epochs * steps_per_epoch)
    checks = {
        math.ceil(num_steps * (check + 1) / schedule.num_checks)
        for check in range(schedule.num_checks)
    }
    batches = islice(_batches(split.train, schedule.batch_size), num_steps)
    for number, batch in enumerate(
        progress_bar(batches, f"{name}, C={decay:g}", total=num_steps, leave=False), 1
    ):
        if not abs(step(batch)) < _DIVERGED:
            trial.curve.append((number / steps_per_epoch, math.inf))
            break
        if number in checks:
            trial.curve.append(
                (number / steps_per_epoch, validation_loss(network, split.validation))
            )
    return trial


@torch.no_grad()
def validation_loss(network: nn.Module, frames: Frames) -> float:
    """Equation (4), of the MEU decision among 100 draws whose noise is the same at every call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        count = _VALIDATION_DRAWS if isinstance(network, DiscoNet) else 1
        decisions = torch.cat(
            [decide(draws, event_dim=2) for draws in draw_poses(network, frames.crops, count)]
        )
    return float(Euclidean()(decisions, frames.poses * HALF_CUBE, 2).mean())


def _batches(frames: Frames, size: int) -> Iterator[Frames]:
    while True:
        yield from (frames[rows] for rows in torch.randperm(len(frames)).split(size))


def _sgd(network: nn.Module, decay: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(
        network.parameters(), lr=0.01, momentum=0.9, weight_decay=decay, fused=True
    )


def _adam(network: nn.Module, decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        network.parameters(), lr=1e-4, betas=(0.0, 0.999), weight_decay=decay, fused=True
    )


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    return float(loss.detach())
