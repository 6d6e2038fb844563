"""Draw K samples through a simulator of several stages."""

from typing import Any

import torch
from torch import Tensor

_SPARE_AXES = 4  # between a stage's K draws and its batch, for the plates that later sites open


class Stages:
    """The unobserved implicit sites of one run. Their K draws lie left of every plate."""

    def __init__(self, num_samples: int) -> None:
        self.num_samples = num_samples
        self._depth = 0
        self.names: list[str] = []

    def add(self, name: str, source: Any, plates: torch.Size) -> Tensor:
        """The stage's value, (K, 1, …, 1, *batch, *event)."""
        self._depth = self._depth or max(len(plates), len(source.batch_shape)) + _SPARE_AXES
        self.names.append(name)
        draws = self.draw(name, source, plates)
        num_spare = self._depth + 1 + source.event_dim - draws.dim()
        return draws.unflatten(0, (-1, *[1] * num_spare))

    def reach(self, batch_shape: tuple[int, ...], plates: torch.Size) -> bool:
        """Whether a distribution of this shape was made from a stage's value."""
        return (
            bool(self.names)
            and len(batch_shape) > len(plates)
            and batch_shape[:2] == (self.num_samples, 1)
        )

    def draw(self, name: str, source: Any, plates: torch.Size) -> Tensor:
        """(K, *batch, *event): one draw for each of those upstream."""
        if not getattr(source, "has_rsample", False):
            raise ValueError(
                f"Site {name!r} cannot be scored: it has no rsample. Use its density, or a "
                "relaxation."
            )
        batch_shape = source.batch_shape
        depth = self._depth
        if self.reach(batch_shape, plates):
            batch_shape = batch_shape[1:]
            depth = len(batch_shape)
            while len(batch_shape) > len(plates) and batch_shape[0] == 1:
                batch_shape = batch_shape[1:]
        batch_shape = torch.broadcast_shapes(batch_shape, plates)
        if not self.names:
            whole = source if batch_shape == source.batch_shape else source.expand(batch_shape)
            return whole.rsample((self.num_samples,))
        if len(batch_shape) >= depth:
            raise ValueError(
                f"Site {name!r} has too many batch axes. Open its plates before site "
                f"{self.names[0]!r}."
            )
        spare_axes = [1] * (depth - len(batch_shape))
        draws = source.expand((self.num_samples, *spare_axes, *batch_shape)).rsample()
        return draws.reshape(self.num_samples, *batch_shape, *source.event_shape)
