"""Sweeps below Normal or Poisson data whose means are weighted sums over pixels."""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.layout import HigherOrder, Pairwise
from pyro_disco.mcmc.compiled.cells import IMPOSSIBLE, Lists, conditional, draw
from pyro_disco.runtime.jit import compiled, inlined

_LEAST_RATE = 1e-9


class Linear(NamedTuple):
    """Datum j has the mean Σᵢ weightⱼᵢ·levels[j, yᵢ]."""

    data_of: Lists  # each pixel
    weights: np.ndarray  # beside those lists
    levels: np.ndarray  # (datum, label)
    data: np.ndarray
    factors: np.ndarray  # of each datum's energy: a Normal's precision, and any scale or mask
    is_poisson: np.ndarray


@compiled
def means_of(linear: Linear, state: np.ndarray) -> np.ndarray:
    means = np.zeros(len(linear.data))
    starts, items = linear.data_of
    for v in range(len(state)):
        for link in range(starts[v], starts[v + 1]):
            means[items[link]] += linear.weights[link] * linear.levels[items[link], state[v]]
    return means


@inlined
def _cost(linear: Linear, means: np.ndarray, v: int, old: int, new: int) -> float:
    """Of changing one pixel's label."""
    (starts, items), weights, levels, data, factors, is_poisson = linear
    total = 0.0
    for link in range(starts[v], starts[v + 1]):
        j = items[link]
        step = weights[link] * (levels[j, new] - levels[j, old])
        if is_poisson[j]:
            ratio = max(means[j] + step, _LEAST_RATE) / max(means[j], _LEAST_RATE)
            total += factors[j] * (step - data[j] * np.log(ratio))
        else:
            total += factors[j] * step * (step / 2 + means[j] - data[j])
    return total


@inlined
def _relabel(linear: Linear, means: np.ndarray, state: np.ndarray, v: int, new: int) -> None:
    (starts, items), weights, levels = linear[:3]
    for link in range(starts[v], starts[v + 1]):
        j = items[link]
        means[j] += weights[link] * (levels[j, new] - levels[j, state[v]])
    state[v] = new


@compiled
def sweep_linear(
    graph: Pairwise,
    higher: HigherOrder | None,
    linear: Linear,
    state: np.ndarray,
    pairs: np.ndarray,
    beta: float,
    temperature: float,
    uniforms: np.ndarray,
) -> np.ndarray:
    """For each pair, draw the pixel if both are the same, and else try to swap their labels.

    ``beta`` multiplies the field's energy. Returns what each pixel's visits changed in the data's.
    """
    means = means_of(linear, state)
    energies = np.empty(graph.tables.shape[1])
    costs = np.empty(len(energies))
    changes = np.zeros(len(state))
    for visit in range(len(pairs)):
        v, other = pairs[visit, 0], pairs[visit, 1]
        ours, theirs = state[v], state[other]
        if v == other:
            conditional(graph, higher, state, v, energies)
            for label in range(len(energies)):
                costs[label] = 0.0 if label == ours else _cost(linear, means, v, ours, label)
                energies[label] = beta * energies[label] + costs[label]
            label = draw(energies, temperature, uniforms[visit])
            if label != ours:
                changes[v] += costs[label]
                _relabel(linear, means, state, v, label)
        elif ours != theirs:
            conditional(graph, higher, state, v, energies)
            if energies[theirs] > IMPOSSIBLE:
                continue
            of_field, of_data = (
                energies[theirs] - energies[ours],
                _cost(linear, means, v, ours, theirs),
            )
            _relabel(linear, means, state, v, theirs)
            conditional(graph, higher, state, other, energies)
            of_field += energies[ours] - energies[theirs]
            of_data += _cost(linear, means, other, theirs, ours)
            is_taken = beta * of_field + of_data < -temperature * np.log(uniforms[visit])
            changes[v] += of_data if is_taken else 0.0
            _relabel(linear, means, state, other if is_taken else v, ours)
    return changes
