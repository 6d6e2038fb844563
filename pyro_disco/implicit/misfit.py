"""Notice a fit that has settled where the simulator's draws are not like the data."""

import math

import torch
from torch import Tensor

from pyro_disco.implicit.observations import Observation
from pyro_disco.runtime.checks import RefusalError

_WINDOW = 100  # runs
_NUM_BINS = 16
_LEAST_CHI_SQUARE = 30.0
_LEAST_PER_DATUM = 0.1  # a spread that is off by a fifth. The sandwich corrects for less


class Misfit:
    """Where the fit is good, the data's ranks among their draws are uniform."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._log_densities: list[float] = []
        self._counts = torch.zeros(0)
        self._last_window = -math.inf

    def check(self, seen: Observation, log_density: Tensor) -> None:
        if not log_density.requires_grad or not log_density.numel():
            return
        samples = seen.samples.detach()
        ranks = (samples < seen.target).sum(0)[samples.amin(0) < samples.amax(0)]
        counts = ranks.bincount(minlength=len(samples) + 1).cpu()
        self._counts = self._counts + counts if self._log_densities else counts
        self._log_densities.append(float(log_density.detach().mean()))
        if len(self._log_densities) < _WINDOW:
            return

        typical = float(torch.tensor(self._log_densities).nanmedian())
        has_settled = typical <= self._last_window
        self._last_window = typical
        self._log_densities = []
        least = max(_LEAST_CHI_SQUARE / log_density.numel(), _LEAST_PER_DATUM)
        if has_settled and _chi_square_per_datum(self._counts) > least:
            raise RefusalError(
                f"The fit has stopped improving, and the data at site {self._site!r} are not "
                "spread like the simulator's draws, so the intervals would not hold. It may be "
                "stuck at a false optimum: start it elsewhere. Or the simulator cannot make such "
                "data: give its noise a latent scale or shape, or pass a number as weight."
            )


def _chi_square_per_datum(counts: Tensor) -> float:
    bins = counts.double().tensor_split(_NUM_BINS)
    found = torch.stack([in_bin.sum() for in_bin in bins]) / counts.sum()
    expected = torch.tensor([len(in_bin) / len(counts) for in_bin in bins])
    return float(((found - expected).square() / expected).sum())
