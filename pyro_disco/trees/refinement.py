"""Refine the tables by short-run contrastive learning.

Pseudolikelihood leans on true neighbours that prediction does not have. Here the tables are moved until
short chains from random labels, like those of prediction, reproduce the data's statistics.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains import Chains
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import add_contrast
from pyro_disco.trees.forest import path_sums, subtree_sums
from pyro_disco.trees.unrolled import Unrolled, join, to_potentials

_NUM_SWEEPS = 20


def refine(
    forests: Sequence[Forest],
    graphs: Sequence[Unrolled],
    weights: Sequence[Tensor],
    precisions: Sequence[Tensor],
    rng: np.random.Generator,
    num_steps: int = 600,
    batch_size: int = 32,
    rate: float = 3e-3,
) -> list[Tensor]:
    weights = [table.clone() for table in weights]
    optimizer = torch.optim.Adam(weights, rate, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, num_steps)
    batch_size = min(batch_size, len(graphs))
    for _ in range(num_steps):
        batch = join([graphs[number] for number in rng.choice(len(graphs), batch_size, replace=False)])
        for table, precision, gradient in zip(
            weights, precisions, _contrast(forests, batch, weights, rng), strict=True
        ):
            table.grad = gradient.addcmul_(precision, table, value=batch_size / len(graphs))
        optimizer.step()
        decay.step()
    return weights


def _contrast(
    forests: Sequence[Forest], graph: Unrolled, weights: Sequence[Tensor], rng: np.random.Generator
) -> list[Tensor]:
    tables = [path_sums(*pair) for pair in zip(forests, weights, strict=True)]
    chains = Chains(to_potentials(graph, tables), 1, rng)
    chains.sweep(np.ones(_NUM_SWEEPS))
    draws, gradients = np.ascontiguousarray(chains.labels[:, 0]), []
    for forest, members, leaves, table in zip(forests, graph.members, graph.leaves, tables, strict=True):
        contrast = torch.zeros_like(table)
        add_contrast(
            members, leaves, graph.labels, draws, table.shape[1], contrast.numpy().reshape(len(table), -1)
        )
        gradients.append(subtree_sums(forest, contrast))
    return gradients
