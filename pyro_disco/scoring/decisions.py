"""Choose one prediction from samples."""

from typing import Any

import torch
from torch import Tensor

from pyro_disco.checks import check_choice
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, as_numbers, bind, prepare, read_samples


def decide(samples: Any, *, event_dim: int, dissimilarity: Loss = EUCLIDEAN, method: str = "meu") -> Tensor:
    """One prediction (*batch, *event) from samples (K, *batch, *event).

    :param method: ``"meu"``, the sample of maximum expected utility, argminₖ Σₖ′ Δ(yₖ, yₖ′), which is
        equation (2) of the supplement to DISCO Nets; ``"mean"``; or ``"random"``.

    >>> decide([0.0, 1.0, 10.0], event_dim=0)
    tensor(1.)
    """
    check_choice("method", method, ("meu", "mean", "random"))
    samples = read_samples(samples, event_dim)
    if method == "mean":
        return as_numbers(samples, 'method="mean"').mean(0)
    if method == "random":
        chosen = torch.randint(len(samples), samples.shape[1 : samples.dim() - event_dim], device=samples.device)
    else:
        loss, values = bind(dissimilarity, event_dim), prepare(dissimilarity, samples.detach())
        chosen = torch.stack([loss(candidate, values).sum(0) for candidate in values]).argmin(0)
    return samples.take_along_dim(chosen.reshape(1, *chosen.shape, *[1] * event_dim), 0)[0]
