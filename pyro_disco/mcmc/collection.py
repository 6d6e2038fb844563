"""The draws that a run has given so far."""

from contextlib import closing

import numpy as np

from pyro_disco.mcmc.kept_draws import KEEP_FEWER
from pyro_disco.mcmc.runs import Run
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.progress import progress_bar

Arrays = dict[str, np.ndarray]
_LEAST_BYTES_PER_STEP = 64  # its plan and its traces take so much, however small a draw is


class Collection:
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
        check_fits(count * max(bytes_per_step, _LEAST_BYTES_PER_STEP), "The kept draws", KEEP_FEWER)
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
