"""Effective draws a second at the critical point of a Potts field, on one core."""

import math

import numpy as np
import pyro
import torch
from pyro.ops.stats import effective_sample_size

from pyro_disco import FactorGraph, Gibbs, VectorizedMCMC
from tests.benchmarks import plain
from tests.benchmarks.timing import best_times, pin_to_one_core
from tests.graphs import field_model, run_mcmc

SIDE = 128
WARMUP_STEPS = 500
DRAWS = 40_000  # over all chains


def largest_shares(labels, num_labels):
    counts = [(labels == label).sum((2, 3)) for label in range(num_labels)]
    return np.max(counts, 0) / SIDE**2


def at_the_critical_point(num_labels, num_chains):
    coupling = math.log(1 + math.sqrt(num_labels))
    num_samples = DRAWS // num_chains
    found = {}

    def ours():
        graph = FactorGraph.potts(coupling, logits=torch.zeros(SIDE, SIDE, num_labels))
        options = {"num_samples": num_samples, "warmup_steps": WARMUP_STEPS}
        found["ours"] = run_mcmc(
            Gibbs(field_model), graph, runner=VectorizedMCMC, num_chains=num_chains, **options
        )

    def theirs():
        num_steps = WARMUP_STEPS + num_samples
        found["theirs"] = [
            plain.swendsen_wang(SIDE, num_labels, coupling, num_steps, seed)[1][WARMUP_STEPS:]
            for seed in range(num_chains)
        ]

    times = best_times(ours, theirs, repeats=1)
    shares = largest_shares(found["ours"].draws["y"], num_labels), np.array(found["theirs"])
    sizes = [float(effective_sample_size(torch.tensor(trace))) for trace in shares]
    our_rate, their_rate = np.divide(sizes, times)
    print(
        f"{num_labels} labels, {num_chains} chains: {our_rate:.0f} effective draws/s of the "
        f"largest share, and a plain Swendsen–Wang {their_rate:.0f}: {our_rate / their_rate:.2f}×. "
        f"Steps {times[1] / times[0]:.2f}×. Means {shares[0].mean():.3f}, {shares[1].mean():.3f}",
        flush=True,
    )


if __name__ == "__main__":
    pin_to_one_core()
    pyro.set_rng_seed(0)
    for num_labels in (2, 3):
        for num_chains in (1, 4):
            at_the_critical_point(num_labels, num_chains)
