"""Statistics of sets and series that a network would be slow to learn."""

import torch
from torch import Tensor

_NUM_QUANTILES = 21
_MOST_DESCRIBED = 8  # channels; more get fewer statistics each
_LAGS = (1, 2, 3, 4, 5, 6, 8, 12)
_NUM_BANDS = 8
_TINY = 1e-30


def summarize_set(rows: Tensor) -> Tensor:
    """(simulation, row, channel) to (simulation, statistic), whatever the rows' order."""
    length, num_channels = rows.shape[1:]
    mean = rows.mean(1)
    spread = rows.std(1)
    parts = [mean, _log(spread)]
    if num_channels > _MOST_DESCRIBED:
        return torch.cat(parts, 1)

    # The tails are taken more densely.
    places = (1 - torch.linspace(0, torch.pi, _NUM_QUANTILES, dtype=torch.float32).cos()) / 2
    ranks = (places * (length - 1)).round().long().unique()
    quantiles = rows.sort(1).values[:, ranks]
    middle = quantiles[:, len(ranks) // 2]
    width = quantiles[:, -1 - len(ranks) // 3] - quantiles[:, len(ranks) // 3]
    width = width.where(width > 0, spread)
    shape = (quantiles - middle[:, None]) / (width[:, None] + _TINY)
    parts += [middle, _log(width), quantiles[:, 0], quantiles[:, -1], shape.flatten(1)]

    standard = _standardized(rows)
    first, second = torch.triu_indices(num_channels, num_channels, 1)
    correlations = (standard.mT @ standard / length)[:, first, second]
    return torch.cat([*parts, correlations.clamp(-0.999999, 0.999999).atanh()], 1)


def summarize_series(rows: Tensor) -> Tensor:
    length, num_channels = rows.shape[1:]
    standard = _standardized(rows)
    parts = [rows.mean(1), _log(rows.std(1)), _log(rows.diff(dim=1).std(1))]
    if num_channels > _MOST_DESCRIBED:
        return torch.cat(parts, 1)

    for lag in _LAGS:
        if lag < length // 2:
            products = standard[:, lag:].mT @ standard[:, :-lag] / length
            parts.append(products.flatten(1) if lag == 1 else products.diagonal(0, 1, 2))
    power = torch.fft.rfft(standard, dim=1)[:, 1:].abs().square()
    bands = power.tensor_split(min(_NUM_BANDS, power.shape[1]), 1)
    parts += [_log(band.mean(1)) for band in bands]
    parts += [rows[:, 0], rows[:, -1], rows.amin(1), rows.amax(1)]
    return torch.cat(parts, 1)


def _standardized(rows: Tensor) -> Tensor:
    return (rows - rows.mean(1, keepdim=True)) / (rows.std(1, keepdim=True) + _TINY)


def _log(values: Tensor) -> Tensor:
    return (values + _TINY).log()
