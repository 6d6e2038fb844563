"""The ladder of temperatures in parallel tempering."""

import numpy as np

from pyro_disco.runtime.checks import warn

_FIRST_ROUND = 16
_LEAST_SWAP_RATE = 0.05


class Ladder:
    """The inverse temperatures (B, rung), from 1 downwards, and how often neighbours swap."""

    def __init__(self, num_graphs: int, num_rungs: int, max_temperature: float) -> None:
        self.betas = np.tile(np.geomspace(1, 1 / max_temperature, num_rungs), (num_graphs, 1))
        self._forget()

    @property
    def swap_rates(self) -> np.ndarray:
        return self._chances / max(self._num_records, 1)

    def swap_chances(self, energies: np.ndarray) -> np.ndarray:
        """(chain, B, rung − 1), from the energies (chain, B, rung). They count in the rates."""
        chances = np.exp(np.minimum(np.diff(self.betas) * np.diff(energies), 0))
        self._chances += chances.mean(0)
        self._num_records += 1
        return chances

    def adapt(self) -> None:
        """Move the inner rungs so that all pairs refuse equally often (Syed et al. 2022)."""
        for betas, rates in zip(self.betas, self.swap_rates, strict=True):
            barrier = np.append(0, np.cumsum(1 - rates + 1e-3))
            betas[:] = np.interp(np.linspace(0, barrier[-1], len(betas)), barrier, betas)
        self._forget()

    def check_rates(self) -> None:
        rate = self.swap_rates.min()
        if rate < _LEAST_SWAP_RATE:
            warn(
                f"Some neighbouring temperatures swap only {rate:.1%} of the time, so tempering "
                "does little. Raise num_temperatures, or lower max_temperature."
            )

    def _forget(self) -> None:
        self._chances = np.zeros_like(self.betas[:, 1:])
        self._num_records = 0


def adaptation_steps(warmup_steps: int) -> set[int]:
    """Rounds that double in length, up to half of the warm-up."""
    rounds = (warmup_steps >> halvings for halvings in range(1, warmup_steps.bit_length()))
    return {step for step in rounds if step >= _FIRST_ROUND}
