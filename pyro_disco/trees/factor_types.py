"""The structure of a field."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from pyro_disco.runtime.checks import as_integers, check_count, check_positive, check_range
from pyro_disco.trees.compiled.layout import MAX_OFFSET


@dataclass(frozen=True)
class FactorType:
    """Factors that repeat across the image, and the trees that choose their energies.

    :param offsets: the (row, column) of each of the factor's pixels: ``[(0, 0)]`` is a unary, and
        ``[(0, 0), (0, 1)]`` joins horizontal neighbours. In a volume, each is (slice, row, column).
    :param num_trees: whose energies are added up.
    :param max_depth: 1 is the root alone, whose one table makes an ordinary Markov random field.
    :param prior_scale: σ of the Gaussian prior on every table entry. None leaves it to ``fit``.
    :param max_offset: how far this type's tests may look, if less far than the feature tests allow.

    >>> FactorType([(0, 0), (1, 0)], max_depth=4).arity
    2
    """

    offsets: Sequence[tuple[int, ...]]
    num_trees: int = 1
    max_depth: int = 6
    prior_scale: float | None = None
    max_offset: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            offsets=_read_offsets(self.offsets),
            num_trees=check_count("num_trees", self.num_trees),
            max_depth=check_count("max_depth", self.max_depth),
            prior_scale=None
            if self.prior_scale is None
            else check_positive("prior_scale", self.prior_scale),
            max_offset=None
            if self.max_offset is None
            else check_count("max_offset", self.max_offset, 0),
        )

    @property
    def arity(self) -> int:
        return len(self.offsets)


def reach_of(factor_types: Sequence[FactorType]) -> int:
    """How far apart the pixels of a factor lie, at most."""
    return max(
        max(steps) - min(steps)
        for kind in factor_types
        for steps in zip(*kind.offsets, strict=True)
    )


def _read_offsets(offsets: ArrayLike) -> tuple[tuple[int, ...], ...]:
    array = as_integers("offsets", offsets)
    if (
        array.dim() != 2
        or array.shape[1] not in (2, 3)
        or not 0 < len(array) == len(array.unique(dim=0))
    ):
        raise ValueError(
            f"offsets is {offsets!r}. List a different (row, column) for each pixel of the "
            "factor, as in [(0, 0), (0, 1)]."
        )
    if len(array) == 1 and array.any():
        raise ValueError(
            f"offsets is {offsets!r}, a single pixel. A unary is [(0, 0)]; a pair lists both "
            "pixels."
        )
    check_range(
        "offsets", array - array[0], -MAX_OFFSET, MAX_OFFSET, "Keep a factor's pixels closer."
    )
    return tuple(map(tuple, (array - array[0]).tolist()))
