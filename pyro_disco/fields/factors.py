"""Groups of factors that share a stack of energy tables."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.fields.tables import FORBIDDEN, DenseTables, TableFamily, WeightedTables
from pyro_disco.runtime.checks import as_integers, check_range
from pyro_disco.runtime.pickling import PicklesAsTensors
from pyro_disco.runtime.precision import (
    as_exact_tensor,
    float64_device,
    has_own_precision,
    in_float64,
)

MAX_VARIABLES = 2**31 - 1
_LEAST_ROUNDED_INTEGER = 2**53
_HARMLESS_ROUNDING = 1e-5


class Factors(PicklesAsTensors):
    """E factors of k variables each, whose energies are looked up in shared tables.

    :param variables: (E, k), the variables of each factor.
    :param energies: (T, L, …, L), with one axis per variable after the first; or one table,
        (L, …, L). ``+inf`` forbids a combination. An axis may be shorter than L if its variables
        have fewer labels.
    :param index: (*batch, E), each factor's table. Without it, T must be 1 (shared) or E (one
        each).
    :param weights: (*batch, E), a number by which each factor's table is multiplied. Gradients
        reach them, and no table is stored for each factor.

    >>> Factors([[0, 1], [1, 2]], energies=1 - torch.eye(3))
    Factors(2 factors of 2 variables, 1 tables)
    """

    def __init__(
        self,
        variables: ArrayLike | Tensor,
        *,
        energies: ArrayLike | Tensor,
        index: ArrayLike | Tensor | None = None,
        weights: ArrayLike | Tensor | None = None,
    ) -> None:
        self.variables = _read_variables(variables)
        self.tables: TableFamily = _read_tables(energies, self.arity)
        self.index = _read_index(index, len(self.variables), self.tables.shape[0])
        if weights is not None:
            scales = as_energies("weights", weights)
            self.tables, self.index = weigh("weights", self.energies, self.index, scales)

    @classmethod
    def trusted(cls, variables: Tensor, energies: Tensor | TableFamily, index: Tensor) -> "Factors":
        """Skip the checks, for variables and indices that this package built.

        :param variables: (E, k), int32 on the CPU.
        :param energies: (T, L, …, L), float32 or float64; or a table family of that shape.
        :param index: (*batch, E), int32 on the CPU.
        """
        factors = cls.__new__(cls)
        factors.variables = variables
        factors.tables = DenseTables(energies) if isinstance(energies, Tensor) else energies
        factors.index = index
        return factors

    @property
    def arity(self) -> int:
        """k, the number of variables in each factor."""
        return self.variables.shape[1]

    @property
    def energies(self) -> Tensor:
        """(T, L, …, L): every entry of the tables."""
        return self.tables.dense()

    @energies.setter
    def energies(self, energies: Tensor) -> None:
        self.tables = DenseTables(energies)

    def entries(self, labels: Tensor, skip: int | None = None) -> Tensor:
        """(…, E): each factor's place in the flattened tables.

        :param labels: (…, V). A label beyond an axis reads its end; the unaries forbid such a
            label.
        :param skip: a position in the factor, from 0 to k − 1. The result is then each factor's
            line in tables whose axis of that position is moved last.
        """
        entry = self.index.to(labels.device, torch.long)
        for position, size in enumerate(self.tables.shape[1:]):
            if position != skip:
                members = self.variables[:, position].to(labels.device)
                member_labels = labels.index_select(-1, members).clamp(0, size - 1)
                entry = entry * size + member_labels
        return entry

    def base_and_weights(self) -> tuple["Factors", Tensor | None]:
        """Factors with dense tables, and any weights (*batch, E) that make them equal to these."""
        tables = self.tables
        if not isinstance(tables, WeightedTables) or tables.is_small:
            return self, None
        base = Factors.trusted(self.variables, tables.base, tables.choice[self.index])
        return base, tables.weights[self.index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "energies" in state:  # pickles of earlier releases hold a tensor, and no family
            self.tables = DenseTables(vars(self).pop("energies"))

    def __repr__(self) -> str:
        return (
            f"Factors({len(self.variables)} factors of {self.arity} variables, "
            f"{self.tables.shape[0]} tables)"
        )


def as_energies(name: str, value: ArrayLike | Tensor) -> Tensor:
    """Half precision is widened, as it cannot hold FORBIDDEN.

    Python's numbers and integers take the default type if that holds them, and else float64.
    """
    given = as_exact_tensor(name, value)
    if has_own_precision(value):
        return given if given.dtype == torch.float64 else given.float()
    wide = in_float64(given)
    if not given.is_floating_point() and _merges_integers(given, wide):
        raise ValueError(
            f"{name} holds integers that float64 cannot tell apart. Subtract a constant from them."
        )
    if torch.get_default_dtype() != torch.float64 and _survives_float32(wide):
        return given.float()
    if float64_device(given.device) != given.device:
        raise ValueError(
            f"{name} needs float64, which {given.device} lacks. Subtract a constant, or use the "
            "CPU."
        )
    return wide


def check_energies(name: str, energies: Tensor, forbidding: str = "+inf") -> None:
    lowest = float(energies.detach().min()) if energies.numel() else 0.0
    if math.isnan(lowest):
        raise ValueError(f"{name} holds NaN. Use finite values, or {forbidding} to forbid a label.")
    if lowest <= -FORBIDDEN:
        raise ValueError(
            f"{name} makes a label infinitely likely. Only {forbidding} is allowed, and it forbids "
            "a label. To force a label, use clamp()."
        )


def check_tables(name: str, tables: TableFamily) -> None:
    if not isinstance(tables, WeightedTables):
        check_energies(name, tables.dense())
        return
    check_energies(name, tables.base)
    weights = tables.weights.detach()
    if not weights.isfinite().all():
        raise ValueError(
            f"{name} holds NaN or infinite weights. Use finite ones; 0 removes a factor."
        )
    if float(tables.base.detach().max()) >= FORBIDDEN:
        forbids = (tables.base >= FORBIDDEN).flatten(1).any(1).cpu()
        if (forbids[tables.choice] & (weights.cpu() < 0)).any():
            raise ValueError(
                f"{name} gives a negative weight to a table with +inf, which would make those "
                "labels infinitely likely. Use weights of 0 or more."
            )


def weigh(name: str, base: Tensor, index: Tensor, weights: Tensor) -> tuple[TableFamily, Tensor]:
    """The tables and the index of factors that pick ``base[index]`` and have these weights."""
    try:
        shape = np.broadcast_shapes(weights.shape, index.shape)
    except ValueError:
        shape = ()
    if shape[-1:] != index.shape[-1:]:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}. Give one weight per factor, after any batch "
            f"axes: (..., {index.shape[-1]})."
        )
    if len(base) == 1:  # then only distinct weights need a table of their own
        choice = torch.zeros(weights.shape, dtype=torch.int32, device="cpu")
    else:
        choice = index.expand(shape)
        weights = weights.expand(shape)
    tables = WeightedTables(base, choice.reshape(-1), weights.reshape(-1))
    check_tables(name, tables)
    numbers = torch.arange(weights.numel(), dtype=torch.int32, device="cpu")
    return tables, numbers.reshape(weights.shape).expand(shape)


def _merges_integers(integers: Tensor, floats: Tensor) -> bool:
    if not (floats.abs() >= _LEAST_ROUNDED_INTEGER).any():
        return False
    return len(floats.unique()) < len(integers.unique())


def _survives_float32(energies: Tensor) -> bool:
    finite = energies[energies.abs() < FORBIDDEN]
    if not len(finite):
        return True
    spread = float(finite.max() - finite.min()) or 1.0
    error = float((finite.float() - finite).abs().max())
    return error <= _HARMLESS_ROUNDING * min(spread, 1.0)


def _read_variables(given: ArrayLike | Tensor) -> Tensor:
    variables = as_integers("variables", given).cpu()
    if variables.dim() != 2 or variables.shape[1] == 0:
        raise ValueError(
            "variables must have shape (num_factors, variables per factor), not "
            f"{tuple(variables.shape)}. Write one pair as [[0, 1]]."
        )
    check_range("variables", variables, 0, MAX_VARIABLES, "Number the variables from 0.")
    for position in range(1, variables.shape[1]):
        repeats = (variables[:, :position] == variables[:, position, None]).any(1)
        if repeats.any():
            culprit = variables[repeats][0].tolist()
            raise ValueError(
                f"variables lists a variable twice in one factor, {culprit}. "
                "Drop that factor, or move its diagonal into a smaller one."
            )
    return variables.int().contiguous()


def _read_tables(energies: ArrayLike | Tensor, arity: int) -> DenseTables:
    tables = as_energies("energies", energies)
    if tables.dim() not in (arity, arity + 1) or 0 in tables.shape[-arity:]:
        raise ValueError(
            f"energies has shape {tuple(tables.shape)}, but factors of {arity} variables need a "
            f"table with {arity} label axes, or a stack of such tables. Tables are shared across "
            "the batch; choose between them with index."
        )
    check_energies("energies", tables)
    return DenseTables(tables if tables.dim() > arity else tables[None])


def _read_index(given: ArrayLike | Tensor | None, num_factors: int, num_tables: int) -> Tensor:
    if given is None:
        if num_tables not in (1, num_factors):
            raise ValueError(
                f"energies holds {num_tables} tables for {num_factors} factors. Pass index to pick "
                "each factor's table."
            )
        return torch.arange(num_factors, dtype=torch.int32, device="cpu") % max(num_tables, 1)
    index = as_integers("index", given).cpu()
    if index.shape[-1:] != (num_factors,):
        raise ValueError(
            f"index has shape {tuple(index.shape)}. Give it one entry per factor: "
            f"(..., {num_factors})."
        )
    fix = "Each entry must pick one of the tables in energies."
    check_range("index", index, 0, num_tables - 1, fix)
    return index.int()
