"""Gibbs with NUTS: its speed, its calibration, and the bias of the two approximate likelihoods."""

import sys
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.transforms import OrderedTransform
from scipy.stats import chisquare

from pyro_disco import FactorGraph, Gibbs, Implicit, VectorizedMCMC, diagnose, scored
from tests.graphs import run_mcmc


def potts(side, num_labels, coupling, **options):
    table = -coupling * torch.eye(num_labels)
    return FactorGraph.grid(
        energies=torch.zeros(side, side, num_labels),
        pair_energies={(0, 1): table, (1, 0): table},
        **options,
    )


def segmentation(image, ordered):
    prior = dist.Normal(torch.zeros(3), 2.0).to_event(1)
    means = pyro.sample(
        "means", dist.TransformedDistribution(prior, OrderedTransform()) if ordered else prior
    )
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(3), 1.0).to_event(1))
    z = pyro.sample("z", potts(128, 3, 1.0))
    pyro.sample("image", dist.Normal(means[z], scales[z]).to_event(2), obs=image)


def time_segmentation(ordered):
    truth = potts(128, 3, 1.0, num_sweeps=100).sample()
    image = torch.normal(
        torch.tensor([-1.5, 0.0, 2.0])[truth], torch.tensor([0.5, 0.4, 0.7])[truth]
    )
    start = time.perf_counter()
    mcmc = run_mcmc(
        Gibbs(segmentation),
        image,
        ordered,
        runner=VectorizedMCMC,
        num_samples=500,
        warmup_steps=200,
        num_chains=4,
    )
    seconds = time.perf_counter() - start
    draws = mcmc.get_samples(group_by_chain=True)
    ranks = draws["means"][0].mean(0).argsort().argsort()
    accuracy = (ranks[draws["z"][0].mode(0).values] == truth).float().mean()
    print(
        f"128×128 hidden Potts, 4 chains of 200 + 500: {seconds:.0f} s, {accuracy:.1%} of the "
        "labels right"
    )
    print(
        f"Means by chain:\n{draws['means'].mean(1).numpy().round(2)}\n{diagnose(mcmc)}", flush=True
    )


def small_models(count, image=None, implicit=False):
    """Independent 3×3 models in a plate, each with its own shift of the data."""
    with pyro.plate("models", count, dim=-1):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", potts(3, 2, 0.6))
    loc = shift[:, None, None] + 2.0 * z
    with pyro.plate("columns", 3), pyro.plate("rows", 3), pyro.plate("images", count):
        likelihood = (
            Implicit(lambda noise: loc + noise, dist.Normal(0.0, 1.0))
            if implicit
            else dist.Normal(loc, 1.0)
        )
        return shift, pyro.sample("image", likelihood, obs=image)


def calibration(title, implicit, count=400):
    """Simulation-based: if the sampler is right, each truth's rank among its draws is uniform."""
    truth, image = small_models(count)
    model = (
        scored(small_models, weight=np.sqrt(np.pi)) if implicit else small_models
    )  # 1 / the mean score of N(0, 1)
    options = {"runner": VectorizedMCMC, "num_samples": 19, "warmup_steps": 100, "thinning": 20}
    draws = run_mcmc(Gibbs(model), count, image, implicit, **options).get_samples()["shift"]
    ranks = (draws < truth).sum(0)
    errors = draws.mean(0) - truth
    uniformity = chisquare(np.bincount(ranks // 2, minlength=10)).pvalue
    inside = (ranks > 0) & (ranks < 19)
    print(
        f"{title}: uniform ranks p = {uniformity:.2f}; 90% intervals cover "
        f"{inside.float().mean():.1%}"
    )
    print(f"  bias {errors.mean():+.3f}; posterior sd {draws.var(0).mean().sqrt():.3f}", flush=True)


def unknown_coupling(image, pseudo):
    graph = potts(6, 2, pyro.sample("coupling", dist.Uniform(0.0, 1.5)))
    z = pyro.sample("z", graph.pseudolikelihood() if pseudo else graph)
    pyro.sample("image", dist.Normal(2.0 * z, 0.7).to_event(2), obs=image)


def pseudolikelihood_bias(count=8):
    """Against the exact posterior, by quadrature over the partition functions."""
    couplings = torch.linspace(0, 1.5, 61)
    rows = []
    for _ in range(count):
        image = torch.normal(2.0 * potts(6, 2, 0.6).sample(), 0.7)
        logits = dist.Normal(torch.tensor([0.0, 2.0]), 0.7).log_prob(image[..., None])
        log_evidence = [
            FactorGraph.grid(
                logits=logits, pair_energies=dict.fromkeys([(0, 1), (1, 0)], -c * torch.eye(2))
            ).log_partition()
            - potts(6, 2, c).log_partition()
            for c in couplings
        ]
        weights = torch.stack(log_evidence).softmax(0)
        mean = weights @ couplings
        sd = (weights @ (couplings - mean) ** 2).sqrt()
        draws = run_mcmc(
            Gibbs(unknown_coupling), image, True, num_samples=400, warmup_steps=50
        ).get_samples()["coupling"]
        rows.append([(draws.mean() - mean) / sd, draws.std() / sd])
    shifts, widths = np.array(rows).T
    print(
        f"Pseudolikelihood on 6×6: the mean is off by {shifts.mean():+.2f} ± {shifts.std():.2f} "
        "exact sds"
    )
    print(f"  the sd is {widths.mean():.2f} times the exact one")


PARTS = {
    "speed": lambda: time_segmentation(False),
    "ordered": lambda: time_segmentation(True),
    "exact": lambda: calibration("Exact likelihood", False),
    "scored": lambda: calibration("Scored likelihood", True),
    "pseudolikelihood": pseudolikelihood_bias,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        pyro.set_rng_seed(0)
        PARTS[part]()
