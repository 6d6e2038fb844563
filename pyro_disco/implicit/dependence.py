"""Tests on a site's draws (K, *batch, coordinate) for what the score takes for granted."""

import torch
from torch import Tensor

from pyro_disco.implicit.probe import standardize
from pyro_disco.scoring.spacings import decorrelate

_STANDARD_ERRORS = 5.5
_LAGS = (1, 2, 3)
_LEAST_CORRELATION = 0.05
_LEAST_EXTRA_VARIANCE = 0.3  # of a sum, against that of independent terms
_LEAST_NONLINEAR_CORRELATION = 0.12
_MOST_TIES = 0.1


def depends_along(draws: Tensor, axis: int) -> bool:
    """Whether near entries, or all entries together, are correlated in value or in size."""
    length = draws.shape[axis]
    if length == 1:
        return False
    for feature in _features(draws):
        rows = feature.movedim(axis, -1)
        for lag in _LAGS[: length - 1]:
            if _is_clearly_not_zero(rows[..., lag:] * rows[..., :-lag], _LEAST_CORRELATION):
                return True
        extra = (rows.sum(-1).square() - rows.square().sum(-1)) / length
        if extra.mean() > 0 and _is_clearly_not_zero(extra, _LEAST_EXTRA_VARIANCE):
            return True
    return False


def has_nonlinear_dependence(draws: Tensor) -> bool:
    """Between the coordinates of an event, once their correlations are taken out."""
    count = len(draws)
    size = draws.shape[-1]
    by_datum = draws.reshape(count, -1, size).permute(1, 2, 0)
    residuals = decorrelate(by_datum / by_datum.std(-1, keepdim=True).clamp(min=1e-30))
    features = torch.cat(_features(residuals.permute(2, 0, 1)), -1).flatten(0, 1)
    correlations = features.T @ features / len(features)
    is_same_output = torch.eye(size, dtype=torch.bool, device=draws.device).repeat(2, 2)
    strongest = float(correlations.masked_fill(is_same_output, 0).abs().max())
    return strongest > max(_LEAST_NONLINEAR_CORRELATION, _STANDARD_ERRORS / len(features) ** 0.5)


def has_ties(draws: Tensor) -> bool:
    """Whether data that vary take some exact values again and again."""
    ordered = draws.flatten(1).sort(0).values
    varying = ordered[:, ordered[0] < ordered[-1]]
    return bool(varying.numel()) and float((varying.diff(dim=0) == 0).float().mean()) > _MOST_TIES


def _features(draws: Tensor) -> list[Tensor]:
    """Each draw's value and size, with mean 0 and variance 1 for each datum that varies."""
    values = standardize(draws, draws)
    features = []
    for feature in (values, values.abs()):
        centred = feature - feature.mean(0)
        features.append(centred / centred.std(0).clamp(min=1e-4))
    return features


def _is_clearly_not_zero(products: Tensor, least: float) -> bool:
    by_draw = products.reshape(len(products), -1).mean(1)
    error = float(by_draw.std()) / len(by_draw) ** 0.5
    return abs(float(by_draw.mean())) > max(least, _STANDARD_ERRORS * error)
