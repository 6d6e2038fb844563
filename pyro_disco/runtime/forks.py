"""Run Python generators side by side, each in a forked copy of this process."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from threading import Thread
from typing import Any, NamedTuple

import psutil
import torch

from pyro_disco.runtime.threads import num_threads

_SECONDS_PER_BATCH = 0.1
_SECONDS_TO_STOP = 2.0


class Job(NamedTuple):
    items: Callable[[], Iterator[Any]]
    state: Callable[[], Any]  # once it has stopped


class _Batch(NamedTuple):
    items: list[bytes]  # pickled at once, since the job may change them later
    warnings: list[tuple[str, type[Warning], str, int]]
    error: Exception | None


def num_forks() -> int:
    """Forking is safe only on Linux, while no GPU is in use, and if a child may take gradients."""
    is_safe = sys.platform == "linux" and not torch.cuda.is_initialized()
    may_have_children = not multiprocessing.current_process().daemon
    is_wanted = num_threads() > 1 and is_safe and may_have_children
    return num_threads() if is_wanted and _forks_can_take_gradients() else 1


def _forks_can_take_gradients() -> bool:
    """Not after a backward pass where torch sees any accelerator. Only trying can tell."""

    def try_it() -> Iterator[bool]:
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="cpu", requires_grad=True).backward()
        yield True

    try:
        return bool(list(side_by_side([Job(try_it, lambda: None)], 1, lambda state: None)))
    except (RuntimeError, OSError):
        return False


def side_by_side(
    jobs: Sequence[Job], length: int, take_state: Callable[[Any], None]
) -> Generator[list[Any], None, None]:
    """The first ``length`` items of each job, zipped. Warnings and errors are raised here.

    However it ends, ``take_state`` gets the state of each job that can still give it.
    """
    workers: list[_Worker] = []
    patience: float | None = _SECONDS_TO_STOP
    try:
        workers.extend(_Worker(job, length) for job in jobs)
        seen_warnings: dict[Any, Any] = {}
        for _ in range(length):
            while not all(worker.items for worker in workers):
                # Whoever is done goes on at once, so that no worker waits for a slower one.
                busy = {worker.batch: worker for worker in workers if worker.num_left}
                for batch in wait(busy, return_when=FIRST_COMPLETED).done:
                    busy[batch].receive(seen_warnings)
            yield [pickle.loads(worker.items.popleft()) for worker in workers]
        patience = None
    except BrokenExecutor:
        raise RuntimeError(
            "A chain's process died, perhaps for lack of memory. With torch.set_num_threads(1), "
            "the chains take turns in this process."
        ) from None
    finally:
        _stop(workers, take_state, patience)


class _Worker:
    """An executor of one process, which so keeps its job from call to call."""

    def __init__(self, job: Job, length: int) -> None:
        self.items: deque[bytes] = deque()
        self.num_left = length
        # A fork inherits the initializer's arguments, so the user's model is never pickled.
        self.executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _adopt, (job,))
        with warnings.catch_warnings():  # the workers use none of this process's threads
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            self._process = psutil.Process(self.executor.submit(os.getpid).result())
        self.batch = self.executor.submit(_next_batch)

    def receive(self, seen_warnings: dict[Any, Any]) -> None:
        batch = self.batch.result()
        for warning in batch.warnings:
            warnings.warn_explicit(*warning, registry=seen_warnings)
        if batch.error is not None:
            raise batch.error
        self.items += batch.items
        self.num_left = max(self.num_left - len(batch.items), 0)
        if self.num_left:
            self.batch = self.executor.submit(_next_batch)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()  # the executor would wait for a step, however long
        self.executor.shutdown()


def _stop(
    workers: list[_Worker], take_state: Callable[[Any], None], patience: float | None
) -> None:
    try:
        with suppress(BrokenExecutor):
            states = [worker.executor.submit(_state) for worker in workers]
            for state in wait(states, patience).done:
                take_state(state.result())
    finally:
        for worker in workers:
            worker.close()


# The rest runs in the workers.
_job: Job
_items: Iterator[Any]


def _adopt(job: Job) -> None:
    global _job, _items
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    Thread(target=_end_with_the_parent, daemon=True).start()
    torch.set_num_threads(1)  # the parent's OpenMP threads are not here
    _job, _items = job, job.items()


def _end_with_the_parent() -> None:
    """An executor's worker would wait for ever for a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _next_batch() -> _Batch:
    items = []
    failure = None
    end = time.monotonic() + _SECONDS_PER_BATCH
    with warnings.catch_warnings(record=True) as caught:
        try:
            for item in _items:
                items.append(pickle.dumps(item))
                if time.monotonic() > end:
                    break
        except Exception as error:
            failure = _portable(error)
    raised = [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
    return _Batch(items, raised, failure)


def _state() -> Any:
    return _job.state()


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a plain one if it cannot be pickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In a chain's process:\n" + "".join(traceback.format_exception(error)))
    return copy
