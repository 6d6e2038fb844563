"""Refine the tables by short-run contrastive learning.

Pseudolikelihood leans on true neighbours that prediction does not have. Here the tables are moved
until short chains from random labels, like those of prediction, reproduce the data's statistics.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from pyro_disco.fields.chains.schedules import burn_in
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.runtime.ranks import current_team
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import add_contrast
from pyro_disco.trees.model.forests import Tables, energies_of, subtree_sums
from pyro_disco.trees.model.graphs import to_potentials
from pyro_disco.trees.model.unrolling import Unrolled, join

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
) -> Iterator[tuple[int, Tables]]:
    """Yield step numbers and running averages of the weights, as Adam moves them."""
    team = current_team()
    parameters = nn.ParameterList(start.map(torch.clone).tensors()).requires_grad_(False)
    weights = _as_tables(parameters)
    averaged = AveragedModel(parameters, multi_avg_fn=_forget_early_steps)
    averaged.update_parameters(parameters)
    average = _as_tables(averaged.module)

    mean_size = np.mean([graph.num_free for graph in graphs])
    shard_size = int(np.clip(_PIXELS_PER_SHARD / mean_size + 0.5, 1, max(len(graphs) // 8, 1)))
    num_shards = max(_NUM_SHARDS // team.size, 1)
    steps_per_epoch = len(graphs) / (num_shards * shard_size)
    num_steps = _enough_steps(max(team.gather(steps_per_epoch)))
    optimizer = torch.optim.Adam(weights.nodes, _RATE, fused=True)
    optimizer.add_param_group({"params": [weights.trust], "lr": _TRUST_RATE})
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, num_steps)

    for step in range(1, num_steps + 1):
        chosen = [rng.choice(len(graphs), shard_size, replace=False) for _ in range(num_shards)]
        shards = [[graphs[number] for number in numbers] for numbers in chosen]
        gradients = [
            steps_per_epoch * gradient for gradient in _gradients(forests, shards, weights, rng)
        ]
        team.sum_(gradients)
        for tensor, precision, gradient in zip(
            weights.tensors(), precisions.tensors(), gradients, strict=True
        ):
            tensor.grad = gradient.addcmul_(precision, tensor)
        optimizer.step()
        decay.step()
        averaged.update_parameters(parameters)
        if step in CHECKPOINTS:
            # Machines may round differently.
            team.follow_first_([*weights.tensors(), *average.tensors()])
            yield step, average.map(torch.clone)


def contrast(graph: Unrolled, energies: Tables, draws: np.ndarray) -> list[np.ndarray]:
    """The truth's statistics minus those of a draw (1, variable): each forest's, then the trust's.

    That is the gradient of the truth's energy minus the draw's, in the nodes' energies.
    """
    contrasts = []
    for members, leaves, tables in zip(graph.members, graph.leaves, energies.nodes, strict=True):
        counts = np.zeros((len(tables), tables[0].numel()), np.float32)
        add_contrast(members, leaves, graph.labels, draws, tables.shape[1], counts)
        contrasts.append(counts.reshape(tables.shape))
    targets = np.flatnonzero(graph.is_target)
    at_truth = graph.boosted[targets, graph.labels[targets]]
    at_draw = graph.boosted[targets, draws[0, targets]]
    return [*contrasts, (at_truth - at_draw).sum()]


def _gradients(
    forests: Sequence[Forest],
    shards: list[list[Unrolled]],
    weights: Tables,
    rng: np.random.Generator,
) -> list[Tensor]:
    energies = energies_of(forests, weights)
    rngs = rng.spawn(len(shards))

    def contrast_of(shard: int) -> list[np.ndarray]:
        graph = join(shards[shard])
        chains = start_chains(to_potentials(graph, energies), 1, rngs[shard])
        chains.sweep(_TEMPERATURES)
        return contrast(graph, energies, np.ascontiguousarray(chains.labels[:, 0]))

    by_shard = thread_map(contrast_of, range(len(shards)))
    *nodes, trust = (torch.as_tensor(sum(parts)) for parts in zip(*by_shard, strict=True))
    return [*map(subtree_sums, forests, nodes), trust]


def _enough_steps(steps_per_epoch: float) -> int:
    enough = (steps for steps in CHECKPOINTS[1:] if steps >= _ENOUGH_EPOCHS * steps_per_epoch)
    return next(enough, CHECKPOINTS[-1])


def _forget_early_steps(
    means: Sequence[Tensor], news: Sequence[Tensor], step: Tensor | int
) -> None:
    for mean, new in zip(means, news, strict=True):
        mean.lerp_(new, 1 / (1 + _AVERAGED_SHARE * int(step)))


def _as_tables(module: nn.Module) -> Tables:
    *nodes, trust = module.parameters()
    return Tables(list(nodes), trust)
