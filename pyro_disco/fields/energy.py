"""The differentiable energy of labellings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.tables import weighted
from pyro_disco.runtime.precision import float64_device


def energy_of(labels: Tensor, unary: Tensor, factors: Sequence[Factors]) -> Tensor:
    """Of labels (…, *batch, V). In float64, so on the CPU if the labels' device has none."""
    device = float64_device(labels.device)
    labels = labels.to(device)
    unary = unary.to(device).expand(*labels.shape, -1)
    total = unary.gather(-1, labels[..., None]).sum((-1, -2), dtype=torch.float64)
    for group in factors:
        base, weights = group.base_and_weights()
        entries = base.tables.dense().to(device).flatten()
        chosen = entries[base.entries(labels)]
        if weights is not None:
            chosen = weighted(weights, chosen)
        total = total + chosen.sum(-1, dtype=torch.float64)
    return total
