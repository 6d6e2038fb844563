"""Leave out the data that masks hide, so that ArviZ counts only the real ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor

from pyro_disco.diagnostics.draws import Arrays
from pyro_disco.diagnostics.export.replay import Replay
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.implicit.observations import layers_of
from pyro_disco.pyro_internals import mask_of
from pyro_disco.runtime.checks import as_array


def graph_of(site: Any) -> FactorGraph | None:
    inner = layers_of(site["fn"])[-1]
    inner = getattr(inner, "graph", inner)  # of a pseudolikelihood
    return inner if isinstance(inner, FactorGraph) else None


def seen_entries(site: Any) -> Tensor | None:
    """Which entries of an observed site are data, on the CPU. None if the site has no mask."""
    value = torch.as_tensor(site["value"])
    masks = [(site["mask"], site["fn"].event_dim)] if site["mask"] is not None else []
    for layer in layers_of(site["fn"]):
        if isinstance(layer, MaskedDistribution):
            masks.append((mask_of(layer), layer.event_dim))
    if graph_of(site) is not None and (value < 0).any():  # unknown labels
        masks.append((value >= 0, 0))
    if not masks:
        return None
    seen = torch.ones(torch.broadcast_shapes(value.shape, site["fn"].shape()), dtype=torch.bool)
    for mask, event_dim in masks:
        seen = seen & torch.as_tensor(mask).cpu()[(..., *[None] * event_dim)]
    return seen


class Mask(NamedTuple):
    seen: np.ndarray  # for each entry of the site
    num_axes: int  # the leading ones, which count the data. The others lie within a datum

    @property
    def is_datum(self) -> np.ndarray:
        return np.asarray(self.seen.any(tuple(range(self.num_axes, self.seen.ndim))))

    @property
    def axes(self) -> slice:
        """Those along which data are hidden, and any between them. They become one axis."""
        is_datum = self.is_datum
        axes = [axis for axis in range(self.num_axes) if np.diff(is_datum, axis=axis).any()]
        return slice(axes[0], axes[-1] + 1) if axes else slice(0, 0)

    @property
    def places(self) -> np.ndarray:
        """Of the data that stay, as flat indices into those axes."""
        others = [*range(self.axes.start), *range(self.axes.stop, self.num_axes)]
        return np.flatnonzero(self.is_datum.any(tuple(others)))

    def select(self, values: np.ndarray, num_leading: int) -> np.ndarray:
        start, stop = num_leading + self.axes.start, num_leading + self.axes.stop
        if start == stop:
            return values
        merged = values.reshape(*values.shape[:start], -1, *values.shape[stop:])
        return merged.take(self.places, start)

    def select_observed(self, values: np.ndarray) -> np.ndarray:
        """What is hidden within a datum becomes NaN."""
        seen = self.select(self.seen, 0)
        values = self.select(np.broadcast_to(values, self.seen.shape), 0)
        return values if seen.all() else np.where(seen, values, np.nan)


def read_masks(replay: Replay | None, observed: Arrays) -> dict[str, Mask]:
    """Of the sites that hide something. A mask may follow a latent, so it must at every draw."""
    if replay is None:
        return {}
    masks: dict[str, Mask] = {}
    names = list(observed)
    for chain, draw in np.ndindex(replay.draws.shape):
        sites = replay.sites(replay.values(chain, draw))
        for name in names:
            seen = seen_entries(sites[name])
            if seen is not None:
                so_far = as_array(name, seen) | (name in masks and masks[name].seen)
                masks[name] = Mask(so_far, so_far.ndim - sites[name]["fn"].event_dim)
        names = [name for name, mask in masks.items() if not mask.seen.all()]
        if not names:
            break
    return {name: masks[name] for name in names}
