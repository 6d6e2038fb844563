"""Refine the tables by short-run contrastive learning.

Pseudolikelihood leans on true neighbours that prediction does not have. Here the tables are moved until
short chains from random labels, like those of prediction, reproduce the data's statistics.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.feasibility import start_chains
from pyro_disco.fields.schedules import burn_in
from pyro_disco.ranks import Team
from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import add_contrast
from pyro_disco.trees.forest import subtree_sums
from pyro_disco.trees.unrolled import Tables, Unrolled, energies_of, join, to_potentials

CHECKPOINTS = (100, 200, 400, 800)
_ENOUGH_EPOCHS = 25
_PIXELS_PER_SHARD = 6000
_NUM_SHARDS = 2  # of a minibatch; fixed, so that the result does not depend on the threads
_RATE = 2e-3
_TRUST_RATE = 1e-2
_AVERAGED_SHARE = 1 / 8  # of the steps so far
_TEMPERATURES = np.append(burn_in(6), np.ones(14))


def refine(
    forests: Sequence[Forest],
    graphs: Sequence[Unrolled],
    start: Tables,
    precisions: Tables,
    rng: np.random.Generator,
    team: Team,
) -> Iterator[tuple[int, Tables]]:
    """Yield step numbers and running averages of the weights, as Adam moves them."""
    weights, average = _copy(start), _copy(start)
    groups = [{"params": weights.nodes, "lr": _RATE}, {"params": [weights.trust], "lr": _TRUST_RATE}]
    optimizer = torch.optim.Adam(groups, fused=True)

    mean_size = np.mean([(~graph.is_given).sum() for graph in graphs])
    shard_size = int(np.clip(_PIXELS_PER_SHARD / mean_size + 0.5, 1, max(len(graphs) // 8, 1)))
    num_shards = max(_NUM_SHARDS // team.size, 1)
    steps_per_epoch = len(graphs) / (num_shards * shard_size)
    enough_steps = _ENOUGH_EPOCHS * max(team.gather(steps_per_epoch))
    num_steps = next((steps for steps in CHECKPOINTS[1:] if steps >= enough_steps), CHECKPOINTS[-1])
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, num_steps)
    for step in range(1, num_steps + 1):
        shards = [[graphs[n] for n in rng.choice(len(graphs), shard_size, replace=False)] for _ in range(num_shards)]
        gradients = [steps_per_epoch * gradient for gradient in _gradients(forests, shards, weights, rng)]
        team.sum_(gradients)
        for tensor, precision, gradient in zip(weights.tensors(), precisions.tensors(), gradients, strict=True):
            tensor.grad = gradient.addcmul_(precision, tensor)
        optimizer.step()
        decay.step()
        for mean, tensor in zip(average.tensors(), weights.tensors(), strict=True):
            mean.lerp_(tensor, 1 / (1 + _AVERAGED_SHARE * step))
        if step in CHECKPOINTS:
            team.follow_first_([*weights.tensors(), *average.tensors()])  # machines may round differently
            yield step, _copy(average)


def _copy(tables: Tables) -> Tables:
    return Tables([table.clone() for table in tables.nodes], tables.trust.clone())


def _gradients(
    forests: Sequence[Forest], shards: list[list[Unrolled]], weights: Tables, rng: np.random.Generator
) -> list[Tensor]:
    energies = energies_of(forests, weights)
    contrasts = thread_map(
        lambda task: _contrast(join(task[0]), energies, task[1]), zip(shards, rng.spawn(len(shards)), strict=True)
    )
    *nodes, trust = (torch.as_tensor(sum(parts)) for parts in zip(*contrasts, strict=True))
    return [*(subtree_sums(*pair) for pair in zip(forests, nodes, strict=True)), trust]


def _contrast(graph: Unrolled, energies: Tables, rng: np.random.Generator) -> list[np.ndarray]:
    """The data's statistics minus those of a short chain: one array for each forest, then the trust's."""
    chains = start_chains(to_potentials(graph, energies), 1, rng)
    chains.sweep(_TEMPERATURES)
    draws, contrasts = np.ascontiguousarray(chains.labels[:, 0]), []
    for members, leaves, tables in zip(graph.members, graph.leaves, energies.nodes, strict=True):
        contrasts.append(np.zeros(tables.shape, np.float32))
        add_contrast(members, leaves, graph.labels, draws, tables.shape[1], contrasts[-1].reshape(len(tables), -1))
    targets = np.flatnonzero(graph.is_target)
    return [*contrasts, (graph.base[targets, graph.labels[targets]] - graph.base[targets, draws[0, targets]]).sum()]
