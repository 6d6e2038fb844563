"""Keep a run's draws, and stop it before they fill the memory."""

import multiprocessing
from contextlib import closing

import numpy as np
import psutil

from pyro_disco.mcmc.running.runs import Run
from pyro_disco.pyro_internals import chain_of_this_worker
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.progress import progress_bar

Arrays = dict[str, np.ndarray]
_LEAST_BYTES_PER_STEP = 64  # its plan and its traces take so much, however small a draw is
_KEEP_FEWER = (
    'Keep fewer with the thinning of VectorizedMCMC, or use graph.marginals("gibbs"), which '
    "keeps none."
)
_BYTES_BETWEEN_LOOKS = 2**24
_MOST_DRAWS_BETWEEN_LOOKS = 4096
_COPIES_AT_THE_PEAK = 3  # Pyro stacks each chain's draws, and then the chains


class KeptDraws:
    """The draws that a run under ``VectorizedMCMC`` has given so far."""

    def __init__(self, run: Run, warmup_steps: int, saves_warmup: bool) -> None:
        self.run = run
        self._warmup_steps = warmup_steps
        self._first_stored = 0 if saves_warmup else warmup_steps
        self._num_steps = 0
        self._stored = {name: draws[:, None][:, :0] for name, draws in run.draws().items()}

    @property
    def num_kept(self) -> int:
        return max(self._num_steps - self._warmup_steps, 0)

    def plan(self, num_samples: int, thinning: int) -> list[int]:
        """The sweeps of each step to come, with room made for their draws. No chain moves."""
        steps_to_warm = max(self._warmup_steps - self._num_steps, 0)
        self._make_room(self._num_steps + steps_to_warm + num_samples - self._first_stored)
        return [1] * steps_to_warm + [thinning] * num_samples

    def add(self, sweeps_by_step: list[int], show_progress: bool) -> None:
        """Take the planned steps. If this is interrupted, the whole steps stay."""
        try:
            with closing(self.run.steps(sweeps_by_step)) as pauses:
                for _ in progress_bar(
                    pauses, "Sampling", show=show_progress, total=len(sweeps_by_step)
                ):
                    self._store()
        finally:
            self.run.forget_after(self._num_steps)

    def split(self) -> tuple[Arrays, Arrays]:
        """The draws of the warm-up, and the kept ones. Either is empty if it has none."""
        end = max(self._num_steps - self._first_stored, 0)
        middle = min(self._warmup_steps - self._first_stored, end)
        warmup = {name: draws[:, :middle] for name, draws in self._stored.items() if middle}
        kept = {name: draws[:, middle:end] for name, draws in self._stored.items() if end > middle}
        return warmup, kept

    def _make_room(self, count: int) -> None:
        bytes_per_step = sum(values.nbytes for values in self.run.draws().values())
        check_fits(
            count * max(bytes_per_step, _LEAST_BYTES_PER_STEP), "The kept draws", _KEEP_FEWER
        )
        end = max(self._num_steps - self._first_stored, 0)
        for name, old in self._stored.items():
            new = np.empty((len(old), count, *old.shape[2:]), old.dtype)
            new[:, :end] = old[:, :end]
            self._stored[name] = new

    def _store(self) -> None:
        place = self._num_steps - self._first_stored
        if place >= 0:
            for name, values in self.run.draws().items():
                self._stored[name][:, place] = values
        self._num_steps += 1


class MemoryGuard:
    """Counts the bytes of the draws that Pyro's ``MCMC`` has kept, over all its chains.

    Pyro tells a kernel neither how long its run is nor whether its draws are kept. So this measures
    how much the runner's process grows as the draws are handed over.
    """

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
        check_fits(peak - held_here, "The draws that Pyro's MCMC keeps", _KEEP_FEWER)
