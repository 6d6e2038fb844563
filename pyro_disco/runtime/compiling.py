"""Watch numba compile this package's loops."""

import gc
import math
import time
from typing import Any

from numba.core import event

from pyro_disco.runtime.progress import progress_bar

_SECONDS_WITHOUT_A_WORD = 3


class Compiling(event.Listener):
    """Says why a first run waits. It also rests the garbage collector, which slows numba down."""

    def __init__(self) -> None:
        self._depth = 0
        self._seconds = self._start = 0.0
        self._was_collecting = False

    def on_start(self, news: Any) -> None:
        if not self._depth and news.data["dispatcher"].py_func.__module__.startswith("pyro_disco."):
            self._start, self._was_collecting = time.perf_counter(), gc.isenabled()
            gc.disable()
            self._depth = 1
        elif self._depth:
            self._depth += 1

    def on_end(self, news: Any) -> None:
        self._depth, was_last = max(self._depth - 1, 0), self._depth == 1
        if not was_last:
            return
        if self._was_collecting:
            gc.enable()
        self._seconds += time.perf_counter() - self._start
        if self._seconds > _SECONDS_WITHOUT_A_WORD:
            self._seconds = -math.inf
            progress_bar(bar_format="Compiling loops, which later runs will reuse.").close()
