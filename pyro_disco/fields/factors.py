"""Groups of factors that share a stack of energy tables."""

from typing import Any

import torch
from torch import Tensor

from pyro_disco.runtime.checks import as_integers, check_range
from pyro_disco.runtime.precision import (
    as_exact_tensor,
    float64_device,
    has_own_precision,
    in_float64,
)

# Stands in for +inf wherever energies are subtracted, so that no NaN can arise. Sums of it fit in float32.
FORBIDDEN = 1e30
MAX_VARIABLES = 2**31 - 1
_LEAST_ROUNDED_INTEGER = 2**53
_HARMLESS_ROUNDING = 1e-5


def as_energies(name: str, value: Any) -> Tensor:
    """Half precision is widened, as it cannot hold FORBIDDEN.

    Python's numbers and integers take the default type if that holds them, and else float64.
    """
    given = as_exact_tensor(name, value)
    if has_own_precision(value):
        return given if given.dtype == torch.float64 else given.float()
    wide = in_float64(given)
    has_huge_integers = (
        not given.is_floating_point() and (wide.abs() >= _LEAST_ROUNDED_INTEGER).any()
    )
    if has_huge_integers and len(wide.unique()) < len(given.unique()):
        raise ValueError(
            f"{name} holds integers that float64 cannot tell apart. Subtract a constant from them."
        )
    if torch.get_default_dtype() != torch.float64 and _survives_float32(wide):
        return given.float()
    if float64_device(given.device) != given.device:
        raise ValueError(
            f"{name} needs float64, which {given.device} lacks. Subtract a constant, or use the CPU."
        )
    return wide


def _survives_float32(energies: Tensor) -> bool:
    finite = energies[energies.abs() < FORBIDDEN]
    if not len(finite):
        return True
    spread = float(finite.max() - finite.min()) or 1.0
    error = float((finite.float() - finite).abs().max())
    return error <= _HARMLESS_ROUNDING * min(spread, 1.0)


def check_energies(name: str, energies: Tensor, forbidding: str = "+inf") -> None:
    lowest = float(energies.detach().min()) if energies.numel() else 0.0
    if lowest != lowest:
        raise ValueError(f"{name} holds NaN. Use finite values, or {forbidding} to forbid a label.")
    if lowest <= -FORBIDDEN:
        raise ValueError(
            f"{name} makes a label infinitely likely. Only {forbidding} is allowed, and it forbids a label. "
            "To force a label, use clamp()."
        )


class Factors:
    """E factors of k variables each, whose energies are looked up in shared tables.

    :param variables: (E, k), the variables of each factor.
    :param energies: (T, L, …, L), with one axis per variable after the first; or one table, (L, …, L).
        ``+inf`` forbids a combination. An axis may be shorter than L if its variables have fewer labels.
    :param index: (*batch, E), each factor's table. Without it, T must be 1 (shared) or E (one each).

    >>> Factors([[0, 1], [1, 2]], energies=1 - torch.eye(3))
    Factors(2 factors of 2 variables, 1 tables)
    """

    def __init__(self, variables: Any, *, energies: Any, index: Any = None) -> None:
        self.variables = _check_variables(variables)
        self.energies = _check_tables(energies, self.arity)
        self.index = _check_index(index, len(self.variables), len(self.energies))

    @classmethod
    def trusted(cls, variables: Tensor, energies: Tensor, index: Tensor) -> "Factors":
        """Skip the checks, for int32 variables and indices that this package built."""
        factors = cls.__new__(cls)
        factors.variables, factors.energies, factors.index = variables, energies, index
        return factors

    @property
    def arity(self) -> int:
        return self.variables.shape[1]

    def entries(self, labels: Tensor, skip: int | None = None) -> Tensor:
        """Each factor's place in the flattened tables, (…, E), at ``labels`` (…, V).

        With ``skip``, its line in tables whose axis of that position is moved last. A label beyond an axis
        reads its end; the unaries forbid such a label.
        """
        entry = self.index.to(labels.device, torch.long)
        for position, size in enumerate(self.energies.shape[1:]):
            if position != skip:
                members = self.variables[:, position].to(labels.device)
                entry = entry * size + labels.index_select(-1, members).clamp(0, size - 1)
        return entry

    def __repr__(self) -> str:
        return f"Factors({len(self.variables)} factors of {self.arity} variables, {len(self.energies)} tables)"


def _check_variables(variables: Any) -> Tensor:
    variables = as_integers("variables", variables).cpu()
    if variables.dim() != 2 or variables.shape[1] == 0:
        raise ValueError(
            f"variables must have shape (num_factors, variables per factor), not {tuple(variables.shape)}. "
            "Write one pair as [[0, 1]]."
        )
    check_range("variables", variables, 0, MAX_VARIABLES, "Number the variables from 0.")
    for position in range(1, variables.shape[1]):
        repeats = (variables[:, :position] == variables[:, position, None]).any(1)
        if repeats.any():
            raise ValueError(
                f"variables lists a variable twice in one factor, {variables[repeats][0].tolist()}. "
                "Drop that factor, or move its diagonal into a smaller one."
            )
    return variables.int().contiguous()


def _check_tables(energies: Any, arity: int) -> Tensor:
    tables = as_energies("energies", energies)
    if tables.dim() not in (arity, arity + 1) or 0 in tables.shape[-arity:]:
        raise ValueError(
            f"energies has shape {tuple(tables.shape)}, but factors of {arity} variables need a table with "
            f"{arity} label axes, or a stack of such tables. Tables are shared across the batch; choose "
            "between them with index."
        )
    check_energies("energies", tables)
    return tables if tables.dim() > arity else tables[None]


def _check_index(index: Any, num_factors: int, num_tables: int) -> Tensor:
    if index is None:
        if num_tables not in (1, num_factors):
            raise ValueError(
                f"energies holds {num_tables} tables for {num_factors} factors. Pass index to pick each factor's table."
            )
        return torch.arange(num_factors, dtype=torch.int32, device="cpu") % max(num_tables, 1)
    index = as_integers("index", index).cpu()
    if index.shape[-1:] != (num_factors,):
        raise ValueError(
            f"index has shape {tuple(index.shape)}. Give it one entry per factor: (..., {num_factors})."
        )
    check_range(
        "index", index, 0, num_tables - 1, "Each entry must pick one of the tables in energies."
    )
    return index.int()
