"""The posterior of a Potts coupling past the exact budget: against quadrature, and calibrated.

The data and the references come from plain loops that share no code with the package.
"""

import sys
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.stats import effective_sample_size
from scipy.integrate import cumulative_trapezoid
from scipy.special import softmax
from scipy.stats import chisquare

from pyro_disco import FactorGraph, Gibbs, VectorizedMCMC
from tests.benchmarks import plain
from tests.graphs import run_mcmc

NUM_LABELS = 3  # so the critical coupling is ln(1 + √3) = 1.005
HIGHEST = 1.8
COUPLINGS = np.linspace(0, HIGHEST, 181)
NOISE = 0.5  # the labels' means are 1 apart


def model(data, is_hidden, pseudo=False):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, HIGHEST))
    graph = FactorGraph.potts(coupling, logits=torch.zeros(*data.shape, NUM_LABELS))
    z = pyro.sample(
        "z", graph.pseudolikelihood() if pseudo else graph, obs=None if is_hidden else data
    )
    if is_hidden:
        pyro.sample("x", dist.Normal(1.0 * z, NOISE).to_event(2), obs=data)


def simulate(side, coupling, is_hidden, seed):
    labels = torch.tensor(plain.swendsen_wang(side, NUM_LABELS, coupling, 1000, seed)[2])
    return torch.normal(1.0 * labels, NOISE) if is_hidden else labels


def posterior_draws(*arguments, **options):
    mcmc = run_mcmc(Gibbs(model), *arguments, runner=VectorizedMCMC, **options)
    return mcmc.get_samples(group_by_chain=True)["coupling"]


@cache
def prior_agreements(side):
    runs = [plain.swendsen_wang(side, NUM_LABELS, coupling, 10_000, 0) for coupling in COUPLINGS]
    return np.array([agreements[500:].mean() for agreements, _, _ in runs])


def by_quadrature(data, is_hidden):
    """The log likelihood has the slope: expected agreement given the data, less that without."""
    if is_hidden:
        logits = dist.Normal(torch.arange(3.0), NOISE).log_prob(data[..., None]).numpy()
        agreements = np.array(
            [plain.mean_agreement(logits, coupling, 1500) for coupling in COUPLINGS]
        )
    else:
        agreements = int((data[1:] == data[:-1]).sum() + (data[:, 1:] == data[:, :-1]).sum())
    slopes = agreements - prior_agreements(len(data))
    weights = softmax(cumulative_trapezoid(slopes, COUPLINGS, initial=0))
    mean = weights @ COUPLINGS
    return mean, np.sqrt(weights @ (COUPLINGS - mean) ** 2)


def against_quadrature(side=32):
    for is_hidden in (False, True):
        for seed, coupling in enumerate((0.7, 1.0, 1.25)):
            data = simulate(side, coupling, is_hidden, seed)
            mean, sd = by_quadrature(data, is_hidden)
            print(f"{'Hidden' if is_hidden else 'Observed'} at {coupling}: {mean:.3f} ± {sd:.3f}")
            for pseudo, num_samples in [(False, 2000), *[(True, 500)] * (not is_hidden)]:
                options = {"num_samples": num_samples, "warmup_steps": 200, "num_chains": 2}
                draws = posterior_draws(data, is_hidden, pseudo, **options)
                print(
                    f"  {'Pseudolikelihood' if pseudo else 'Exchange'}: the mean is off by "
                    f"{(draws.mean() - mean) / sd:+.2f} sd, the sd is {draws.std() / sd:.2f} of "
                    f"the true one; ESS {effective_sample_size(draws):.0f}",
                    flush=True,
                )


def calibration(is_hidden, side=16, num_runs=200):
    """If the sampler is right, each truth's rank among its draws is uniform."""
    truths = np.random.default_rng(int(is_hidden)).uniform(0, HIGHEST, num_runs)
    ranks = []
    for seed, truth in enumerate(truths):
        data = simulate(side, truth, is_hidden, seed)
        options = {"num_samples": 200, "warmup_steps": 60}
        ranks.append(float((posterior_draws(data, is_hidden, **options) < truth).float().mean()))
    covered = np.mean(abs(np.array(ranks) - 0.5) <= 0.45)
    uniformity = chisquare(np.histogram(ranks, 10, (0, 1))[0]).pvalue
    print(
        f"{'Hidden' if is_hidden else 'Observed'} {side}×{side}, {num_runs} runs: 90% intervals "
        f"cover {covered:.1%}; uniform ranks p = {uniformity:.2f}",
        flush=True,
    )


PARTS = {
    "quadrature": against_quadrature,
    "observed": lambda: calibration(is_hidden=False),
    "hidden": lambda: calibration(is_hidden=True),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        pyro.set_rng_seed(0)
        PARTS[part]()
