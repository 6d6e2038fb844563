"""The torch sweep, on the CPU and on any GPU, beside the compiled one."""

from dataclasses import replace

import numpy as np
import torch

from pyro_disco.fields.chains.device import DeviceChains
from pyro_disco.fields.solvers.feasibility import start_chains
from tests.benchmarks.timing import best_times, report
from tests.benchmarks.workloads import W1, W2, build

NUM_CHAINS = 16
NUM_SWEEPS = 5


def sweeping(chains):
    def run():
        chains.sweep(np.ones(NUM_SWEEPS))
        return chains.labels  # which waits for the device

    return run


for name, workload in (("W1", W1), ("W2", W2)):
    potentials = build(*workload.arrays())._potentials()
    compiled = start_chains(potentials, NUM_CHAINS, np.random.default_rng(0))
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        chains = DeviceChains(replace(potentials, unary=potentials.unary.to(device)), NUM_CHAINS)
        chains.labels = compiled.labels
        times = best_times(sweeping(chains), sweeping(compiled))
        rates = (
            f"{NUM_CHAINS * NUM_SWEEPS * workload.side**2 / seconds / 1e6:.0f}" for seconds in times
        )
        report(
            f"torch sweep on {device}, {name}",
            times[0],
            "compiled",
            times[1],
            f"{' against '.join(rates)} M updates/s",
        )
