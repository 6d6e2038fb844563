import os
import re
import time
from contextlib import contextmanager
from pathlib import Path

import torch


def best_times(*functions, repeats=5):
    """The least time of each function. They take turns, after one untimed call each to compile."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, seconds in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start)
    return [min(seconds[1:]) for seconds in times]


def report(work, ours, peer_name, peer, note=""):
    print(
        f"{work:<38}{ours:8.3f} s  {peer_name:<22}{peer:8.3f} s {peer / ours:7.2f}×  {note}",
        flush=True,
    )


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def pin_to_one_core():
    """JAX has no switch for its threads, but sizes its pools by the cores that it may use."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)


def megabytes(field):
    """Of this process, on Linux: VmRSS now, or VmHWM at its peak.

    getrusage would count the parent's peak too.
    """
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_growth(function):
    """The megabytes by which the process's resident memory rises during the call."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    function()
    return megabytes("VmHWM") - before
