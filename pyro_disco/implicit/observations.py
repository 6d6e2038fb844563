"""Read a scored site: its sampler, its data, and which of them count."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro.distributions import ExpandedDistribution, MaskedDistribution
from pyro.poutine.indep_messenger import CondIndepStackFrame
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution

from pyro_disco.dissimilarities import flatten_event
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.pyro_internals import mask_of
from pyro_disco.runtime.checks import check_finite
from pyro_disco.runtime.precision import as_exact_tensor

_WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution)


class NotFiniteDrawError(ValueError):
    pass


class Observation(NamedTuple):
    samples: Tensor  # (K, *batch, *event)
    target: Tensor  # (*batch, *event), in its own type and on its own device
    # Like the target. Where it is false, the samples and the target are zero.
    is_seen: Tensor | None


def is_simulated(site: Any) -> bool:
    """Whether the site is drawn from, and never asked for a density."""
    return bool(site["infer"].get("score")) or is_implicit(site["fn"])


def is_implicit(distribution: Any) -> bool:
    return isinstance(_down_to_the_source(distribution)[-1], Implicit)


def plate_shape(plates: Sequence[CondIndepStackFrame]) -> torch.Size:
    sizes = {plate.dim: plate.size for plate in plates if plate.dim is not None}
    return torch.Size(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def observe(
    name: str, source: Any, samples: Tensor, value: Any, mask: Tensor | bool | None
) -> Observation:
    """``mask`` is that of Pyro's handlers. The source's own may also hide single coordinates."""
    shape = samples.shape[1:]
    target = as_exact_tensor(f"obs at site {name!r}", value)
    if not _fits(target.shape, shape, source.event_dim):
        raise ValueError(
            f"obs at site {name!r} has shape {tuple(target.shape)}, but the distribution's is "
            f"{tuple(shape)}. Reshape obs, and index it by the plate when subsampling."
        )
    masks = [
        (mask_of(layer), layer.event_dim)
        for layer in _down_to_the_source(source)
        if isinstance(layer, MaskedDistribution)
    ]
    is_seen = None
    for layer_mask, event_dim in [*masks, (mask, source.event_dim)]:
        if layer_mask is not None and layer_mask is not True:
            spread = _spread_mask(
                name, torch.as_tensor(layer_mask, device=samples.device), event_dim, shape
            )
            is_seen = spread if is_seen is None else is_seen & spread
    if is_seen is not None:
        samples = samples.masked_fill(~is_seen, 0)
        target = target.where(is_seen.to(target.device), target.new_zeros(()))
    check_finite(
        f"obs at site {name!r}", target, "Hide them with poutine.mask, or drop those data."
    )
    try:
        check_finite(
            f"The draw at site {name!r}", samples, "Check the inputs, and lower the learning rate."
        )
    except ValueError as error:
        raise NotFiniteDrawError(*error.args) from None
    return Observation(samples, target.expand(shape), is_seen)


def check_whole_events(name: str, seen: Observation, event_dim: int) -> None:
    """For losses that compare coordinates, to which a hidden one's zero would be data."""
    if seen.is_seen is None:
        return
    is_seen = flatten_event(seen.is_seen, event_dim)
    if (is_seen.any(-1) != is_seen.all(-1)).any():
        raise ValueError(
            f"The mask at site {name!r} hides single coordinates. Hide whole data, or use "
            "Euclidean()."
        )


def _fits(given: torch.Size, expected: torch.Size, event_dim: int) -> bool:
    """Only leading axes may broadcast: a column against a row would score all against all."""
    while len(given) > event_dim and given[0] == 1 and len(given) <= len(expected):
        given = given[1:]
    if not event_dim <= len(given) <= len(expected):
        return False
    return given == expected[len(expected) - len(given) :]


def _spread_mask(name: str, mask: Tensor, event_dim: int, shape: torch.Size) -> Tensor:
    try:
        return mask.reshape(mask.shape + (1,) * event_dim).expand(shape)
    except RuntimeError:
        raise ValueError(
            f"The mask at site {name!r} has shape {tuple(mask.shape)}, but the batch has "
            f"{tuple(shape[: len(shape) - event_dim])}. Give one entry for each datum, and index "
            "it by the plate."
        ) from None


def _down_to_the_source(distribution: Any) -> list[Any]:
    """The layers, through transforms too."""
    layers = layers_of(distribution)
    if isinstance(layers[-1], TransformedDistribution):
        return layers + _down_to_the_source(layers[-1].base_dist)
    return layers


def layers_of(distribution: Any) -> list[Any]:
    """From the outside in: Pyro's wrappers, and last the distribution itself."""
    layers = [distribution]
    while isinstance(layers[-1], _WRAPPERS):
        layers.append(layers[-1].base_dist)
    return layers
