"""Likelihoods that couple pixels, and label images as a prior: speed and calibration."""

import sys
import time
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.stats import effective_sample_size
from scipy.ndimage import gaussian_filter
from scipy.stats import chisquare
from torch.nn.functional import conv2d

from pyro_disco import DiscoField, FactorGraph, Gibbs, VectorizedMCMC, diagnose
from tests.benchmarks import peers, plain
from tests.benchmarks.timing import pin_to_one_core
from tests.graphs import run_mcmc

COUPLING = 1.0
NOISE = 0.1  # the labels are 0 and 1


def blur(z, width=5):
    kernel = torch.full((1, 1, width, width), 1 / width**2)
    return conv2d(z.float()[None, None], kernel, padding=width // 2)[0, 0]


def blobs(side, seed, size=5):
    return gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), size) * 3.5 * size


def timed(model, *arguments, **options):
    options = {"runner": VectorizedMCMC, "num_chains": 4} | options
    run_mcmc(Gibbs(model), *arguments, **options | {"num_samples": 1, "warmup_steps": 1})
    start = time.perf_counter()
    mcmc = run_mcmc(Gibbs(model), *arguments, **options)
    return mcmc, time.perf_counter() - start


def deblurring(side=128, num_samples=600):
    truth = torch.from_numpy(blobs(side, 0) > 0)
    image = torch.normal(blur(truth), NOISE)
    prior = FactorGraph.potts(COUPLING, logits=torch.zeros(side, side, 2))

    def model():
        pyro.sample("x", dist.Normal(blur(pyro.sample("z", prior)), NOISE).to_event(2), obs=image)

    mcmc, seconds = timed(model, num_samples=num_samples, warmup_steps=150)
    verdict = diagnose(mcmc)
    z = mcmc.draws["z"]
    right = ((z.mean((0, 1)) > 0.5) == truth.numpy()).mean()
    print(f"Deblurring {side}×{side}: {seconds:.0f} s, {right:.2%} of the labels right\n{verdict}")
    ours = slowest_total(z) / seconds

    # The peer is too slow to mix, so a plain loop of the same moves tells what a sweep is worth.
    start = z[0, -1].astype(np.int64)
    draws = plain.single_flips(start, image.numpy(), COUPLING, NOISE, 4000)
    per_sweep = slowest_total(draws[None]) / len(draws)
    sweep = peers.numpyro_sweep_time(start, image.numpy(), COUPLING, NOISE)
    print(
        f"Effective draws a second: {ours:.2f}; DiscreteHMCGibbs {per_sweep / sweep:.2f}, "
        f"at {sweep:.1f} s a sweep; {ours * sweep / per_sweep:.0f} times as many"
    )


def slowest_total(z):
    """The least effective sample size of the area and of the outlines' length."""
    outline = (z[..., 1:] != z[..., :-1]).sum((2, 3)) + (z[:, :, 1:] != z[:, :, :-1]).sum((2, 3))
    totals = np.stack([z.sum((2, 3)), outline], -1).astype(float)
    return float(effective_sample_size(torch.from_numpy(totals)).min())


@cache
def segmenter(side, size):
    """A given network, calibrated on outlines that lie a little inside or outside of its own."""
    images = np.stack([blobs(side, seed, size) for seed in range(12)])
    masks = images > np.random.default_rng(0).normal(0.3, 0.1, (12, 1, 1))
    network = torch.nn.Conv2d(1, 1, 1)
    network.weight.data[:], network.bias.data[:] = 20, -6
    return DiscoField(network, random_state=0).fit(images, masks.astype(int))


def measured_area(side=256):
    field, image = segmenter(side, 8), blobs(side, 99, 8)
    source = field(image)
    prior = torch.cat([source.sample((100,)).sum((1, 2)) for _ in range(200)]).double()
    noise, area = prior.std() / 10, prior.mean() + prior.std()
    weights = dist.Normal(prior, noise).log_prob(area).softmax(0)
    mean = weights @ prior
    sd = (weights @ (prior - mean) ** 2).sqrt()

    def model():
        z = pyro.sample("z", field(image))
        pyro.sample("area", dist.Normal(z.sum().double(), noise), obs=area)

    mcmc, seconds = timed(model, num_samples=250, warmup_steps=20)
    areas = torch.from_numpy(mcmc.draws["z"].sum((2, 3)).astype(float))
    print(
        f"A {side}×{side} segmentation given its area: {areas.mean():.0f} ± {areas.std():.0f} for "
        f"{mean:.0f} ± {sd:.0f}, off by {(areas.mean() - mean) / sd:+.2f} sd; "
        f"{effective_sample_size(areas) / seconds * 60:.0f} effective draws a minute"
    )


def calibrate(title, model, name, data, num_runs=200, **options):
    """Truths and data come from the model itself."""
    ranks, widths = [], []
    for _ in range(num_runs):
        nodes = pyro.poutine.trace(model).get_trace().nodes
        given = pyro.poutine.condition(model, {data: nodes[data]["value"]})
        draws = run_mcmc(Gibbs(given), runner=VectorizedMCMC, **options).get_samples()[name]
        ranks.append(float((draws < nodes[name]["value"]).float().mean()))
        widths.append(float(draws.quantile(0.95) - draws.quantile(0.05)))
    covered = np.mean(abs(np.array(ranks) - 0.5) <= 0.45)
    uniformity = chisquare(np.histogram(ranks, 10, (0, 1))[0]).pvalue
    print(
        f"{title}, {num_runs} runs: 90% intervals cover {covered:.1%}, and are "
        f"{np.mean(widths):.2f} wide; uniform ranks p = {uniformity:.2f}"
    )


def noise_level(side=8):
    prior = FactorGraph.potts(0.6, logits=torch.zeros(side, side, 2))

    def model():
        noise = pyro.sample("noise", dist.LogNormal(-1.5, 0.4))
        pyro.sample("x", dist.Normal(blur(pyro.sample("z", prior), 3), noise).to_event(2))

    calibrate("A blur's noise level", model, "noise", "x", num_samples=120, warmup_steps=50)


def slope(side=16, count=6):
    labels = segmenter(side, 2)(np.stack([blobs(side, 50 + seed, 2) for seed in range(count)]))

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("images", count):
            areas = pyro.sample("z", labels).sum((-1, -2)) / 10
            pyro.sample("y", dist.Normal(slope * areas, 1.0))

    calibrate("A slope on uncertain areas", model, "slope", "y", num_samples=120, warmup_steps=40)


PARTS = {"deblurring": deblurring, "area": measured_area, "noise": noise_level, "slope": slope}

if __name__ == "__main__":
    if sys.argv[1:] not in (["noise"], ["slope"]):
        pin_to_one_core()
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    for part in sys.argv[1:] or PARTS:
        pyro.set_rng_seed(0)
        PARTS[part]()
