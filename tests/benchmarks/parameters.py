"""Effective draws a second of models whose fields have unknown parameters, on one core.

The least over the parameters counts, by ArviZ's bulk estimate. Our times include the warm-up.
"""

import sys
import time

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch

from pyro_disco import FactorGraph, Gibbs, VectorizedMCMC
from tests.benchmarks import plain
from tests.benchmarks.timing import threads


def run(model, *arguments, num_samples, warmup_steps=200, num_chains=1, clock=time.process_time):
    options = {"warmup_steps": warmup_steps, "num_chains": num_chains, "disable_progbar": True}
    mcmc = VectorizedMCMC(Gibbs(model), num_samples, **options)
    start = clock()
    mcmc.run(*arguments)
    return mcmc, clock() - start


def least_ess(draws):
    """Of (chain, draw, ...) arrays."""
    columns = np.concatenate([one.reshape(*one.shape[:2], -1) for one in draws], -1)
    return min(float(az.ess(column)) for column in np.moveaxis(columns, -1, 0))


def rate(model, *arguments, **options):
    mcmc, seconds = run(model, *arguments, **options)
    draws = [one for one in mcmc.draws.values() if one.dtype.kind == "f"]
    return mcmc, least_ess(draws) / seconds


def autologistic(covariates, labels=None):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 1.5))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
    odds = covariates @ slopes
    logits = torch.stack([torch.zeros_like(odds), odds], -1)
    return pyro.sample("z", FactorGraph.potts(coupling, logits=logits, num_sweeps=500), obs=labels)


def against_a_plain_exchange_sampler():
    """The peer gets our posterior's covariance, its start and our inner sweeps for nothing."""
    covariates = torch.cat([torch.ones(40, 40, 1), torch.randn(40, 40, 2)], -1)
    truth = {"coupling": torch.tensor(0.6), "slopes": torch.tensor([-0.2, 0.6, -0.4])}
    labels = pyro.poutine.condition(autologistic, truth)(covariates)
    run(autologistic, covariates, labels, num_samples=2, warmup_steps=40)
    mcmc, ours = rate(autologistic, covariates, labels, num_samples=4000)
    draws = np.column_stack([mcmc.draws["coupling"][0], mcmc.draws["slopes"][0]]).astype(float)
    num_sweeps = mcmc.diagnostics()["inner_sweeps"]["chain 0"]["z"]

    root = 0.8 * np.linalg.cholesky(np.cov(draws, rowvar=False))
    arguments = covariates.double().numpy(), labels.numpy(), draws.mean(0), root, num_sweeps
    plain.exchange(*arguments, 2)
    start = time.process_time()
    peer = plain.exchange(*arguments, 30_000)
    theirs = least_ess([peer[None]]) / (time.process_time() - start)
    gaps = abs(draws.mean(0) - peer.mean(0)) / peer.std(0)
    print(
        f"Autologistic, 40×40: {ours:.0f} a second, {ours / theirs:.2f} times the plain sampler's "
        f"({num_sweeps} inner sweeps). Means differ by at most {gaps.max():.2f} sd; "
        f"sds over theirs {(draws.std(0) / peer.std(0)).round(2)}"
    )


def three_images(images=None):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 1.5))
    centre = pyro.sample("centre", dist.Normal(2.0, 1.0))
    spread = pyro.sample("spread", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("images", 3):
        mean = pyro.sample("mean", dist.Normal(centre, spread))
        z = pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(3, 3, 2)))
        return pyro.sample("x", dist.Normal(mean[:, None, None] * z, 0.7).to_event(2), obs=images)


def over_seeds(name, model, data, num_samples):
    run(model, data, num_samples=2, warmup_steps=40)
    rates = []
    for seed in range(5):
        pyro.set_rng_seed(seed)
        rates.append(rate(model, data, num_samples=num_samples)[1])
    print(f"{name}: {np.median(rates):.1f} a second, the median of {np.round(rates, 1)}")


def disease_map():
    """The model of the notebook on cot deaths, and its data."""
    import geopandas
    import libpysal

    counties = geopandas.read_file(libpysal.examples.get_path("sids2.shp"))
    borders = libpysal.graph.Graph.build_contiguity(counties).sparse
    births, deaths = torch.tensor(counties[["BIR74", "SID74"]].to_numpy()).float().T
    expected = births * deaths.sum() / births.sum()

    def model(deaths):
        coupling = pyro.sample("coupling", dist.Uniform(0.0, 1.2))
        low = pyro.sample("low", dist.LogNormal(-0.3, 0.4))
        excess = pyro.sample("excess", dist.LogNormal(-0.3, 0.5))
        z = pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(100, 2), edges=borders))
        pyro.sample("deaths", dist.Poisson(expected * (low + excess * z)).to_event(1), obs=deaths)

    return model, deaths


def segmentation(image, is_ordered):
    prior = dist.Normal(torch.zeros(3), 2.0).to_event(1)
    if is_ordered:
        prior = dist.TransformedDistribution(prior, dist.transforms.OrderedTransform())
    means = pyro.sample("means", prior)
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(3), 1.0).to_event(1))
    z = pyro.sample("z", FactorGraph.potts(1.0, logits=torch.zeros(*image.shape, 3)))
    pyro.sample("x", dist.Normal(means[z], scales[z]).to_event(2), obs=image)


def stuck_chains(num_chains=200, side=48):
    """On a new image each, with regions of unequal size. Half have their means in order."""
    num_stuck = 0
    for seed in range(num_chains):
        pyro.set_rng_seed(seed)
        smooth = torch.nn.functional.avg_pool2d(torch.randn(3, side + 14, side + 14), 15, 1)
        truth = (smooth + 0.02 * torch.arange(3)[:, None, None]).argmax(0)
        means = torch.tensor([-1.0, 0.3, 2.0])
        image = torch.normal(means[truth], 0.4)
        mcmc, _ = run(segmentation, image, seed % 2, num_samples=1, warmup_steps=100)
        found = mcmc.get_samples()["means"][0].sort().values
        is_seen = truth.flatten().bincount(minlength=3) > 30
        num_stuck += bool((abs(found - means) > 0.3).any() and is_seen.all())
    print(f"Hidden segmentations: {num_stuck} of {num_chains} chains are stuck after 100 steps")


def on_two_cores():
    model, deaths = disease_map()
    run(model, deaths, num_samples=2, warmup_steps=40)
    seconds = []
    for count in (1, 2):
        pyro.set_rng_seed(0)
        with threads(count):
            options = {"num_samples": 500, "num_chains": 4, "clock": time.perf_counter}
            seconds.append(run(model, deaths, **options)[1])
    print(
        f"Four chains of the disease map: {seconds[0] / seconds[1]:.2f} times as fast on two cores"
    )


PARTS = {
    "autologistic": against_a_plain_exchange_sampler,
    "plate": lambda: over_seeds("Three images", three_images, three_images(), 2000),
    "map": lambda: over_seeds("The disease map", *disease_map(), 2000),
    "stuck": stuck_chains,
    "cores": on_two_cores,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        pyro.set_rng_seed(0)
        PARTS[part]()
