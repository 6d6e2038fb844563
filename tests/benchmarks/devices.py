"""Work on any GPU, beside the same on all the CPU's threads."""

import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from pyro_disco import DiscoField
from pyro_disco.fields.chains.device import DeviceChains
from pyro_disco.fields.solvers.feasibility import start_chains
from tests.benchmarks.timing import best_times, report, threads
from tests.benchmarks.workloads import W1, W2, build

NUM_SWEEPS = 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sweeping(chains):
    def run():
        chains.sweep(np.ones(NUM_SWEEPS))
        return chains.labels  # which waits for the device

    return run


def sweeps(name, workload, num_chains, num_images):
    unary, pairs = workload.arrays()
    potentials = build(unary + torch.randn(num_images, *unary.shape), pairs)._potentials()
    compiled = start_chains(potentials, num_chains, np.random.default_rng(0))
    chains = DeviceChains(replace(potentials, unary=potentials.unary.to(DEVICE)), num_chains)
    chains.labels = compiled.labels
    with threads(1):
        times = best_times(sweeping(chains), sweeping(compiled), repeats=2)
    updates = num_chains * num_images * NUM_SWEEPS * workload.side**2
    note = " against ".join(f"{updates / seconds / 1e6:.0f}" for seconds in times)
    work = f"{name} on {DEVICE}, {num_images}×{num_chains} chains"
    report(work, times[0], "compiled, one core", times[1], f"{note} M updates/s")


def field_times(device):
    """Of a fit to 24 images of 128×128, and a prediction of 16 of 512×512. No encoder."""
    rng = np.random.default_rng(0)
    images, new = (
        gaussian_filter(rng.normal(size=(count, side, side)), (0, 3, 3))
        for count, side in ((24, 128), (16, 512))
    )
    with patch("torch.cuda.is_available", lambda: device == "cuda"):
        start = time.perf_counter()
        field = DiscoField(encoder=None, random_state=0).fit(images, images > 0.02).to(device)
        middle = time.perf_counter()
        is_right = np.asarray(field.predict(new)) == (new > 0.02)
    return middle - start, time.perf_counter() - middle, is_right.mean()


if __name__ == "__main__":
    for name, workload in (("W1", W1), ("W2", W2)):
        for sizes in [(16, 1), *[(1, 1), (16, 16)] * (DEVICE == "cuda")]:
            sweeps(name, workload, *sizes)
    if DEVICE == "cuda":
        field_times("cuda")  # it compiles
        ours, theirs = field_times("cuda"), field_times("cpu")
        peer = f"{torch.get_num_threads()} CPU threads"
        report("DiscoField.fit on cuda", ours[0], peer, theirs[0])
        report(
            "predict on cuda", ours[1], peer, theirs[1], f"{ours[2]:.1%} and {theirs[2]:.1%} right"
        )
