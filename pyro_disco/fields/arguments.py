"""Read the unaries, factors and labels that a graph is given, and check them against each other."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN, Factors, as_energies, check_energies, check_tables
from pyro_disco.runtime.checks import as_integers, check_count, check_range


def read_unaries(
    energies: ArrayLike | Tensor | None,
    logits: ArrayLike | Tensor | None,
    event_dim: int,
    advice: str = "",
) -> Tensor:
    if energies is not None and logits is None:
        name = "energies"
        forbidding = "+inf"
        unary = as_energies(name, energies)
    elif logits is not None and energies is None:
        name = "logits"
        forbidding = "-inf"
        unary = -as_energies(name, logits)
    else:
        raise ValueError(
            "Pass the unaries as either energies= (low is likely) or logits= (high is likely)."
        )
    if unary.dim() <= event_dim or 0 in unary.shape[-1 - event_dim :]:
        axes = "variables" if event_dim == 1 else f"{event_dim} grid axes"
        raise ValueError(
            f"{name} has shape {tuple(unary.shape)}. Give it (*batch, {axes}, labels), with at "
            f"least one variable and label.{advice}"
        )
    check_energies(name, unary, forbidding)
    return unary


def read_label_counts(label_counts: ArrayLike | Tensor | None, unary: Tensor) -> np.ndarray:
    num_variables, max_labels = unary.shape[-2:]
    if label_counts is None:
        return np.full(num_variables, max_labels)
    counts = as_integers("label_counts", label_counts).cpu()
    if counts.shape != (num_variables,):
        raise ValueError(
            f"label_counts has shape {tuple(counts.shape)}. Give one per variable: "
            f"({num_variables},)."
        )
    fix = "Pad the unaries' last axis to the largest count."
    check_range("label_counts", counts, 1, max_labels, fix)
    return counts.numpy().copy()


def read_factors(
    factors: Factors | Iterable[Factors], unary: Tensor, counts: np.ndarray
) -> list[Factors]:
    groups = [factors] if isinstance(factors, Factors) else list(factors)
    for number, group in enumerate(groups):
        _check_group(f"factors[{number}]", group, counts, max_labels=unary.shape[-1])
    return groups


def _check_group(name: str, group: object, counts: np.ndarray, max_labels: int) -> None:
    if not isinstance(group, Factors):
        raise TypeError(
            f"{name} is a {type(group).__name__}. Wrap it: Factors(variables, energies=tables)."
        )
    fix = "Give every variable a unary."
    check_range(f"{name}.variables", group.variables, 0, len(counts) - 1, fix)
    check_tables(f"{name}.energies", group.tables)
    needed = counts[group.variables.numpy()].max(0, initial=1)
    sizes = np.array(group.tables.shape[1:])
    if (sizes < needed).any() or (sizes > max_labels).any():
        raise ValueError(
            f"{name} has tables of shape {tuple(sizes.tolist())}, but its variables have "
            f"{tuple(needed.tolist())} labels. Resize the tables, or set label_counts."
        )


def read_labels(
    name: str,
    labels: Tensor,
    batch_shape: torch.Size,
    event_shape: torch.Size,
    lowest: int,
    highest: int,
) -> Tensor:
    """Integers (…, *batch, *event) as checked labels (…, *batch, V)."""
    num_leading = max(labels.dim() - len(event_shape), 0)
    leading = labels.shape[:num_leading]
    if labels.shape[num_leading:] != event_shape or not _can_broadcast(leading, batch_shape):
        raise ValueError(
            f"{name} has shape {tuple(labels.shape)}. Pass one label per variable, in a shape that "
            f"ends with the event shape {tuple(event_shape)} and broadcasts with the batch shape "
            f"{tuple(batch_shape)}."
        )
    if lowest < 0:
        fix = "Number the labels from 0. -1 marks an unknown label."
    else:
        fix = (
            "Number the labels from 0. If -1 marks missing ones, sample the model with Gibbs, or "
            "train on graph.pseudolikelihood()."
        )
    check_range(name, labels, lowest, highest, fix)
    shape = np.broadcast_shapes(leading, batch_shape)
    return labels.flatten(num_leading).expand(*shape, -1)


def _can_broadcast(first: torch.Size, second: torch.Size) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)


def check_effort(num_chains: int, num_sweeps: int | None) -> None:
    check_count("num_chains", num_chains)
    if num_sweeps is not None:
        check_count("num_sweeps", num_sweeps)


def forbid_missing_labels(unary: Tensor, counts: np.ndarray) -> Tensor:
    if (counts == unary.shape[-1]).all():
        return unary
    missing = np.arange(unary.shape[-1]) >= counts[:, None]
    return unary.masked_fill(torch.as_tensor(missing, device=unary.device), torch.inf)


def check_some_label_is_allowed(unary: Tensor, event_shape: torch.Size, cause: str) -> None:
    if float(unary.detach().max()) < FORBIDDEN:
        return
    has_none = (unary.detach() >= FORBIDDEN).all(-1)
    if has_none.any():
        places = has_none.reshape(*has_none.shape[:-1], *event_shape).nonzero()
        place = tuple(places[0].tolist())
        raise ValueError(f"No label is left for the variable at {place}: {cause}")
