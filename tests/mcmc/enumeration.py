"""Compare chains with a joint distribution that is written out in full."""

import itertools

import torch
from pyro.ops.stats import effective_sample_size

from pyro_disco import VectorizedMCMC
from tests.graphs import run_mcmc


def labellings(shape, num_labels=2):
    states = itertools.product(range(num_labels), repeat=torch.Size(shape).numel())
    return torch.tensor(list(states)).view(-1, *shape)


def agreements(z):
    down, across = z[..., 1:, :] == z[..., :-1, :], z[..., 1:] == z[..., :-1]
    return down.sum((-1, -2)) + across.sum((-1, -2))


def normalised(log_weights):
    return log_weights.double().flatten().softmax(0).view(log_weights.shape)


def sample(kernel, *arguments, num_samples=400, warmup_steps=30, **options):
    options = {
        "runner": VectorizedMCMC,
        "num_samples": num_samples,
        "warmup_steps": warmup_steps,
    } | options
    return run_mcmc(kernel, *arguments, **options).get_samples(group_by_chain=True)


def effective_sizes(draws):
    """Column by column, since one that is constant would make all NaN."""
    count = draws.shape[0] * draws.shape[1]
    columns = draws.reshape(*draws.shape[:2], -1).unbind(2)
    sizes = torch.stack([effective_sample_size(column) for column in columns])
    return sizes.where(sizes > 0, count).clamp(max=count).view(draws.shape[2:])


def assert_mean(draws, expected):
    """Within four Monte Carlo standard errors, of draws (chain, draw, ...)."""
    draws = draws.double()
    error = draws.std((0, 1)) / effective_sizes(draws).sqrt()
    found = draws.mean((0, 1))
    assert ((found - expected).abs() <= 4 * error + 0.005).all(), (found, expected)


def assert_frequencies(is_met, chances):
    """Of events (chain, draw, event), by the error that their true chances would give."""
    is_met = is_met.double()
    sizes = effective_sizes(is_met)
    sizes = sizes.clamp(max=sizes.median())  # a rare event's own is a poor guess
    found = is_met.mean((0, 1))
    allowed = 4 * (chances * (1 - chances) / sizes).sqrt() + 4 / sizes
    assert ((found - chances).abs() <= allowed).all(), (found, chances, sizes)


def assert_labels_follow(draws, states, weights):
    """By each pixel's labels, each pair's agreement, and each label's count."""

    def events(z):
        flat = z.flatten(z.dim() - states.dim() + 1)
        labels = flat[..., None] == torch.arange(int(states.max()) + 1)
        pairs = flat[..., None] == flat[..., None, :]
        counts = labels.sum(-2)[..., None] == torch.arange(flat.shape[-1] + 1)
        return torch.cat([part.flatten(-2) for part in (labels, pairs, counts)], -1)

    chances = weights.double() @ events(states).double()
    is_open = (chances > 1e-12) & (chances < 1 - 1e-12)
    found = events(draws)
    assert (found[..., ~is_open] == (chances[~is_open] > 0.5)).all()
    assert_frequencies(found[..., is_open], chances[is_open])
