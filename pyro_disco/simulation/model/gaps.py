"""Hide parts of the simulated data, so that the network learns to do without them."""

import math

import torch
from torch import Tensor

from pyro_disco.simulation.model.exchangeability import Group

_BEYOND = 0.25  # sizes are drawn this far past either end, on the log scale, and then clipped
_MOST_HIDDEN_ENTRIES = 0.5


def with_gaps(group: Group, data: dict[str, Tensor], min_rows: int) -> dict[str, Tensor]:
    """The group's sites, with NaN for some whole rows; and then for entries, columns or sites."""
    count = len(data[next(iter(group.axes))])
    is_hidden = _hidden_rows(count, group.length, min_rows)[..., None]
    if group.num_channels > 1:
        rates = torch.rand(count, 1, 1) * _MOST_HIDDEN_ENTRIES
        entries = torch.rand(count, group.length, group.num_channels) < rates
        widths = torch.tensor([data[name][0].numel() // group.length for name in group.axes])
        columns = _in_some(torch.ones(group.num_channels, dtype=torch.long), count, group.length)
        sites = _in_some(widths, count, group.length) if len(widths) > 1 else columns
        kind = torch.randint(5, (count, 1, 1))
        is_hidden = is_hidden | entries & (kind == 0) | columns & (kind == 1) | sites & (kind == 2)

    hidden, first = {}, 0
    for name, axis in group.axes.items():
        values = data[name].double()
        numbers = torch.arange(values[0].numel()).view(1, *values.shape[1:])
        places = group._replace(axes={name: axis}).rows({name: numbers})[0].long()
        of_site = is_hidden[..., first : first + places.shape[1]].flatten(1)
        first += places.shape[1]
        hidden[name] = values.masked_fill(
            of_site[:, places.flatten().argsort()].view(values.shape), torch.nan
        )
    return hidden


def _in_some(widths: Tensor, count: int, length: int) -> Tensor:
    """(simulation, row, channel). Some runs of channels, but not all, lose up to all their rows."""
    ranks = torch.rand(count, len(widths)).argsort(1)
    is_thinned = (ranks < torch.randint(1, len(widths), (count, 1))).repeat_interleave(widths, 1)
    is_gone = _hidden_rows(count, length, 1) | (torch.rand(count, 1) < max(0.1, 1 / length))
    return is_gone[..., None] & is_thinned[:, None]


def _hidden_rows(count: int, length: int, min_rows: int) -> Tensor:
    """(simulation, row). What stays is a start, all but one stretch, scattered rows, or a blend."""
    logs = torch.empty(count, 1).uniform_(
        math.log(min(min_rows, length)) - _BEYOND, math.log(length) + _BEYOND
    )
    sizes = logs.exp().round().clamp(min(min_rows, length), length)
    starts = torch.rand(count, 1) * torch.randint(2, (count, 1))
    scatter = torch.tensor([0, 0.5, 100])[torch.randint(3, (count, 1))]
    keys = (torch.arange(length) / length - starts) % 1 + scatter * torch.rand(count, length)
    return keys.argsort(1).argsort(1) >= sizes
