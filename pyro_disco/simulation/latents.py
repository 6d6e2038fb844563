"""Turn a model's latents into free numbers and categories, and back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_disco.simulation.supports import Support

_MOST_CATEGORIES = 64
_MOST_COUNTS = 12  # an unbounded count with more values is taken as a number


class Latent(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    support: Support
    categories: Tensor | None  # the values of a discrete site, if they are few

    @property
    def coded_shape(self) -> torch.Size:
        if self.support.kind == "one_hot":
            return torch.Size(self.shape[:-1])
        if self.categories is not None:
            return torch.Size(self.shape)
        return torch.Size(self.support.from_free().inverse_shape(torch.Size(self.shape)))

    def encode(self, values: Tensor) -> Tensor:
        if self.support.kind == "one_hot":
            values = values.argmax(-1)
        values = values.double().contiguous()
        if self.categories is not None:
            return torch.searchsorted(self.categories, values)
        if self.support.kind == "integer":
            return self.support.from_free().inv(values + torch.rand_like(values))
        return self.support.from_free().inv(self.support.inside(values))

    def decode(self, codes: Tensor) -> Tensor:
        if self.support.kind == "one_hot":
            return one_hot(codes, self.shape[-1]).to(self.dtype)
        if self.categories is not None:
            return self.categories[codes].to(self.dtype)
        values = self.support.from_free()(codes)
        if self.support.kind == "integer":
            whole = values.floor()
            upper = self.support.upper
            return (whole if upper is None else whole.minimum(upper)).to(self.dtype)
        return self.support.inside(values.to(self.dtype))


class Codes(NamedTuple):
    numbers: Tensor  # (simulation, number)
    categories: Tensor  # (simulation, entry)

    def take(self, index: Tensor) -> "Codes":
        return Codes(self.numbers[index], self.categories[index])


def describe(name: str, values: Tensor, support: Support) -> Latent:
    categories = None
    if support.kind == "one_hot":
        categories = torch.arange(values.shape[-1], dtype=torch.float64)
    elif support.kind == "integer":
        seen = values.unique().double()
        most = _MOST_COUNTS if support.upper is None else _MOST_CATEGORIES
        categories = seen if len(seen) <= most else None
    return Latent(name, tuple(values.shape[1:]), values.dtype, support, categories)


def encode(latents: list[Latent], values: dict[str, Tensor]) -> Codes:
    count = len(values[latents[0].name])
    numbers = [torch.zeros(count, 0, dtype=torch.float64)]
    categories = [torch.zeros(count, 0, dtype=torch.long)]
    for latent in latents:
        codes = latent.encode(values[latent.name]).reshape(count, -1)
        (numbers if latent.categories is None else categories).append(codes)
    return Codes(torch.cat(numbers, 1), torch.cat(categories, 1))


def decode(latents: list[Latent], codes: Codes) -> dict[str, Tensor]:
    rests = {True: codes.numbers, False: codes.categories}
    values = {}
    for latent in latents:
        is_numbers = latent.categories is None
        size = latent.coded_shape.numel()
        site_codes, rests[is_numbers] = rests[is_numbers].tensor_split([size], 1)
        values[latent.name] = latent.decode(
            site_codes.reshape(len(site_codes), *latent.coded_shape)
        )
    return values


def num_numbers(latents: list[Latent]) -> int:
    return sum(latent.coded_shape.numel() for latent in latents if latent.categories is None)


def category_counts(latents: list[Latent]) -> list[int]:
    """For each discrete entry."""
    return [
        len(latent.categories)
        for latent in latents
        if latent.categories is not None
        for _ in range(latent.coded_shape.numel())
    ]
