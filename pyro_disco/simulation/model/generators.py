"""Distributions of the coded latents given a context: a flow, a DISCO Net, and categories."""

from functools import partial
from typing import Any

import pyro.distributions
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyro_disco.implicit.network import DiscoNet

# Importing zuko turns off the checks of every distribution's arguments. This puts them back.
with pyro.distributions.validation_enabled(pyro.distributions.is_validation_enabled()):
    from zuko.flows import GeneralCouplingTransform, MaskedAutoregressiveTransform
    from zuko.nn import MaskedMLP
    from zuko.transforms import MonotonicRQSTransform

_NUM_SPLINES = 3
_NUM_BINS = 8
_HIDDEN = (64, 64)
_MOST_AUTOREGRESSIVE = 12  # numbers; a draw takes a pass for each
_DISCO_DRAWS = 8
_FINEST_SCALE = 0.01  # in sds of the prior


class Flow(nn.Module):
    """An affine map first finds the posterior's place and size. Splines then shape it."""

    def __init__(self, size: int, context_size: int) -> None:
        super().__init__()
        self.size = size
        spline = {
            "univariate": partial(MonotonicRQSTransform, bound=4.0),
            "shapes": [(_NUM_BINS,), (_NUM_BINS,), (_NUM_BINS - 1,)],
        }
        splines = [
            _transform(size, context_size, number, **spline) for number in range(_NUM_SPLINES)
        ]
        self.transforms = nn.ModuleList([_transform(size, context_size, 1), *splines])

    def loss(self, values: Tensor, context: Tensor) -> Tensor:
        """Minus the log density, but for a constant."""
        log_volume = 0
        for transform in self.transforms:
            values, change = transform(context).call_and_ladj(values)
            log_volume = log_volume + change
        return values.square().sum(-1) / 2 - log_volume

    def sample(self, context: Tensor) -> Tensor:
        values = torch.randn(len(context), self.size, dtype=context.dtype)
        for transform in reversed(self.transforms):
            values = transform(context).inv(values)
        return values


def _transform(size: int, context_size: int, number: int, **options: Any) -> nn.Module:
    options |= {"hidden_features": _HIDDEN, "activation": nn.SiLU}
    order = torch.arange(size)
    if size > _MOST_AUTOREGRESSIVE:
        is_held = (order >> (number // 2)) % 2 == number % 2
        return GeneralCouplingTransform(size, context_size, is_held, **options)
    order = order.flip(0) if number % 2 else order
    return MaskedAutoregressiveTransform(size, context_size, order=order, **options)


class Disco(nn.Module):
    def __init__(self, size: int, context_size: int) -> None:
        super().__init__()
        options: Any = {"hidden_dims": (64, 64, 64), "noise_dim": max(size, 4), "noise_at": (0, 2)}
        self.net = DiscoNet(context_size, size, **options)

    def loss(self, values: Tensor, context: Tensor) -> Tensor:
        return log_distance_score(self.net(context).rsample((_DISCO_DRAWS,)), values)

    def sample(self, context: Tensor) -> Tensor:
        return self.net(context).sample()


def log_distance_score(draws: Tensor, values: Tensor) -> Tensor:
    """The energy score under Δ = ln(‖d‖² + ε²), which is proper and sees all scales above ε."""

    def log_distances(first: Tensor, second: Tensor) -> Tensor:
        return ((first - second).square().sum(-1) + _FINEST_SCALE**2).log()

    count = len(draws)
    first, second = torch.triu_indices(count, count, 1)
    apart = log_distances(draws.index_select(0, first), draws.index_select(0, second))
    return log_distances(draws, values).mean(0) - apart.mean(0) / 2


class Categories(nn.Module):
    """Each discrete entry, given the context and the entries before it."""

    is_absent: Tensor

    def __init__(self, counts: list[int], context_size: int) -> None:
        super().__init__()
        self.width = max(counts)
        is_absent = torch.arange(self.width) >= torch.tensor(counts)[:, None]
        self.register_buffer("is_absent", is_absent, persistent=False)
        entries = torch.arange(len(counts)).repeat_interleave(self.width)
        sees_context = torch.ones(len(entries), context_size, dtype=torch.bool)
        adjacency = torch.cat([entries[:, None] > entries, sees_context], 1)
        hidden = max(_HIDDEN[0], 4 * len(counts))
        self.layers = MaskedMLP(adjacency, (hidden, hidden), nn.SiLU)

    def with_context(self, categories: Tensor, context: Tensor) -> Tensor:
        return torch.cat([one_hot(categories, self.width).flatten(1).to(context), context], 1)

    def loss(self, categories: Tensor, context: Tensor) -> Tensor:
        log_probs = self._logits(categories, context).log_softmax(-1)
        return -log_probs.gather(-1, categories[..., None]).sum((1, 2))

    def sample(self, context: Tensor) -> Tensor:
        categories = torch.zeros(len(context), len(self.is_absent), dtype=torch.long)
        for entry in range(len(self.is_absent)):
            chances = self._logits(categories, context)[:, entry].softmax(-1)
            categories[:, entry] = torch.multinomial(chances, 1)[:, 0]
        return categories

    def _logits(self, categories: Tensor, context: Tensor) -> Tensor:
        logits = self.layers(self.with_context(categories, context)).unflatten(1, (-1, self.width))
        return logits.masked_fill(self.is_absent, -torch.inf)


GENERATORS = {"flow": Flow, "disco": Disco}
