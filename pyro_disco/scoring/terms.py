"""The terms of the score of a few samples: each error, then each difference of two."""

from functools import lru_cache

import torch
from torch import Tensor

from pyro_disco.dissimilarities import norm_power
from pyro_disco.scoring.pairs import full_precision


def term_lengths(errors: Tensor, beta: float) -> Tensor:
    """‖·‖^β of every term, (term, datum), from the samples minus the target, (K, *batch, D)."""
    count = len(errors)
    num_data = errors.shape[1:-1].numel()
    contrasts = _contrasts(count, errors.dtype, errors.device)
    with full_precision(errors.device):
        vectors = contrasts @ errors.reshape(count, -1)
        return norm_power(vectors.view(len(contrasts), num_data, errors.shape[-1]), beta)


def pairs_among(count: int, device: torch.device) -> Tensor:
    """(2, pair): the two samples in each difference, in the order of the terms."""
    return torch.triu_indices(count, count, 1, device=device)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # the result may be reused in training
def _contrasts(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    each = torch.eye(count, dtype=dtype, device=device)
    first, second = pairs_among(count, device)
    return torch.cat([each, each[first] - each[second]])
