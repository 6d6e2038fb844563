"""Run Python generators side by side, each in a forked copy of this process."""

import multiprocessing
import pickle
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from pyro_disco.runtime.threads import num_threads

_SECONDS_TO_STOP = 2.0


class Job(NamedTuple):
    items: Callable[[], Iterator[Any]]
    state: Callable[[], Any]  # once it has stopped


class _Parcel(NamedTuple):
    item: Any
    warnings: list[tuple[str, type[Warning], str, int]]
    error: BaseException | None = None
    is_state: bool = False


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
    context = multiprocessing.get_context("fork")
    must_stop = context.RawValue("b", 0)
    readers: list[Connection] = []
    workers = []
    states: dict[Any, Any] = {}
    try:
        for job in jobs:
            reader, writer = context.Pipe(duplex=False)
            readers.append(reader)
            arguments = (job, writer, readers, must_stop)
            worker = context.Process(target=_work, args=arguments, daemon=True)
            with warnings.catch_warnings():  # the workers use none of this process's threads
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                worker.start()
            workers.append(worker)
            writer.close()
        yield from _zipped(readers, length)
        states = _last_states(readers, patience=None)
    except (KeyboardInterrupt, GeneratorExit):
        must_stop.value = 1
        states = _last_states(readers, _SECONDS_TO_STOP)
        raise
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        for reader in readers:
            reader.close()
        for state in states.values():
            take_state(state)


def _zipped(readers: list[Connection], length: int) -> Iterator[list[Any]]:
    """Whatever arrives is read at once, so that no worker waits for a slower one."""
    queues: dict[Any, deque[Any]] = {reader: deque() for reader in readers}
    seen_warnings: dict[Any, Any] = {}
    for done in range(length):
        while not all(queues.values()):
            unfinished = [reader for reader in readers if done + len(queues[reader]) < length]
            for reader in wait(unfinished):
                parcel = _receive(reader)
                for warning in parcel.warnings:
                    warnings.warn_explicit(*warning, registry=seen_warnings)
                if parcel.error is not None:
                    raise parcel.error
                queues[reader].append(parcel.item)
        yield [queue.popleft() for queue in queues.values()]


def _last_states(readers: list[Connection], patience: float | None) -> dict[Any, Any]:
    """Items that nobody has asked for are dropped."""
    states: dict[Any, Any] = {}
    # An interrupt may have cut a message in two, and a worker may have died.
    with suppress(pickle.UnpicklingError, RuntimeError, OSError):
        while waiting := [reader for reader in readers if reader not in states]:
            ready = wait(waiting, patience)
            if not ready:
                break
            for reader in ready:
                if (parcel := _receive(reader)).is_state:
                    states[reader] = parcel.item
    return states


def _receive(reader: Any) -> _Parcel:
    try:
        return pickle.loads(reader.recv_bytes())
    except EOFError:
        raise RuntimeError(
            "A chain's process died, perhaps for lack of memory. With torch.set_num_threads(1), "
            "the chains take turns in this process."
        ) from None


def _work(job: Job, writer: Connection, readers: list[Connection], must_stop: Any) -> None:
    for reader in readers:  # so that a write fails once the parent is gone
        reader.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    torch.set_num_threads(1)  # the parent's OpenMP threads are not here
    with warnings.catch_warnings(record=True) as caught:
        try:
            for item in job.items():
                raised = [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
                caught.clear()
                writer.send_bytes(pickle.dumps(_Parcel(item, raised)))
                if must_stop.value:
                    break
            writer.send_bytes(pickle.dumps(_Parcel(job.state(), [], is_state=True)))
        except BrokenPipeError:
            return
        except Exception as error:
            writer.send_bytes(pickle.dumps(_Parcel(None, [], _portable(error))))


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a plain one if it cannot be pickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In a chain's process:\n" + "".join(traceback.format_exception(error)))
    return copy
