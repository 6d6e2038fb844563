"""What a chain asks of its blocks."""

from typing import Any, Protocol

from pyro_disco.mcmc.sites import Sites

Statistics = dict[str, Any]


class Block(Protocol):
    """A move of some of one chain's latents, given all the others."""

    def step(self, sites: Sites, temperature: float) -> tuple[Sites, Statistics]:
        """The model's sites after the move, and numbers to trace, under ArviZ's names.

        At temperature 1 the move must leave the posterior unchanged. Other blocks, or the user,
        may have changed any value since the last call.
        """

    def report(self) -> Statistics:
        """What to add to the chain's diagnostics."""
