"""The calibration of Gibbs with NUTS, under an exact and a scored likelihood."""

import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import chisquare

from pyro_disco import FactorGraph, Gibbs, Implicit, VectorizedMCMC, scored
from tests.graphs import run_mcmc


def small_models(count, image=None, implicit=False):
    """Independent 3×3 models in a plate, each with its own shift of the data."""
    with pyro.plate("models", count, dim=-1):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", FactorGraph.potts(0.6, logits=torch.zeros(3, 3, 2)))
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


PARTS = {
    "exact": lambda: calibration("Exact likelihood", False),
    "scored": lambda: calibration("Scored likelihood", True),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        pyro.set_rng_seed(0)
        PARTS[part]()
