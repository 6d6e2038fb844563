"""Slow, obvious answers that share no code with the package."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom


@dataclass
class NaiveGraph:
    unary: np.ndarray  # (V, L)
    factors: list  # of (variables, table)

    def energy(self, labels):
        """Of labellings (..., V)."""
        labels = np.asarray(labels)
        total = sum(self.unary[v][labels[..., v]] for v in range(len(self.unary)))
        for members, table in self.factors:
            total = total + table[tuple(labels[..., v] for v in members)]
        return total

    def labellings(self):
        num_variables, num_labels = self.unary.shape
        return np.array(list(itertools.product(range(num_labels), repeat=num_variables)))

    def log_partition(self):
        return logsumexp(-self.energy(self.labellings()))

    def probabilities(self):
        return np.exp(-self.energy(self.labellings()) - self.log_partition())

    def marginals(self):
        one_hot = np.eye(self.unary.shape[1])[self.labellings()]
        return np.tensordot(self.probabilities(), one_hot, 1)

    def minimum(self):
        return self.energy(self.labellings()).min()

    def pseudolikelihood(self, labels):
        known = [
            (members, table)
            for members, table in self.factors
            if all(labels[v] >= 0 for v in members)
        ]
        total = 0.0
        for v in np.flatnonzero(np.asarray(labels) >= 0):
            options = np.tile(labels, (self.unary.shape[1], 1))
            options[:, v] = range(len(options))
            energies = self.unary[v]
            for members, table in known:
                if v in members:
                    energies = energies + table[tuple(options[:, u] for u in members)]
            total += -energies[labels[v]] - logsumexp(-energies)
        return total


def naive_grid(unary, pair_energies):
    shape = unary.shape[:-1]
    factors = []
    for offset, (tables, index) in pair_energies.items():
        for p in np.ndindex(shape):
            q = tuple(np.add(p, offset))
            if all(0 <= place < size for place, size in zip(q, shape, strict=True)):
                members = np.ravel_multi_index(p, shape), np.ravel_multi_index(q, shape)
                factors.append((members, tables[index[p]]))
    return NaiveGraph(unary.reshape(-1, unary.shape[-1]), factors)


def assert_draws_follow(draws, naive, false_alarm=1e-4):
    """Independent draws (N, V) pass a Bonferroni-corrected binomial test for every joint state."""
    expected = naive.probabilities()
    num_variables, num_labels = naive.unary.shape
    states = np.ravel_multi_index(tuple(np.asarray(draws).T), (num_labels,) * num_variables)
    counts = np.bincount(states, minlength=len(expected))
    assert_counts_follow(counts, len(states), expected, false_alarm)


def assert_counts_follow(counts, total, expected, false_alarm=1e-4):
    expected = np.clip(expected, 0, 1)
    tails = np.minimum(binom.cdf(counts, total, expected), binom.sf(counts - 1, total, expected))
    assert tails.min() > false_alarm / (2 * tails.size), np.abs(counts / total - expected).max()


def naive_energy_score(samples, target, loss, gamma=0.5):
    count = len(samples)
    accuracy = sum(loss(sample, target) for sample in samples) / count
    diversity = sum(
        loss(samples[k], samples[j]) for k in range(count) for j in range(count) if j != k
    )
    return accuracy - gamma * diversity / (count * (count - 1))
