"""Time one hidden field, and print the result as JSON.

It uses only what every release has, so that it can run on an earlier one too.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.transforms import OrderedTransform
from pyro.ops.stats import effective_sample_size

from pyro_disco import FactorGraph, Factors, Gibbs, VectorizedMCMC

SIDE = 128


def potts(side, num_labels, coupling, **options):
    table = -coupling * torch.eye(num_labels)
    return FactorGraph.grid(
        energies=torch.zeros(side, side, num_labels),
        pair_energies={(0, 1): table, (1, 0): table},
        **options,
    )


def timed_run(model, *arguments, num_samples, warmup_steps, num_chains):
    mcmc = VectorizedMCMC(
        Gibbs(model),
        num_samples,
        warmup_steps=warmup_steps,
        num_chains=num_chains,
        disable_progbar=True,
    )
    start = time.perf_counter()
    mcmc.run(*arguments)
    return mcmc.get_samples(group_by_chain=True), time.perf_counter() - start


def segmentation(image, ordered):
    prior = dist.Normal(torch.zeros(3), 2.0).to_event(1)
    if ordered:
        prior = dist.TransformedDistribution(prior, OrderedTransform())
    means = pyro.sample("means", prior)
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(3), 1.0).to_event(1))
    z = pyro.sample("z", potts(SIDE, 3, 1.0))
    pyro.sample("image", dist.Normal(means[z], scales[z]).to_event(2), obs=image)


def time_segmentation(ordered):
    rng = np.random.default_rng(0)
    truth = torch.tensor(rng.integers(3, size=(SIDE // 8, SIDE // 8)).repeat(8, 0).repeat(8, 1))
    noise = torch.tensor(rng.normal(size=truth.shape), dtype=torch.float32)
    image = torch.tensor([-1.5, 0.0, 2.0])[truth] + torch.tensor([0.5, 0.4, 0.7])[truth] * noise
    timed_run(segmentation, image, ordered, num_samples=1, warmup_steps=4, num_chains=1)  # compiles
    draws, seconds = timed_run(
        segmentation, image, ordered, num_samples=500, warmup_steps=200, num_chains=4
    )
    ranks = draws["means"].mean(1).argsort(1).argsort(1)
    likeliest = draws["z"].mode(1).values
    accuracy = (ranks.gather(1, likeliest.flatten(1)) == truth.flatten()).float().mean(1)
    means = draws["means"].sort(-1).values
    return {
        "seconds": seconds,
        "accuracy": float(accuracy.min()),
        "ess": float(effective_sample_size(means).min()),
    }


def disease_map(deaths, expected, edges):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 1.5))
    low = pyro.sample("low", dist.LogNormal(0.0, 0.5))
    excess = pyro.sample("excess", dist.LogNormal(0.0, 0.5))
    rates = torch.stack([low, low + excess])
    neighbours = Factors(edges, energies=-coupling * torch.eye(2))
    z = pyro.sample("z", FactorGraph(energies=torch.zeros(len(deaths), 2), factors=[neighbours]))
    pyro.sample("deaths", dist.Poisson(expected * rates[z]).to_event(1), obs=deaths)


def time_disease_map(num_samples):
    with np.load(Path(os.environ["PYRO_DISCO_DATA"], "spatial", "sids.npz")) as file:
        deaths = torch.tensor(file["deaths"], dtype=torch.float32)
        expected = torch.tensor(file["expected"], dtype=torch.float32)
        data = deaths, expected, torch.tensor(file["edges"])
    timed_run(disease_map, *data, num_samples=1, warmup_steps=1, num_chains=1)
    draws, seconds = timed_run(
        disease_map, *data, num_samples=num_samples, warmup_steps=num_samples // 4, num_chains=2
    )
    parameters = torch.stack([draws[name] for name in ("coupling", "low", "excess")], -1)
    return {
        "seconds": seconds,
        "ess": float(effective_sample_size(parameters).min()),
        "means": parameters.mean((0, 1)).tolist(),
        "sds": parameters.std((0, 1)).tolist(),
    }


def time_chain(length=10**5, num_labels=4):
    pairs = torch.arange(length).unfold(0, 2, 1)
    table = torch.randn(num_labels, num_labels)
    for count in (10, length):  # the first compiles
        start = time.perf_counter()
        factors = [Factors(pairs[: count - 1], energies=table)]
        FactorGraph(energies=torch.randn(count, num_labels), factors=factors).marginals("exact")
    return {"seconds": time.perf_counter() - start}


CASES = {
    "chain": time_chain,
    "segmentation": lambda: time_segmentation(ordered=False),
    "ordered": lambda: time_segmentation(ordered=True),
    "disease": lambda num_samples: time_disease_map(int(num_samples)),
}

if __name__ == "__main__":
    torch.set_num_threads(int(os.environ.get("THREADS", "1")))
    pyro.set_rng_seed(0)
    print(json.dumps(CASES[sys.argv[1]](*sys.argv[2:])))
