"""A field's training options, checked and with their defaults filled in."""

from collections.abc import Sequence
from typing import NamedTuple

from pyro_disco.checks import check_choice, check_count, check_positive
from pyro_disco.trees.factor_types import FactorType

_NEIGHBOURS: dict[int, list[tuple[int, ...]]] = {
    2: [(0, 1), (1, 0), (1, 1), (1, -1)],
    3: [(0, 0, 1), (0, 1, 0), (1, 0, 0)],
}
_PAIR_DISTANCES = (1, 3)


class Recipe(NamedTuple):
    factor_types: list[FactorType]
    refines: bool
    num_stages: int
    subsample: float | None
    progress: bool
    memory_gb: float

    @classmethod
    def of(
        cls,
        factor_types: Sequence[FactorType] | None,
        objective: str,
        num_stages: int | None,
        subsample: float | None,
        progress: bool,
        num_axes: int,
        memory_gb: float,
    ) -> "Recipe":
        check_choice("objective", objective, ("contrastive", "pseudolikelihood"))
        if subsample is not None and check_positive("subsample", subsample) > 1:
            raise ValueError(f"subsample is a share of the pixels, at most 1, not {subsample}.")
        refines = objective == "contrastive"
        if num_stages is None:
            num_stages = 2 if refines and factor_types is None else 0
        if factor_types is None:
            factor_types = _default_factor_types(num_stages > 0, num_axes)
        if not isinstance(factor_types, Sequence) or {type(kind) for kind in factor_types} != {FactorType}:
            raise TypeError("factor_types must be a non-empty list of FactorType, as in [FactorType([(0, 0)])].")
        if {len(kind.offsets[0]) for kind in factor_types} != {num_axes}:
            raise ValueError(
                f"factor_types must have offsets of {num_axes} numbers, since spatial_dims is {num_axes}. "
                "Set spatial_dims=3 for volumes, and 2 for images."
            )
        num_stages, memory_gb = check_count("boosted_stages", num_stages, 0), check_positive("memory_gb", memory_gb)
        return cls(list(factor_types), refines, num_stages, subsample, progress, memory_gb)

    def pixel_budget(self, num_channels: int, num_labels: int) -> int:
        """How many training pixels fit in ``memory_gb``, by a rough count of what is kept for each."""
        num_edges = len(self.factor_types[0].offsets[0]) ** 2 + 1
        planes = 4 * (num_channels + num_edges) + 3 * num_labels * (self.num_stages > 0)
        factors = sum(kind.num_trees * (kind.arity + 1) for kind in self.factor_types)
        return int(self.memory_gb * 1e9 / (2 * planes + 4 * (factors + 2 * num_labels + num_channels) + 16))


def _default_factor_types(is_boosted: bool, num_axes: int) -> list[FactorType]:
    origin = (0,) * num_axes
    unary = FactorType([origin], 2, 8) if is_boosted else FactorType([origin], 10, 15)
    steps = [tuple(distance * step for step in way) for distance in _PAIR_DISTANCES for way in _NEIGHBOURS[num_axes]]
    return [unary, *(FactorType([origin, step]) for step in steps)]
