"""The energy score of a mixture, with a gradient for its components' shares."""

from functools import lru_cache

import torch
from torch import Tensor

from pyro_disco.scoring.terms import pairs_among, term_lengths


def mixture_score(errors: Tensor, shares: Tensor) -> Tensor:
    """Σᵢ pᵢ E‖Xᵢ − y‖ − ½ Σᵢⱼ pᵢ pⱼ E‖Xᵢ − Xⱼ‖ for each datum, (*batch), without bias.

    :param errors: two draws of each component minus the target, (component, 2, *batch, D).
    :param shares: the pᵢ, (component, *batch), which sum to 1.
    """
    lengths = term_lengths(errors.flatten(0, 1), beta=1)
    left, right = _share_factors(len(shares), shares.dtype, shares.device)
    by_datum = shares.reshape(len(shares), -1)
    terms = lengths * (left @ by_datum) * (right @ by_datum)
    return terms.sum(0).view(shares.shape[1:])


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # the result may be reused in training
def _share_factors(
    num_components: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Two matrices (term, component). A term's weight is the product of its two sums of shares."""
    component_of = torch.eye(num_components, dtype=dtype, device=device).repeat_interleave(2, 0)
    first, second = pairs_among(2 * num_components, device)
    # One pair of draws stands for (i, i), and four pairs for (i, j) and (j, i) together.
    is_within = first // 2 == second // 2
    pair_weights = torch.where(is_within, -0.5, -0.25).to(dtype)
    left = torch.cat([component_of / 2, pair_weights[:, None] * component_of[first]])
    # An error has only one share as a factor, so its other sum is that of all shares, 1.
    right = torch.cat([torch.ones_like(component_of), component_of[second]])
    return left, right
