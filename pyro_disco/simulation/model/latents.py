"""Where a model's latents may lie, and their map to free numbers and categories, and back."""

import math
from typing import Any, NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.transforms import AffineTransform, ComposeTransform
from torch.nn.functional import one_hot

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

_MOST_CATEGORIES = 64
_MOST_COUNTS = 12  # an unbounded count with more values is taken as a number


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

    def log_abs_det_jacobian(self, free: Tensor, shares: Tensor) -> Tensor:
        return -(free**2 + math.log(2 * math.pi)) / 2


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


class Latent(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    support: Support
    categories: Tensor | None  # the values of a discrete site, if they are few

    @property
    def coded_shape(self) -> torch.Size:
        if self.support.kind == "one_hot":
            return torch.Size(self.shape[:-1])
        if self.categories is not None:
            return torch.Size(self.shape)
        return torch.Size(self.support.from_free().inverse_shape(torch.Size(self.shape)))

    def encode(self, values: Tensor) -> Tensor:
        if self.support.kind == "one_hot":
            values = values.argmax(-1)
        values = values.double().contiguous()
        if self.categories is not None:
            return torch.searchsorted(self.categories, values).clamp(max=len(self.categories) - 1)
        if self.support.kind == "integer":
            return self.support.from_free().inv(values + torch.rand_like(values))
        return self.support.from_free().inv(self.support.inside(values))

    def log_volumes(self, values: Tensor) -> Tensor:
        """(row,): what turns the codes' log density into the values'; −inf outside the support."""
        support, values = self.support, values.double()
        if self.categories is not None:
            is_inside = torch.isin(
                values,
                self.categories.new_tensor([0, 1])
                if support.kind == "one_hot"
                else self.categories,
            )
            return is_inside.reshape(len(values), -1).all(1).double().log()
        if support.moves or support.kind in (*_MATRICES, "integer"):
            raise ValueError(
                f"The posterior of {self.name!r} has no exact density, as it is a count of many "
                "values, a covariance, or bounded by another site. Work with its draws."
            )
        transform = support.from_free()
        free = self.encode(values)
        volumes = -transform.log_abs_det_jacobian(free, values).reshape(len(values), -1).sum(1)
        is_inside = (
            SHAPED[support.kind].check(values) if support.kind in SHAPED else values.isfinite()
        )
        for bound, sign in ((support.lower, 1), (support.upper, -1)):
            is_inside = is_inside if bound is None else is_inside & (sign * (values - bound) >= 0)
        return volumes.where(is_inside.reshape(len(values), -1).all(1), -torch.inf)

    def decode(self, codes: Tensor) -> Tensor:
        if self.support.kind == "one_hot":
            return one_hot(codes, self.shape[-1]).to(self.dtype)
        if self.categories is not None:
            return self.categories[codes].to(self.dtype)
        values = self.support.from_free()(codes)
        if self.support.kind == "integer":
            whole = values.floor()
            upper = self.support.upper
            return (whole if upper is None else whole.minimum(upper)).to(self.dtype)
        return self.support.inside(values.to(self.dtype))


class Codes(NamedTuple):
    numbers: Tensor  # (simulation, number)
    categories: Tensor  # (simulation, entry)

    def take(self, index: Tensor) -> "Codes":
        return Codes(self.numbers[index], self.categories[index])


def describe(name: str, values: Tensor, support: Support) -> Latent:
    categories = None
    if support.kind == "one_hot":
        categories = torch.arange(values.shape[-1], dtype=torch.float64)
    elif support.kind == "integer":
        seen = values.unique().double()
        most = _MOST_COUNTS if support.upper is None else _MOST_CATEGORIES
        categories = seen if len(seen) <= most else None
    return Latent(name, tuple(values.shape[1:]), values.dtype, support, categories)


def encode(latents: list[Latent], values: dict[str, Tensor]) -> Codes:
    count = len(values[latents[0].name])
    numbers = [torch.zeros(count, 0, dtype=torch.float64)]
    categories = [torch.zeros(count, 0, dtype=torch.long)]
    for latent in latents:
        codes = latent.encode(values[latent.name]).reshape(count, -1)
        (numbers if latent.categories is None else categories).append(codes)
    return Codes(torch.cat(numbers, 1), torch.cat(categories, 1))


def decode(latents: list[Latent], codes: Codes) -> dict[str, Tensor]:
    rests = {True: codes.numbers, False: codes.categories}
    values = {}
    for latent in latents:
        is_numbers = latent.categories is None
        size = latent.coded_shape.numel()
        site_codes, rests[is_numbers] = rests[is_numbers].tensor_split([size], 1)
        values[latent.name] = latent.decode(
            site_codes.reshape(len(site_codes), *latent.coded_shape)
        )
    return values


def num_numbers(latents: list[Latent]) -> int:
    return sum(latent.coded_shape.numel() for latent in latents if latent.categories is None)


def category_counts(latents: list[Latent]) -> list[int]:
    """For each discrete entry."""
    return [
        len(latent.categories)
        for latent in latents
        if latent.categories is not None
        for _ in range(latent.coded_shape.numel())
    ]
