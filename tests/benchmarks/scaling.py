"""Threads, growth with size, working memory, and the first call."""

import subprocess
import sys
import time

import torch

from tests.benchmarks.timing import best_times, peak_growth, report, threads
from tests.benchmarks.workloads import W1, W2, W3, build

CASES = {
    "Gibbs on W1": (W1, lambda graph: graph.marginals("gibbs", num_chains=1)),
    "Gibbs on W2": (W2, lambda graph: graph.marginals("gibbs", num_chains=1, num_sweeps=50)),
    "TRW-S on W3": (W3, lambda graph: graph.map("trws", num_sweeps=5)),
}


def two_threads():
    for name, workload in (("W1", W1), ("W2", W2)):
        arrays = workload.resized(1024).arrays()

        def run(count, arrays=arrays):
            with threads(count):
                build(*arrays).marginals("gibbs", num_chains=1)

        two, one = best_times(lambda: run(2), lambda: run(1), repeats=3)
        report(f"{name} at 1024², 200 sweeps, 2 threads", two, "1 thread", one)


def measure(name, factor):
    """In a fresh process: the first call's extra time, the time after it, and the growth of the
    peak memory.
    """
    torch.set_num_threads(1)
    workload, call = CASES[name]
    small = workload.resized(30).arrays()
    arrays = workload.resized(round(workload.side * factor**0.5)).arrays()
    start = time.perf_counter()
    call(build(*small))
    first = time.perf_counter() - start - best_times(lambda: call(build(*small)), repeats=1)[0]
    megabytes = peak_growth(lambda: call(build(*arrays)))
    print(first, best_times(lambda: call(build(*arrays)), repeats=2)[0], megabytes)


def growth():
    for name, (workload, call) in CASES.items():
        call(build(*workload.resized(30).arrays()))  # fills the compiler's cache
        command = [sys.executable, "-m", __spec__.name, name]
        runs = [
            subprocess.run([*command, factor], capture_output=True, check=True).stdout
            for factor in ("1", "10")
        ]
        (first, seconds, megabytes), (_, more_seconds, more_megabytes) = (
            map(float, run.split()) for run in runs
        )
        print(
            f"{name}: {seconds:.3f} s and {megabytes:.0f} MB; with 10× the pixels, "
            f"{more_seconds:.3f} s and {more_megabytes:.0f} MB; the first call adds {first:.2f} s"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        two_threads()
        growth()
