"""Gibbs sweeps on one thread, through the public call, building and packing included."""

import torch

from tests.benchmarks import plain
from tests.benchmarks.timing import best_times, report
from tests.benchmarks.workloads import W1, build


def against_a_plain_loop(num_sweeps=1000):
    arrays = W1.arrays()
    ours, theirs = best_times(
        lambda: build(*arrays).marginals("gibbs", num_chains=1, num_sweeps=num_sweeps),
        lambda: plain.gibbs(*plain.stack(*arrays), num_sweeps),
    )
    rate = W1.side**2 * num_sweeps / ours / 1e6
    report(f"Gibbs on W1, {num_sweeps} sweeps", ours, "a plain numba loop", theirs, f"{rate:.0f} M updates/s")


def main():
    torch.set_num_threads(1)
    against_a_plain_loop()
