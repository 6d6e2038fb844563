"""From the data of a group to a vector: fixed statistics, and a network's reading of the rows."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyro_disco.simulation.model.exchangeability import Group
from pyro_disco.simulation.model.scaling import Scaling
from pyro_disco.simulation.model.summary_statistics import (
    counts_of,
    summarize_image,
    summarize_series,
    summarize_set,
)

_WIDTH = 24
_NUM_COMPONENTS = 16
_MOST_STEPS = 128  # of a series, after the first layer
_MOST_PIXELS = 16  # across an image, after the first layer
_NUMBERS_AT_ONCE = 2_000_000


class Inputs(NamedTuple):
    statistics: Tensor  # (simulation, statistic)
    rows: Tensor  # what the network reads

    def take(self, index: Tensor) -> "Inputs":
        return Inputs(self.statistics[index], self.rows[index])


class GroupEncoder(nn.Module):
    components: Tensor

    def __init__(self, group: Group, network: nn.Module | None = None) -> None:
        super().__init__()
        self.group = group
        self.network = _network_for(group) if network is None else _copy_for_training(network)
        self.row_scaling = Scaling(group.num_channels)
        size = group.length * group.num_channels if group.has_positions else 0
        components = torch.zeros(size, min(size // 2, _NUM_COMPONENTS), dtype=torch.float32)
        self.register_buffer("components", components)
        blank = torch.zeros(1, group.length, group.num_channels)
        self.scaling = Scaling(self._statistics(blank.double()).shape[1])

    def fit(self, data: dict[str, Tensor]) -> None:
        rows = self.group.rows(data)
        self.row_scaling.fit(rows)
        if self.group.has_positions:
            flat = self.row_scaling(rows).flatten(1).nan_to_num()
            leading = torch.svd_lowrank(flat, self.components.shape[1], niter=4)[2]
            self.components[:, : leading.shape[1]] = leading
        self.scaling.fit(self._in_pieces(rows))

    def prepare(self, data: dict[str, Tensor]) -> Inputs:
        rows = self.group.rows(data)
        statistics = self.scaling(self._in_pieces(rows)).nan_to_num(0, torch.inf, -torch.inf)
        if self.group.kind == "own":
            (name,) = self.group.axes
            return Inputs(statistics, data[name].to(_type_of(self.network)))
        return Inputs(statistics, self.row_scaling(rows[:, :0] if self.network is None else rows))

    def forward(self, inputs: Inputs) -> Tensor:
        if self.network is None:
            return inputs.statistics
        rows = inputs.rows
        if self.group.has_gaps:
            rows = torch.cat([rows.nan_to_num(), (~rows.isnan()).float()], -1)
        learned = self.network(rows).reshape(len(rows), -1)
        if self.group.kind == "own":
            return learned.asinh().float()  # the data reach it unscaled
        return torch.cat([inputs.statistics, learned], 1)

    def _in_pieces(self, rows: Tensor) -> Tensor:
        pieces = rows.split(max(_NUMBERS_AT_ONCE // rows[0].numel(), 1))
        return torch.cat([self._statistics(piece) for piece in pieces])

    def _statistics(self, rows: Tensor) -> Tensor:
        statistics = self._summarize(rows)
        if not self.group.has_gaps:
            return statistics
        return torch.cat([statistics, counts_of(rows).log1p()], 1)

    def _summarize(self, rows: Tensor) -> Tensor:
        if self.group.kind == "flat":
            return rows[:, 0]
        if self.group.kind == "own":  # these serve only to notice strange data
            return torch.cat([rows.mean(2), rows.amin(2), rows.amax(2)], 1)
        if self.group.kind == "set":
            return summarize_set(rows)
        width = self.group.width
        statistics = summarize_image(rows, width) if width else summarize_series(rows)
        if not self.group.has_positions:
            return statistics
        flat = self.row_scaling(rows).flatten(1).nan_to_num()
        leading = flat @ self.components
        rest = (flat - leading @ self.components.T).square().mean(1, keepdim=True)
        return torch.cat([statistics, leading, (rest + 1e-12).log()], 1)


def _copy_for_training(network: nn.Module) -> nn.Module:
    """On the CPU, where the simulations are, and in float32 unless it is in float64."""
    return deepcopy(network).cpu().to(_type_of(network))


def _type_of(network: nn.Module | None) -> torch.dtype:
    tensors = [] if network is None else [*network.parameters(), *network.buffers()]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def _network_for(group: Group) -> nn.Module | None:
    num_inputs = group.num_channels * (1 + group.has_gaps)  # each with whether it was seen
    if group.kind == "series":
        return _SeriesNetwork(group, num_inputs).float()
    if group.kind == "image":
        return _ImageNetwork(group, num_inputs).float()
    # The quantiles of a single channel already say nearly all.
    has_channels = group.kind == "set" and group.num_channels > 1
    return _SetNetwork(group, num_inputs).float() if has_channels else None


class _SetNetwork(nn.Module):
    _has_gaps = False

    def __init__(self, group: Group, num_inputs: int) -> None:
        super().__init__()
        self._has_gaps = group.has_gaps
        width = max(_WIDTH, 2 * group.num_channels)
        self.layers = nn.Sequential(
            nn.Linear(num_inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )

    def forward(self, rows: Tensor) -> Tensor:
        if not self._has_gaps:
            return self.layers(rows).mean(1)
        is_seen = rows.chunk(2, -1)[1].amax(-1, keepdim=True)
        return (self.layers(rows) * is_seen).sum(1) / is_seen.sum(1).clamp(min=1)


class _ImageNetwork(nn.Module):
    """Each layer halves the last, and is averaged over the image."""

    def __init__(self, group: Group, num_inputs: int) -> None:
        super().__init__()
        self._width = group.width
        sizes = group.length // group.width, group.width
        down, across = (-(-size // _MOST_PIXELS) for size in sizes)
        first = nn.Conv2d(num_inputs, _WIDTH, (down + 2, across + 2), (down, across))
        self.layers = nn.ModuleList(
            [first, *(nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1) for _ in range(2))]
        )
        shape = (sizes[0] - 2) // down, (sizes[1] - 2) // across
        self.positions = nn.Parameter(torch.zeros(_WIDTH, *shape), group.has_positions)

    def forward(self, rows: Tensor) -> Tensor:
        image = rows.unflatten(1, (-1, self._width)).movedim(-1, 1)
        means: list[Tensor] = []
        for layer in self.layers:
            image = (layer(image) if means else layer(image) + self.positions).relu()
            means.append(image.mean((2, 3)))
        return torch.cat(means, 1)


class _SeriesNetwork(nn.Module):
    """Each layer reads windows of the last, and is averaged over time."""

    def __init__(self, group: Group, num_inputs: int) -> None:
        super().__init__()
        self._strides = [-(-group.length // _MOST_STEPS), 2, 2]
        self._windows = [self._strides[0] + 3, 3, 3]
        widths = [num_inputs, _WIDTH, _WIDTH]
        self.layers = nn.ModuleList(
            nn.Linear(window * width, _WIDTH)
            for window, width in zip(self._windows, widths, strict=True)
        )
        num_steps = (group.length - self._windows[0]) // self._strides[0] + 1
        self.positions = nn.Parameter(torch.zeros(num_steps, _WIDTH), group.has_positions)

    def forward(self, rows: Tensor) -> Tensor:
        means: list[Tensor] = []
        for layer, window, stride in zip(self.layers, self._windows, self._strides, strict=True):
            windows = rows.unfold(1, window, stride).mT.flatten(2)
            rows = (layer(windows) if means else layer(windows) + self.positions).relu()
            means.append(rows.mean(1))
        return torch.cat(means, 1)
