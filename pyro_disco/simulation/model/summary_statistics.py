"""Statistics of sets, series and images that a network would be slow to learn. NaN is a gap."""

import torch
from torch import Tensor

_NUM_QUANTILES = 21
_MOST_DESCRIBED = 8  # channels; more get fewer statistics each
_LAGS = (1, 2, 3, 4, 5, 6, 8, 12)
_LAGS_IN_IMAGES = (1, 2, 4, 8)
_NUM_BANDS = 8
_TINY = 1e-30


def summarize_set(rows: Tensor) -> Tensor:
    """(simulation, row, channel) to (simulation, statistic), whatever the rows' order."""
    length, num_channels = rows.shape[1:]
    spread = _std(rows)
    parts = [rows.nanmean(1), _log(spread)]
    if num_channels > _MOST_DESCRIBED:
        return torch.cat(parts, 1)

    # The tails are taken more densely.
    places = (1 - torch.linspace(0, torch.pi, _NUM_QUANTILES, dtype=torch.float32).cos()) / 2
    ranks = (places * (length - 1)).round().long().unique()
    last = (counts_of(rows)[:, None] - 1).clamp(min=0)
    quantiles = rows.sort(1).values.gather(
        1, (ranks[:, None] * last / max(length - 1, 1)).round().long()
    )
    middle = quantiles[:, len(ranks) // 2]
    width = quantiles[:, -1 - len(ranks) // 3] - quantiles[:, len(ranks) // 3]
    width = width.where(width > 0, spread)
    shape = (quantiles - middle[:, None]) / (width[:, None] + _TINY)
    parts += [middle, _log(width), quantiles[:, 0], quantiles[:, -1], shape.flatten(1)]

    standard = _standardized(rows)
    first, second = torch.triu_indices(num_channels, num_channels, 1)
    correlations = _mean_products(standard, standard)[:, first, second]
    return torch.cat([*parts, correlations.clamp(-0.999999, 0.999999).atanh()], 1)


def summarize_series(rows: Tensor) -> Tensor:
    length, num_channels = rows.shape[1:]
    standard = _standardized(rows)
    parts = [rows.nanmean(1), _log(_std(rows)), _log(_std(rows.diff(dim=1)))]
    if num_channels > _MOST_DESCRIBED:
        return torch.cat(parts, 1)

    for lag in _LAGS:
        if lag < length // 2:
            products = _mean_products(standard[:, lag:], standard[:, :-lag]) * (1 - lag / length)
            parts.append(products.flatten(1) if lag == 1 else products.diagonal(0, 1, 2))
    power = torch.fft.rfft(standard.nan_to_num(), dim=1)[:, 1:].abs().square()
    power = power * (length / counts_of(rows)[:, None])
    bands = power.tensor_split(min(_NUM_BANDS, power.shape[1]), 1)
    parts += [_log(band.mean(1)) for band in bands]
    lowest, highest = rows.nan_to_num(torch.inf).amin(1), rows.nan_to_num(-torch.inf).amax(1)
    parts += [
        rows[:, 0],
        rows[:, -1],
        *(end.where(end.isfinite(), torch.nan) for end in (lowest, highest)),
    ]
    return torch.cat(parts, 1)


def summarize_image(rows: Tensor, width: int) -> Tensor:
    """Its values, how alike its neighbours are, and where its bright and its dark parts lie."""
    image = _standardized(rows).unflatten(1, (-1, width))
    parts = [summarize_set(rows)]
    for axis in (1, 2):
        for lag in _LAGS_IN_IMAGES:
            size = image.shape[axis] - lag
            parts.append(
                (image.narrow(axis, 0, size) * image.narrow(axis, lag, size)).nanmean((1, 2))
            )
    down, across = (torch.linspace(-1, 1, size).to(rows) for size in image.shape[1:3])
    down, across = torch.cartesian_prod(down, across).T
    powers = torch.stack([down, across, down**2, across**2, down * across])
    for part in (image, image**3):
        parts.append((powers @ part.flatten(1, 2).nan_to_num() / len(down)).flatten(1))
    return torch.cat(parts, 1)


def counts_of(rows: Tensor) -> Tensor:
    """(simulation, channel)"""
    return (~rows.isnan()).sum(1).to(rows.dtype)


def _std(rows: Tensor) -> Tensor:
    squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1)
    counts = counts_of(rows)
    return (squares / (counts - 1)).sqrt().where(counts > 1, torch.nan)


def _mean_products(first: Tensor, second: Tensor) -> Tensor:
    seen = [(~part.isnan()).to(part.dtype) for part in (first, second)]
    return first.nan_to_num().mT @ second.nan_to_num() / (seen[0].mT @ seen[1])


def _standardized(rows: Tensor) -> Tensor:
    return (rows - rows.nanmean(1, keepdim=True)) / (_std(rows)[:, None] + _TINY)


def _log(values: Tensor) -> Tensor:
    return (values + _TINY).log()
