"""Where a latent's values may lie, in a form that can be saved."""

from typing import Any, NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.transforms import AffineTransform, ComposeTransform

SHAPED = {
    name: getattr(constraints, name)
    for name in (
        "corr_cholesky",
        "lower_cholesky",
        "ordered_vector",
        "positive_definite",
        "positive_ordered_vector",
        "simplex",
    )
}
_MATRICES = ("lower_cholesky", "positive_definite")
_UNBOUNDED = tuple(map(type, (constraints.real, constraints.integer)))


class Support(NamedTuple):
    kind: str  # "real", "integer", "one_hot", or one of SHAPED
    lower: Tensor | None = None
    upper: Tensor | None = None
    moves: bool = False  # other sites set a bound, which is then left out here

    def from_free(self) -> Transform:
        """An integer n is taken as the interval from n to n + 1."""
        if self.kind in SHAPED:
            return (transform_to if self.kind in _MATRICES else biject_to)(SHAPED[self.kind])
        lower = self.lower
        upper = self.upper + 1 if self.kind == "integer" and self.upper is not None else self.upper
        if lower is not None and upper is not None:
            return ComposeTransform([_Probit(), AffineTransform(lower, upper - lower)])
        if lower is not None:
            return biject_to(constraints.greater_than(lower))
        return biject_to(constraints.real if upper is None else constraints.less_than(upper))

    def inside(self, values: Tensor) -> Tensor:
        """Off the bounds, on which rounding may have put them."""
        if self.lower is not None:
            bound = self.lower.to(values.dtype)
            values = values.maximum(bound.nextafter(bound.new_tensor(torch.inf)))
        if self.upper is not None:
            bound = self.upper.to(values.dtype)
            values = values.minimum(bound.nextafter(bound.new_tensor(-torch.inf)))
        return values


class _Probit(Transform):
    """It makes a uniform prior normal, which is where a flow starts."""

    domain = constraints.real
    codomain = constraints.unit_interval
    bijective = True

    def _call(self, free: Tensor) -> Tensor:
        return torch.special.ndtr(free)

    def _inverse(self, shares: Tensor) -> Tensor:
        return torch.special.ndtri(shares.clamp(1e-15, 1 - 1e-15))


def read_support(name: str, priors: list[Any]) -> Support:
    """From the site's distribution in several runs."""
    first, *others = (_innermost(prior.support) for prior in priors)
    for kind, constraint in SHAPED.items():
        if type(first) is type(constraint):
            return Support(kind)
    if first is constraints.one_hot:
        return Support("one_hot")
    if first is constraints.boolean:
        return Support("integer", *torch.tensor([0, 1], dtype=torch.float64))

    bounds = bounds_of(first)
    is_plain = first.event_dim == 0 and any(bound is not None for bound in bounds)
    if not (is_plain or isinstance(first, _UNBOUNDED) or _is_labels(first)):
        raise ValueError(
            f"The latent {name!r} has the support {first}, which has no map to free numbers. "
            "Sample free numbers and compute it from them, or leave it out of latents=."
        )
    is_fixed = [
        all(same_bound(bound, bounds_of(other)[end]) for other in others)
        for end, bound in enumerate(bounds)
    ]
    lower, upper = (bound if stays else None for bound, stays in zip(bounds, is_fixed, strict=True))
    return Support("integer" if first.is_discrete else "real", lower, upper, not all(is_fixed))


def bounds_of(support: Any) -> list[Tensor | None]:
    bounds: list[Tensor | None] = []
    for end in ("lower_bound", "upper_bound"):
        bound = torch.as_tensor(getattr(_innermost(support), end, torch.inf), dtype=torch.float64)
        bounds.append(bound.detach().cpu() if bound.isfinite().all() else None)
    return bounds


def same_bound(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _is_labels(support: Any) -> bool:
    return support.is_discrete and not isinstance(support, constraints.multinomial)


def _innermost(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support
