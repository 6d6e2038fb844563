"""The whole map from data to the distribution of the latents."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from pyro_disco.simulation.model.encoders import GroupEncoder, Inputs
from pyro_disco.simulation.model.exchangeability import Group
from pyro_disco.simulation.model.generators import GENERATORS, Categories
from pyro_disco.simulation.model.latents import (
    Codes,
    Latent,
    category_counts,
    decode,
    encode,
    num_numbers,
)
from pyro_disco.simulation.model.scaling import Scaling

_WIDTH = 64
_NUM_BLOCKS = 2
_LEAST_CONTEXT = 32
_ROWS_AT_ONCE = 200_000


class PosteriorNetwork(nn.Module):
    """Its layers are float32, whatever torch's default is. The scalings keep the digits."""

    is_free: Tensor  # the other numbers are the same in all simulations

    def __init__(
        self,
        latents: list[Latent],
        groups: list[Group],
        users_encoders: Mapping[str, nn.Module],
    ) -> None:
        """Call ``fit_scales``, or set ``is_free``, and then ``build``."""
        super().__init__()
        self.latents = latents
        self._encoders = nn.ModuleList(
            GroupEncoder(group, users_encoders.get(next(iter(group.axes)))) for group in groups
        )
        self.scaling = Scaling(num_numbers(latents))
        self.register_buffer("is_free", torch.ones(num_numbers(latents), dtype=torch.bool))

    @property
    def encoders(self) -> list[GroupEncoder]:
        return cast(list[GroupEncoder], list(self._encoders))

    @property
    def encoder_of_site(self) -> dict[str, GroupEncoder]:
        return {name: encoder for encoder in self.encoders for name in encoder.group.axes}

    def fit_scales(self, codes: Codes, data: dict[str, Tensor]) -> None:
        self.scaling.fit(codes.numbers)
        self.is_free = (codes.numbers != codes.numbers[0]).any(0)
        for encoder in self.encoders:
            encoder.fit(data)

    def build(self, num_features: int, generator: str) -> None:
        self.num_features = num_features
        size = int(self.is_free.sum())
        counts = category_counts(self.latents)
        context_size = max(_LEAST_CONTEXT, 2 * (size + len(counts)))
        self.trunk = _Trunk(num_features, context_size).float()
        self.categories = Categories(counts, context_size).float() if counts else None
        joined_size = context_size + len(counts) * max(counts, default=0)
        self.generator_name = generator
        self.generator: Any = GENERATORS[generator](size, joined_size).float() if size else None

    def prepare(self, data: dict[str, Tensor]) -> list[Inputs]:
        return [encoder.prepare(data) for encoder in self.encoders]

    def scaled(self, codes: Codes) -> Codes:
        return codes._replace(numbers=self.scaling(codes.numbers)[:, self.is_free])

    def features(self, inputs: list[Inputs]) -> Tensor:
        parts = [encoder(part) for encoder, part in zip(self.encoders, inputs, strict=True)]
        return torch.cat(parts, 1)

    @torch.no_grad()
    def all_features(self, inputs: list[Inputs]) -> Tensor:
        return torch.cat([self.features(piece) for piece in _pieces(inputs)])

    def loss(self, features: Tensor, scaled: Codes) -> Tensor:
        context = self.trunk(features)
        loss = context.new_zeros(len(context))
        if self.categories is not None:
            loss = loss + self.categories.loss(scaled.categories, context)
        if self.generator is not None:
            loss = loss + self.generator.loss(
                scaled.numbers, self.joined(context, scaled.categories)
            )
        return loss

    @torch.no_grad()
    def log_prob(self, features: Tensor, values: dict[str, Tensor]) -> Tensor:
        """(row,), of a row of features and of each latent."""
        if self.generator is not None and self.generator_name != "flow":
            raise ValueError('A DISCO Net has no density. Fit with generator="flow".')
        volumes = torch.stack(
            [latent.log_volumes(values[latent.name]) for latent in self.latents]
        ).sum(0)
        codes = encode(self.latents, values)
        codes = codes._replace(numbers=codes.numbers.nan_to_num(0, 0, 0))
        slopes = self.scaling.log_slopes(codes.numbers) - math.log(2 * math.pi) / 2
        return volumes + slopes[:, self.is_free].sum(1) - self.loss(features, self.scaled(codes))

    def joined(self, context: Tensor, categories: Tensor) -> Tensor:
        """What the generator of the numbers is given."""
        return (
            context
            if self.categories is None
            else self.categories.with_context(categories, context)
        )

    @torch.no_grad()
    def sample(self, features: Tensor, count: int) -> dict[str, Tensor]:
        """Each site as (count, data set, *site)."""
        context = self.trunk(features).repeat(count, 1)
        categories = torch.zeros(len(context), 0, dtype=torch.long)
        if self.categories is not None:
            categories = self.categories.sample(context)
        scaled = context.new_zeros(len(context), len(self.is_free))
        if self.generator is not None:
            scaled[:, self.is_free] = self.generator.sample(self.joined(context, categories))
        values = decode(self.latents, Codes(self.scaling.inverse(scaled), categories))
        return {name: draws.unflatten(0, (count, -1)) for name, draws in values.items()}


def rows_per_simulation(inputs: list[Inputs]) -> int:
    """A measure of the encoders' work."""
    return sum(max(part.rows.shape[1:], default=1) for part in inputs if part.rows.numel()) + 1


def _pieces(inputs: list[Inputs]) -> Iterator[list[Inputs]]:
    size = max(_ROWS_AT_ONCE // rows_per_simulation(inputs), 1)
    for index in torch.arange(len(inputs[0].rows)).split(size):
        yield [part.take(index) for part in inputs]


class _Trunk(nn.Module):
    def __init__(self, num_features: int, context_size: int) -> None:
        super().__init__()
        width = max(_WIDTH, context_size)
        self.first = nn.Linear(num_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(_NUM_BLOCKS)
        )
        self.last = nn.Linear(width, context_size)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)
