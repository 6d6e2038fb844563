"""A field's training options, checked and with their defaults filled in."""

from collections.abc import Sequence
from typing import NamedTuple

from pyro_disco.checks import check_choice, check_count, check_positive
from pyro_disco.trees.factor_types import FactorType

_NEIGHBOURS = [(0, 1), (1, 0), (1, 1), (1, -1)]
_PAIR_DISTANCES = (1, 3)


class Recipe(NamedTuple):
    factor_types: list[FactorType]
    refines: bool
    num_stages: int
    subsample: float | None
    progress: bool

    @classmethod
    def of(
        cls,
        factor_types: Sequence[FactorType] | None,
        objective: str,
        num_stages: int | None,
        subsample: float | None,
        progress: bool,
    ) -> "Recipe":
        check_choice("objective", objective, ("contrastive", "pseudolikelihood"))
        if subsample is not None and check_positive("subsample", subsample) > 1:
            raise ValueError(f"subsample is a share of the pixels, at most 1, not {subsample}.")
        refines = objective == "contrastive"
        if num_stages is None:
            num_stages = 2 if refines and factor_types is None else 0
        if factor_types is None:
            factor_types = _default_factor_types(num_stages > 0)
        if not isinstance(factor_types, Sequence) or {type(kind) for kind in factor_types} != {FactorType}:
            raise TypeError("factor_types must be a non-empty list of FactorType, as in [FactorType([(0, 0)])].")
        return cls(list(factor_types), refines, check_count("boosted_stages", num_stages, 0), subsample, progress)


def _default_factor_types(is_boosted: bool) -> list[FactorType]:
    unary = FactorType([(0, 0)], 2, 8) if is_boosted else FactorType([(0, 0)], 10, 15)
    steps = [(distance * down, distance * across) for distance in _PAIR_DISTANCES for down, across in _NEIGHBOURS]
    return [unary, *(FactorType([(0, 0), step]) for step in steps)]
