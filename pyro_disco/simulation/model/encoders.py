"""From the data of a group to a vector: fixed statistics, and a network's reading of the rows."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyro_disco.simulation.model.exchangeability import Group
from pyro_disco.simulation.model.scaling import Scaling
from pyro_disco.simulation.model.summary_statistics import summarize_series, summarize_set

_WIDTH = 24
_NUM_COMPONENTS = 16
_MOST_STEPS = 128  # of a series, after the first layer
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
            flat = self.row_scaling(rows).flatten(1)
            leading = torch.svd_lowrank(flat, self.components.shape[1], niter=4)[2]
            self.components[:, : leading.shape[1]] = leading
        self.scaling.fit(self._in_pieces(rows))

    def prepare(self, data: dict[str, Tensor]) -> Inputs:
        rows = self.group.rows(data)
        statistics = self.scaling(self._in_pieces(rows))
        if self.group.kind == "own":
            (name,) = self.group.axes
            return Inputs(statistics, data[name].to(_type_of(self.network)))
        return Inputs(statistics, self.row_scaling(rows[:, :0] if self.network is None else rows))

    def forward(self, inputs: Inputs) -> Tensor:
        if self.network is None:
            return inputs.statistics
        learned = self.network(inputs.rows).reshape(len(inputs.rows), -1)
        if self.group.kind == "own":
            return learned.asinh().float()  # the data reach it unscaled
        return torch.cat([inputs.statistics, learned], 1)

    def _in_pieces(self, rows: Tensor) -> Tensor:
        pieces = rows.split(max(_NUMBERS_AT_ONCE // rows[0].numel(), 1))
        return torch.cat([self._statistics(piece) for piece in pieces])

    def _statistics(self, rows: Tensor) -> Tensor:
        if self.group.kind == "flat":
            return rows[:, 0]
        if self.group.kind == "own":  # these serve only to notice strange data
            return torch.cat([rows.mean(2), rows.amin(2), rows.amax(2)], 1)
        if self.group.kind == "set":
            return summarize_set(rows)
        statistics = summarize_series(rows)
        if not self.group.has_positions:
            return statistics
        flat = self.row_scaling(rows).flatten(1)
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
    if group.kind == "series":
        return _SeriesNetwork(group).float()
    # The quantiles of a single channel already say nearly all.
    has_channels = group.kind == "set" and group.num_channels > 1
    return _SetNetwork(group.num_channels).float() if has_channels else None


class _SetNetwork(nn.Module):
    def __init__(self, num_channels: int) -> None:
        super().__init__()
        width = max(_WIDTH, 2 * num_channels)
        self.layers = nn.Sequential(
            nn.Linear(num_channels, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )

    def forward(self, rows: Tensor) -> Tensor:
        return self.layers(rows).mean(1)


class _SeriesNetwork(nn.Module):
    """Each layer reads windows of the last, and is averaged over time."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._strides = [-(-group.length // _MOST_STEPS), 2, 2]
        self._windows = [self._strides[0] + 3, 3, 3]
        widths = [group.num_channels, _WIDTH, _WIDTH]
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
