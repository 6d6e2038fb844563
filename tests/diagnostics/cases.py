"""Runs and mixtures whose truth is known by construction, as functions of a random generator."""

import numpy as np
import torch
from scipy.signal import lfilter

from pyro_disco import Gibbs, VectorizedMCMC
from tests.graphs import field_model, ising, run_mcmc

SHAPE = (4, 200)


def gibbs(graph, warmup_steps=100, starts=None):
    options = {"num_samples": SHAPE[1], "warmup_steps": warmup_steps, "num_chains": SHAPE[0]}
    if starts is not None:
        options["initial_params"] = {
            "y": torch.tensor(starts)[:, None, None].expand(-1, *graph.event_shape)
        }
    kernel = Gibbs(field_model, start_temperature=20 if starts is None else 1, cluster_moves=False)
    return run_mcmc(kernel, graph, runner=VectorizedMCMC, **options)


def sticky_labels(rng, side, num_labels, stay=0.0):
    """Exact Markov chains in which each pixel has its own, often lopsided, probabilities."""
    limits = rng.dirichlet(np.full(num_labels, 0.5), (side, side)).cumsum(-1).astype(np.float32)
    uniform = rng.random((*SHAPE, side, side), np.float32)
    labels = sum((uniform > limits[..., label]).view(np.uint8) for label in range(num_labels - 1))
    for draw in range(1, SHAPE[1] if stay else 0):
        np.copyto(
            labels[:, draw],
            labels[:, draw - 1],
            where=rng.random(labels[:, 0].shape, np.float32) < stay,
        )
    return labels


def autoregressive(rng, correlation, size):
    noise = rng.normal(size=(SHAPE[0], 200 + SHAPE[1], size))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=1)[:, 200:]


def disjoint_labels(rng):
    """Each chain has its own two of eight labels, with equal means."""
    chains = np.arange(4).reshape(4, 1, 1, 1)
    return {"y": np.where(rng.random((*SHAPE, 10, 10)) < 0.5, chains, 7 - chains)}


def bad_patch(rng):
    labels = sticky_labels(rng, 100, 2, 0.3)
    row, column = rng.integers(95, size=2)
    shares = np.array([0.1, 0.9, 0.9, 0.9]).reshape(4, 1, 1, 1)
    labels[:, :, row : row + 5, column : column + 5] = rng.random((*SHAPE, 5, 5)) < shares
    return {"y": labels}


BAD_RUNS = {
    "cold Ising, chains in both phases": lambda rng: gibbs(ising(16, 0.7), starts=[0, 1, 0, 1]),
    "chains on disjoint labels": disjoint_labels,
    "no burn-in from a wrong start": lambda rng: gibbs(ising(32, 0.45, 0.15), 0, [0, 0, 0, 0]),
    "the same, as a bare array": lambda rng: gibbs(ising(32, 0.45, 0.15), 0, [0, 0, 0, 0]).draws,
    "a continuous drift": lambda rng: {
        "x": autoregressive(rng, 0.5, 1) + 4 * np.exp(-np.arange(200) / 15)[:, None]
    },
    "one bad 5×5 patch in 100×100": bad_patch,
}
GOOD_RUNS = {
    "Gibbs, 3×3": lambda rng: gibbs(ising(3, 0.2, 0.1)),
    "Gibbs, 100×100": lambda rng: gibbs(ising(100, 0.25, 0.05)),
    "independent, 100×100, 4 labels": lambda rng: {"y": sticky_labels(rng, 100, 4)},
    "sticky, 100×100": lambda rng: {"y": sticky_labels(rng, 100, 2, 0.7)},
    "20 correlated series": lambda rng: {"x": autoregressive(rng, 0.6, 20)},
    "Cauchy": lambda rng: {"x": rng.standard_cauchy((*SHAPE, 3))},
}


def _memberships(rng, count, size=600):
    weights = rng.uniform(1, 2.5, count)
    return rng.choice(count, size, p=weights / weights.sum())


def _corners(rng, count, size):
    """Centres one apart in random directions."""
    return np.linalg.qr(rng.normal(size=(size, 4)))[0].T[:count] / 2**0.5


def label_images(rng, count):
    centres = rng.integers(3, size=(count, 12, 12))[_memberships(rng, count)]
    return np.where(rng.random(centres.shape) < 0.3, rng.integers(3, size=centres.shape), centres)


MIXTURES = {
    "normal, 6 sds apart": lambda rng, count: 6 * _memberships(rng, count) + rng.normal(size=600),
    "skewed": lambda rng, count: 12 * _memberships(rng, count) + rng.lognormal(0, 0.8, 600),
    "heavy tails": lambda rng, count: 12 * _memberships(rng, count) + rng.standard_t(2, 600),
    "10 dimensions, 8 sds apart": lambda rng, count: (
        8 * _corners(rng, count, 10)[_memberships(rng, count)] + rng.normal(size=(600, 10))
    ),
    "5 dimensions, heavy tails": lambda rng, count: (
        12 * _corners(rng, count, 5)[_memberships(rng, count)] + rng.standard_t(3, (600, 5))
    ),
    "label images": label_images,
}
