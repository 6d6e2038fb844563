"""Fold factors of one variable into the unaries."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.batches import broadcast_batches
from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, MOST_IN_FLOAT64, lost_precision
from pyro_disco.runtime.precision import float64_device

_NEGLIGIBLE_EXCESS = 30  # a label with this much more energy than the best is never drawn


def fold_into_unaries(unary: Tensor, factors: Sequence[Factors]) -> Tensor:
    """Add the factors of one variable, in float64 if the unaries' type would lose what counts."""
    groups = [group for group in factors if group.arity == 1]
    if not groups:
        return unary
    total, size = _fold(unary, groups)
    can_widen = float64_device(unary.device) == unary.device
    if total.dtype == torch.float32 and can_widen and _loses_a_choice(total, size):
        total, size = _fold(unary.double(), groups)
    if _loses_a_choice(total, size):
        raise lost_precision(float(size[size < FORBIDDEN].max()))
    return total


def _fold(unary: Tensor, groups: list[Factors]) -> tuple[Tensor, Tensor]:
    """The sums, and the sums of their terms' sizes, on which the rounding depends."""
    size = unary.detach().abs()
    for group in groups:
        tables = group.tables.dense()
        unary = _add(unary, group, tables)
        size = _add(size, group, tables.detach().abs())
    return unary, size


def _add(unary: Tensor, group: Factors, tables: Tensor) -> Tensor:
    shape = (*broadcast_batches(unary, [group]), -1, -1)
    padded = pad(tables, (0, unary.shape[-1] - tables.shape[-1]))
    added = padded[group.index].to(unary.dtype).to(unary.device)
    variables = group.variables[:, 0].to(unary.device, torch.long)
    return unary.expand(shape).index_add(-2, variables, added.expand(shape))


def _loses_a_choice(total: Tensor, size: Tensor) -> bool:
    """Whether several labels of a variable contend, and one's energy is coarsely rounded."""
    most = MOST_IN_FLOAT64 if total.dtype == torch.float64 else MOST_IN_FLOAT32
    is_coarse = (size > most) & (size < FORBIDDEN)
    if not is_coarse.any():
        return False
    total = total.detach()
    rounding = 4 * torch.finfo(total.dtype).eps * size.masked_fill(~is_coarse, 0)
    surely_reached = (total + rounding).amin(-1, keepdim=True)
    contends = total - rounding <= surely_reached + _NEGLIGIBLE_EXCESS
    has_a_choice = contends.sum(-1) > 1
    has_a_coarse_contender = (contends & is_coarse).any(-1)
    return bool((has_a_choice & has_a_coarse_contender).any())
