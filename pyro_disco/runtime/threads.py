"""A thread pool for compiled loops, as large as ``torch.get_num_threads()``.

numba's own ``parallel=True`` kills forked chains and resets torch's thread count, so the loops
release the GIL and run here instead.
"""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from threading import Event, local
from typing import TypeVar

import numpy as np
import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

WORK_PER_CALL = 2**25  # vector operations; Ctrl-C is seen only between compiled calls
_VISITS_WORTH_THREADS = 2**14
_this_thread = local()


def num_threads() -> int:
    """How many threads the caller may use: one, if it is itself a task of the pool."""
    return 1 if getattr(_this_thread, "in_pool", False) else torch.get_num_threads()


def thread_map(function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """``[function(task) for task in tasks]``, computed on the pool."""
    tasks = list(tasks)
    cancelled = Event()
    if len(tasks) < 2 or num_threads() == 1:
        return [_run(function, task, getattr(_this_thread, "cancelled", None)) for task in tasks]
    pool = _pool(os.getpid(), num_threads())
    futures = []
    try:
        for task in tasks:
            futures.append(pool.submit(_run, function, task, cancelled))
        return [future.result() for future in futures]
    except BaseException:
        cancelled.set()
        wait([future for future in futures if not future.cancel()])
        raise


def _run(function: Callable[[Task], Result], task: Task, cancelled: Event | None) -> Result:
    _this_thread.cancelled = cancelled
    stop_if_cancelled()
    return function(task)


def stop_if_cancelled() -> None:
    """Ctrl-C reaches only the main thread, so a long task of the pool calls this between its
    compiled calls.
    """
    if (cancelled := getattr(_this_thread, "cancelled", None)) and cancelled.is_set():
        raise CancelledError


def share_out(function: Callable[[np.ndarray], None], items: np.ndarray, num_visits: int) -> None:
    """Call ``function`` on one part of ``items`` per thread, if that many visits to variables are
    worth threads.
    """
    if num_visits < _VISITS_WORTH_THREADS or len(items) < 2 or num_threads() == 1:
        stop_if_cancelled()
        function(items)
    else:
        thread_map(function, np.array_split(items, min(num_threads(), len(items))))


@functools.lru_cache(maxsize=2)
def _pool(process_id: int, size: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(size, "pyro_disco", initializer=_join_pool)


def _join_pool() -> None:
    _this_thread.in_pool = True
