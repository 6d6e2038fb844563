"""Draws that come from no chain."""

from torch import Tensor


class IndependentDraws(dict[str, Tensor]):
    """{site: (draw, ...)}. Its type tells the diagnostics that there is no axis of chains."""
