"""Stop a run of Pyro's ``MCMC`` before the draws that it keeps fill the memory.

Pyro tells a kernel neither how long its run is nor whether its draws are kept. So this measures
how much the runner's process grows as the draws are handed over.
"""

import multiprocessing

import psutil

from pyro_disco.pyro_internals import chain_of_this_worker
from pyro_disco.runtime.memory import check_fits

KEEP_FEWER = (
    'Keep fewer with the thinning of VectorizedMCMC, or use graph.marginals("gibbs"), which '
    "keeps none."
)
_BYTES_BETWEEN_LOOKS = 2**24
_MOST_DRAWS_BETWEEN_LOOKS = 4096
_COPIES_AT_THE_PEAK = 3  # Pyro stacks each chain's draws, and then the chains


class KeptDraws:
    """Counts the bytes of the draws that a runner has kept, over all its chains."""

    def __init__(self) -> None:
        parent = multiprocessing.parent_process()
        self._is_in_worker = parent is not None and chain_of_this_worker() is not None
        self._runner = psutil.Process(parent.pid if parent and self._is_in_worker else None)
        self._first_size = self._runner.memory_info().rss
        self._last_size = self._first_size
        self._kept = 0
        self._new_bytes = 0
        self._new_draws = 0

    def add(self, num_bytes: int) -> None:
        """Note a draw that the runner is about to get."""
        self._new_bytes += num_bytes
        self._new_draws += 1
        if self._new_bytes >= _BYTES_BETWEEN_LOOKS or self._new_draws >= _MOST_DRAWS_BETWEEN_LOOKS:
            self._look()

    def _look(self) -> None:
        size = self._runner.memory_info().rss
        growth = size - self._last_size
        handed_over = self._new_bytes
        self._last_size = size
        self._new_bytes = 0
        self._new_draws = 0
        # Kept labels take at least half their size, which is as float32 beside continuous sites.
        if growth < handed_over / 4:
            return

        # A worker's runner grows by the other workers' draws too.
        new = growth if self._is_in_worker else min(growth, handed_over)
        self._kept = min(self._kept + new, max(size - self._first_size, 0))
        peak = _COPIES_AT_THE_PEAK * (self._kept + new)  # if the run ends just before the next look
        held_here = 0 if self._is_in_worker else self._kept
        check_fits(peak - held_here, "The draws that Pyro's MCMC keeps", KEEP_FEWER)
