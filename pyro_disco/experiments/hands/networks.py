"""The paper's network, and the baselines that share its layers."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from pyro_disco import DiscoNet
from pyro_disco.experiments.hands.frames import HALF_CUBE, POSE_SHAPE

NUM_FEATURES = 648
_WIDTH = 1024
_POSE_SIZE = 42
_DRAWS_AT_ONCE = 2000

Network = TypeVar("Network", bound=nn.Module)


class Encoder(nn.Module):
    """ReLU and max-pooling commute, so the pooling comes first, which is cheaper."""

    def __init__(self) -> None:
        super().__init__()
        pool = nn.MaxPool2d(3, ceil_mode=True)
        layers = [
            nn.Conv2d(1, 8, 5),
            pool,
            nn.ReLU(),
            nn.Conv2d(8, 8, 5),
            pool,
            nn.ReLU(),
            nn.Conv2d(8, 8, 5),
        ]
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.Flatten())

    def forward(self, crops: Tensor) -> Tensor:
        # On a CPU, channels last is three times as fast, and a few frames at a time stay in the
        # cache.
        return torch.cat(
            [self.layers(part[..., None].permute(0, 3, 1, 2)) for part in crops.split(8)]
        )


def disco_net() -> DiscoNet:
    return DiscoNet(
        NUM_FEATURES,
        POSE_SHAPE,
        Encoder(),
        hidden_dims=(_WIDTH, _WIDTH),
        noise_dim=200,
        noise="uniform",
        activation=relu,
    )


class PointNet(nn.Module):
    """BASE: the same network without its noise."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.head = _head(NUM_FEATURES, _POSE_SIZE)

    def forward(self, crops: Tensor) -> Tensor:
        return self.head(self.encoder(crops)).unflatten(1, POSE_SHAPE)


class Discriminator(nn.Module):
    """The cGAN's logit that a pose is real.

    The poses (…, frame, 14, 3) join the features where noise would.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder: nn.Module = Encoder()
        self.head = _head(NUM_FEATURES + _POSE_SIZE, 1)

    def forward(self, features: Tensor, poses: Tensor) -> Tensor:
        return self.head(
            torch.cat([features.expand(*poses.shape[:-2], -1), poses.flatten(-2)], -1)
        )[..., 0]


def _head(num_inputs: int, num_outputs: int) -> nn.Module:
    hidden = [nn.Linear(num_inputs, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, num_outputs))


def initialise(network: Network, warm: bool = False) -> Network:
    """N(0, 0.01²) weights and zero biases, as in the paper.

    So little signal then passes the convolutions that a network predicts the mean pose for
    thousands of steps. ``warm`` scales them by their fan-in instead, for runs that are not much
    longer than that.
    """
    for weights in network.parameters():
        scale = (2 / weights[0].numel()) ** 0.5 if warm and weights.dim() == 4 else 0.01
        nn.init.normal_(weights, std=scale if weights.dim() > 1 else 0)
    return network


@torch.no_grad()
def draw_poses(network: nn.Module, crops: Tensor, count: int) -> Iterator[Tensor]:
    """(count, frame, 14, 3) in mm, for a few frames at a time. BASE gives its one prediction."""
    for part in crops.split(min(_DRAWS_AT_ONCE // count, 32)):
        output = network(part)
        yield HALF_CUBE * (output[None] if isinstance(output, Tensor) else output.sample((count,)))
