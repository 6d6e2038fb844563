"""A field's training options, checked and with their defaults filled in."""

from collections.abc import Sequence
from typing import NamedTuple

from pyro_disco.runtime.checks import check_choice, check_count, check_positive
from pyro_disco.trees.factor_types import FactorType

_DIRECTIONS: dict[int, list[tuple[int, ...]]] = {
    2: [(0, 1), (1, 0), (1, 1), (1, -1)],
    3: [(0, 0, 1), (0, 1, 0), (1, 0, 0)],
}
_PAIR_DISTANCES = (1, 3)
_USUAL_STAGES = 2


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
        *,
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
            num_stages = _USUAL_STAGES if refines and factor_types is None else 0
        num_stages = check_count("boosted_stages", num_stages, 0)
        if factor_types is None:
            factor_types = _default_factor_types(num_stages > 0, num_axes)
        _check_factor_types(factor_types, num_axes)
        return cls(list(factor_types), refines, num_stages, subsample, progress, float(memory_gb))

    def pixel_budget(self, num_channels: int, num_labels: int) -> int:
        """How many training pixels fit in ``memory_gb``, by a rough count of what each takes."""
        num_axes = len(self.factor_types[0].offsets[0])
        num_planes = 4 * (num_channels + num_axes**2 + 1)
        if self.num_stages:
            num_planes += 3 * num_labels
        num_indices = sum(kind.num_trees * (kind.arity + 1) for kind in self.factor_types)
        num_floats = 2 * num_labels + num_channels
        bytes_per_pixel = 2 * num_planes + 4 * (num_indices + num_floats) + 16
        return int(self.memory_gb * 1e9 / bytes_per_pixel)


def _default_factor_types(is_boosted: bool, num_axes: int) -> list[FactorType]:
    origin = (0,) * num_axes
    if is_boosted:
        kinds = [FactorType([origin], num_trees=2, max_depth=8)]
    else:
        kinds = [FactorType([origin], num_trees=10, max_depth=15)]
    for distance in _PAIR_DISTANCES:
        for direction in _DIRECTIONS[num_axes]:
            kinds.append(FactorType([origin, tuple(distance * step for step in direction)]))
    return kinds


def _check_factor_types(kinds: Sequence[FactorType], num_axes: int) -> None:
    if not isinstance(kinds, Sequence) or {type(kind) for kind in kinds} != {FactorType}:
        raise TypeError(
            "factor_types must be a non-empty list of FactorType, as in [FactorType([(0, 0)])]."
        )
    if {len(kind.offsets[0]) for kind in kinds} != {num_axes}:
        raise ValueError(
            f"factor_types must have offsets of {num_axes} numbers, since spatial_dims is "
            f"{num_axes}. Set spatial_dims=3 for volumes, and 2 for images."
        )
