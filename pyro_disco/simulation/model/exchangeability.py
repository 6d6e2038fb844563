"""Find, from simulations, which of the data are sets and which are series."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_disco.simulation.model.scaling import Scaling
from pyro_disco.simulation.simulator.runs import Site

_SHORTEST_SERIES = 12
_LAGS = (1, 2, 3)
_STANDARD_ERRORS = 4.5
_MOST_NUMBERS = 2_000_000
_MOST_LATENTS = 32


class Group(NamedTuple):
    """Sites that are read together, as rows of channels. Flat ones make a single row."""

    kind: str  # "flat", "set", "series", "image", or "own" for the user's encoder
    axes: dict[str, int | None]  # of the rows, in each site
    length: int
    num_channels: int
    has_positions: bool = False  # a row's distribution depends on its place
    width: int = 0  # of an image, whose rows here are its pixels
    has_gaps: bool = False  # any value may be NaN

    def rows(self, data: dict[str, Tensor]) -> Tensor:
        """(simulation, row, channel)."""
        parts = []
        for name, axis in self.axes.items():
            values = data[name]
            if axis is not None:
                values = values.flatten(axis + 1, axis + 1 + bool(self.width)).movedim(axis + 1, 1)
            parts.append(values.reshape(len(values), self.length, -1).double())
        return torch.cat(parts, -1)


def find_groups(
    data: dict[str, Tensor],
    sites: dict[str, Site],
    latents: Tensor,
    row_axes: dict[str, int],
    min_rows: int | None = None,
) -> list[Group]:
    """A plate does not make its data exchangeable: covariates or a generator may order them."""
    by_length: dict[int, dict[str, int | None]] = defaultdict(dict)
    flat = []
    groups = []
    for name, values in data.items():
        axis = row_axes.get(name, _axis_of_rows(values.shape[1:], sites.get(name), min_rows))
        if name not in row_axes and (image := _as_image(name, values, latents)):
            groups.append(image)
        elif axis is None:
            flat.append(name)
        else:
            by_length[values.shape[axis + 1]][name] = axis

    for length, axes in by_length.items():
        num_channels = sum(data[name][0].numel() for name in axes) // length
        group = Group("set", axes, length, num_channels)
        has_positions, has_order = _test_rows(group, data, latents)
        if not (has_positions or has_order):
            groups.append(group)
        elif length >= _SHORTEST_SERIES:
            groups.append(group._replace(kind="series", has_positions=has_positions))
        else:
            flat += axes
    if flat:
        size = sum(data[name][0].numel() for name in flat)
        groups.append(Group("flat", dict.fromkeys(flat), 1, size))
    return groups


def _as_image(name: str, values: Tensor, latents: Tensor) -> Group | None:
    """If two long axes lie side by side, and neighbours matter along both."""
    shape = values.shape[1:]
    long_axes = [axis for axis, size in enumerate(shape) if size >= _SHORTEST_SERIES]
    if len(long_axes) != 2 or long_axes[1] != long_axes[0] + 1:
        return None
    has_positions = False
    for axis in long_axes:
        lines = Group("set", {name: axis}, shape[axis], shape.numel() // shape[axis])
        positions, has_order = _test_rows(lines, {name: values}, latents)
        if not has_order:
            return None
        has_positions |= positions
    height, width = (shape[axis] for axis in long_axes)
    num_channels = shape.numel() // (height * width)
    return Group("image", {name: long_axes[0]}, height * width, num_channels, has_positions, width)


def _axis_of_rows(shape: torch.Size, site: Site | None, min_rows: int | None) -> int | None:
    if min_rows and max(shape, default=0) > min_rows:
        return next(axis for axis, size in enumerate(shape) if size > min_rows)
    if max(shape, default=0) >= _SHORTEST_SERIES:
        return shape.index(max(shape))
    if site is None:  # a stored one
        return None
    num_batch_axes = len(shape) - len(getattr(site.distribution, "event_shape", ()))
    plates = [num_batch_axes + dim for dim in site.plate_dims if num_batch_axes + dim >= 0]
    return max((axis for axis in plates if shape[axis] > 1), key=shape.__getitem__, default=None)


def _test_rows(group: Group, data: dict[str, Tensor], latents: Tensor) -> tuple[bool, bool]:
    """Whether the rows' places, and their neighbours, matter. Shuffled rows are the yardstick."""
    count = max(_MOST_NUMBERS // (group.length * group.num_channels), 100)
    rows = group.rows({name: data[name][:count] for name in group.axes})
    lengths = (~rows.isnan().any(2)).sum(1)
    length = max(int(lengths.median()), 2)
    is_long = lengths >= length
    if is_long.sum() < 2:
        return False, False
    rows, latents = rows[is_long, :length], latents[:count][is_long]
    scaling = Scaling(group.num_channels)
    scaling.fit(rows)
    features = _features(scaling(rows))
    order = torch.rand(*features.shape[:2], 1).argsort(1)
    shuffled = features.take_along_dim(order, 1)

    excess = _serial_strength(features) - _serial_strength(shuffled)
    has_order = bool(excess.mean() > _STANDARD_ERRORS * excess.std() / len(excess) ** 0.5)
    return _has_positions(features, latents[:, :_MOST_LATENTS]), has_order


def _features(rows: Tensor) -> Tensor:
    """Each value and its size, standardised within its simulation."""
    values = _standardized(rows)
    return torch.cat([values, _standardized(values.abs())], -1)


def _standardized(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(1, keepdim=True)
    return centred / centred.std(1, keepdim=True).clamp(min=1e-6)


def _serial_strength(features: Tensor) -> Tensor:
    """Squared, since the latents may give a correlation either sign."""
    strength = features.new_zeros(len(features))
    for lag in _LAGS[: features.shape[1] - 1]:
        correlations = (features[:, lag:] * features[:, :-lag]).mean(1)
        strength += correlations.square().sum(-1)
    # A longer period, as of seasons, shows as a peak in the spectrum.
    power = torch.fft.rfft(features, dim=1).abs().square() / features.shape[1]
    return strength + power.square().mean((1, 2)) / features.shape[1]


def _has_positions(features: Tensor, latents: Tensor) -> bool:
    """In exchangeable rows, no feature is correlated with any function of the latents."""
    terms = torch.cat([latents, latents.abs()], 1)
    terms = torch.cat([terms.new_ones(len(terms), 1), terms - terms.mean(0)], 1)
    flat = features.flatten(1)
    errors = (terms.square().T @ flat.square()).sqrt().clamp(min=1e-6)
    scores = (terms.T @ flat) / errors
    is_strong_somewhere = scores.abs().max() > _STANDARD_ERRORS + 1.5
    length = features.shape[1]
    by_channel = scores.square().unflatten(1, (length, -1)).mean(1)
    margin = 2 * _STANDARD_ERRORS * (2 / (length - 1)) ** 0.5 + 20 / length
    return bool(is_strong_somewhere or by_channel.max() > 1 + margin)
