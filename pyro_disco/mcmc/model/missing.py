"""Read Pyro's ``obs_mask`` on a field as labels of −1."""

from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.implicit.observations import layers_of
from pyro_disco.pyro_internals import is_deterministic, split_by_obs_mask
from pyro_disco.runtime.checks import as_integers


class JoinsObsMask(Messenger):
    """Pyro makes three sites of one, and knows no masks of single pixels. This joins them again."""

    def __enter__(self) -> Any:
        self._given: dict[str, Tensor] = {}  # by the user's name for the site
        self._joined: set[str] = set()
        return super().__enter__()

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self._joined and is_deterministic(msg):
            msg["stop"] = True
        elif name.endswith("_observed") and _is_a_masked_field(msg):
            self._hold_back(msg)
        elif (names := split_by_obs_mask(name)) and names[0] in self._given:
            msg.update(name=names[0], value=self._given[names[0]], is_observed=True, mask=None)

    def _pyro_post_sample(self, msg: Any) -> None:
        if self._given.pop(msg["name"], None) is not None:
            self._joined.add(msg["name"])
            msg["value"] = _Whole(msg["value"])

    def _hold_back(self, msg: Any) -> None:
        name, field = msg["name"].removesuffix("_observed"), msg["fn"]
        seen = torch.as_tensor(msg["mask"], device=msg["value"].device)
        if seen.dim() <= len(field.batch_shape):  # it hides whole graphs
            seen = seen[(..., *[None] * field.event_dim)]
        elif seen.shape[-field.event_dim :] != field.event_shape:
            raise ValueError(
                f"obs_mask at site {name!r} has shape {tuple(seen.shape)}. Give it the labels' "
                f"shape, {tuple(field.shape())}."
            )
        labels = as_integers(f"obs at site {name!r}", msg["value"].masked_fill(~seen, 0))
        self._given[name] = labels.long().masked_fill(~seen, -1)
        msg["stop"] = True

    def __exit__(self, exc_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(exc_type, error, traceback)
        if self._given and exc_type is None:
            raise ValueError(
                f"The masked field '{min(self._given)}_observed' has a name that Pyro keeps for "
                "obs_mask. Rename it."
            )


def _is_a_masked_field(msg: Any) -> bool:
    is_field = isinstance(layers_of(msg["fn"])[-1], FactorGraph)
    return is_field and msg["is_observed"] and msg["mask"] is not None


@dataclass
class _Whole:
    """Pyro's ``torch.where`` between the two parts gives these labels, and broadcasts nothing."""

    labels: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        return args[-1].labels
