"""Check a graph's arguments against each other, and merge them into unaries and factor groups."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.factors import FORBIDDEN, Factors, as_energies, check_energies
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, MOST_IN_FLOAT64, lost_precision
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.checks import as_integers, check_range
from pyro_disco.runtime.precision import float64_device

_NEGLIGIBLE_EXCESS = 30  # a label with this much more energy than the best is never drawn


def read_unaries(energies: Any, logits: Any, event_dim: int) -> Tensor:
    if (energies is None) == (logits is None):
        raise ValueError(
            "Pass the unaries as either energies= (low is likely) or logits= (high is likely)."
        )
    name = "energies" if logits is None else "logits"
    unary = as_energies(name, energies) if logits is None else -as_energies(name, logits)
    if unary.dim() <= event_dim or 0 in unary.shape[-1 - event_dim :]:
        axes = "variables" if event_dim == 1 else f"{event_dim} grid axes"
        raise ValueError(
            f"{name} has shape {tuple(unary.shape)}. Give it (*batch, {axes}, labels), with at "
            "least one variable and label."
        )
    check_energies(name, unary, "+inf" if logits is None else "-inf")
    return unary


def read_label_counts(label_counts: Any, unary: Tensor) -> np.ndarray:
    num_variables, max_labels = unary.shape[-2:]
    if label_counts is None:
        return np.full(num_variables, max_labels)
    counts = as_integers("label_counts", label_counts).cpu()
    if counts.shape != (num_variables,):
        raise ValueError(
            f"label_counts has shape {tuple(counts.shape)}. Give one per variable: ({num_variables},)."
        )
    check_range(
        "label_counts", counts, 1, max_labels, "Pad the unaries' last axis to the largest count."
    )
    return counts.numpy().copy()


def read_factors(factors: Any, unary: Tensor, counts: np.ndarray) -> list[Factors]:
    groups = [factors] if isinstance(factors, Factors) else list(factors)
    for number, group in enumerate(groups):
        name = f"factors[{number}]"
        if not isinstance(group, Factors):
            raise TypeError(
                f"{name} is a {type(group).__name__}. Wrap it: Factors(variables, energies=tables)."
            )
        check_range(
            f"{name}.variables", group.variables, 0, len(counts) - 1, "Give every variable a unary."
        )
        check_energies(f"{name}.energies", group.energies)
        needed = counts[group.variables.numpy()].max(0, initial=1)
        sizes = np.array(group.energies.shape[1:])
        if (sizes < needed).any() or (sizes > unary.shape[-1]).any():
            raise ValueError(
                f"{name} has tables of shape {tuple(sizes.tolist())}, but its variables have "
                f"{tuple(needed.tolist())} labels. Resize the tables, or set label_counts."
            )
    return groups


def forbid_missing_labels(unary: Tensor, counts: np.ndarray) -> Tensor:
    if (counts == unary.shape[-1]).all():
        return unary
    missing = np.arange(unary.shape[-1]) >= counts[:, None]
    return unary.masked_fill(torch.as_tensor(missing, device=unary.device), torch.inf)


def fold_into_unaries(unary: Tensor, groups: list[Factors]) -> Tensor:
    """Add factors of one variable, in float64 if the unaries' own type would lose what counts."""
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
        unary = _add(unary, group, group.energies)
        size = _add(size, group, group.energies.detach().abs())
    return unary, size


def _loses_a_choice(total: Tensor, size: Tensor) -> bool:
    """Whether several labels of a variable contend, and one of them has a coarsely rounded energy."""
    most = MOST_IN_FLOAT64 if total.dtype == torch.float64 else MOST_IN_FLOAT32
    is_coarse = (size > most) & (size < FORBIDDEN)
    if not is_coarse.any():
        return False
    total = total.detach()
    rounding = 4 * torch.finfo(total.dtype).eps * size.masked_fill(~is_coarse, 0)
    surely_reached = (total + rounding).amin(-1, keepdim=True)
    contends = total - rounding <= surely_reached + _NEGLIGIBLE_EXCESS
    return bool(((contends.sum(-1) > 1) & (contends & is_coarse).any(-1)).any())


def _add(unary: Tensor, group: Factors, tables: Tensor) -> Tensor:
    padded = pad(tables, (0, unary.shape[-1] - tables.shape[-1]))
    added = padded[group.index].to(unary.dtype).to(unary.device)
    batch_shape = broadcast_batches(unary, [group])
    variables = group.variables[:, 0].to(unary.device, torch.long)
    return unary.expand(*batch_shape, -1, -1).index_add(
        -2, variables, added.expand(*batch_shape, -1, -1)
    )


def broadcast_batches(unary: Tensor, factors: list[Factors] | tuple[Factors, ...]) -> torch.Size:
    shapes = [unary.shape[:-2], *(group.index.shape[:-1] for group in factors)]
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(
            f"The batch shapes of the unaries and of the factors' index do not broadcast: "
            f"{sorted(set(map(tuple, shapes)))}. Give them the same leading axes."
        ) from None


def stand_in_for_empty(unary: Tensor) -> Tensor:
    """(V, L): one graph that is quick to solve, and whose results are expanded to the empty batch."""
    zeros = unary.expand(0, *unary.shape).flatten(0, -3).sum(0)  # keeps the link for gradients
    is_later = torch.arange(unary.shape[-1], device=unary.device) > 0
    return zeros.masked_fill(is_later, torch.inf)


def check_some_label_is_allowed(unary: Tensor, event_shape: torch.Size, cause: str) -> None:
    if float(unary.detach().max()) < FORBIDDEN:
        return
    dead = (unary.detach() >= FORBIDDEN).all(-1)
    if dead.any():
        place = tuple(dead.reshape(*dead.shape[:-1], *event_shape).nonzero()[0].tolist())
        raise ValueError(f"No label is left for the variable at {place}: {cause}")


def flatten_batch(
    unary: Tensor, factors: tuple[Factors, ...], label_counts: np.ndarray, batch_shape: torch.Size
) -> Potentials:
    for energies in (unary, *(group.energies for group in factors)):
        check_energies("A tensor that changed since the graph was built", energies)

    def flat_index(index: Tensor) -> Tensor:
        shared = index.shape[:-1].numel() == 1
        return (index if shared else index.expand(*batch_shape, -1)).reshape(-1, index.shape[-1])

    groups = tuple(
        Factors.trusted(group.variables, group.energies, flat_index(group.index))
        for group in factors
    )
    return Potentials(
        unary.expand(*batch_shape, -1, -1).reshape(-1, *unary.shape[-2:]), groups, label_counts
    )
