"""One rank of the distributed tests.

It does each job on its own part of the data, and saves the results.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from pyro_disco import DecisionTreeField, DiscoField, EnergyScoreELBO, Implicit, IntensityTests
from pyro_disco.runtime.ranks import Team
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.training.pseudolikelihood import Terms, summed_loss
from tests.short import shorten_training
from tests.trees.toys import blocks, quick_field
from tests.trees.training.test_pseudolikelihood import unrolled_example


class Line(PyroModule):
    """Its draws do not depend on the random numbers, so that any split of the data sees the same
    ones.
    """

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([0.5, 2.0]))

    def forward(self, x, y):
        draws = self.weights[0] * x + self.weights[1] * torch.linspace(-1, 1, 8)[:, None]
        with pyro.plate("data", 40, subsample=torch.arange(len(x))):
            pyro.sample(
                "y",
                Implicit(lambda noise: draws + 0 * noise, dist.Normal(0.0, 1.0)).mask(y < 90),
                obs=y,
            )


def elbo_gradients(rank, size):
    """The second half of the data has 30 times the scale, and is all masked in the second step."""
    x = torch.linspace(-1, 1, 40)
    gradients = []
    y = (3 * x + x.mul(50).sin()) * torch.tensor([1, 30]).repeat_interleave(20)
    loss = EnergyScoreELBO(max_plate_nesting=1)(Line(), lambda x, y: None)
    wrapped = DistributedDataParallel(loss) if size > 1 else loss
    for step in range(3):
        loss.zero_grad()
        wrapped(
            x.chunk(size)[rank], (y * (1 + step) + 200 * (step == 1) * (x > 0)).chunk(size)[rank]
        ).backward()
        gradients.append(loss.model.weights.grad.clone())
        if rank == 0:  # validation on one rank alone must not wait for the others
            with torch.no_grad():
                loss(x, y)
    return torch.stack(gradients)


def field_gradient(rank, size):
    forests, graphs = unrolled_example(3)
    torch.manual_seed(0)
    leaves = [torch.randn(len(f.tests), *[3] * f.offsets.shape[1]) for f in forests] + [
        torch.tensor(0.7)
    ]
    *nodes, trust = (leaf.requires_grad_() for leaf in leaves)
    terms = Terms(forests, graphs[rank::size], 1.0, np.random.default_rng(0))
    with Team.asked_for(size > 1).at_work():
        loss = summed_loss(terms, Tables(nodes, trust), leaves)
    return torch.cat([torch.tensor([loss]), *(leaf.grad.flatten() for leaf in leaves)])


def own_images(rank, size):
    """Only the second half has the third class, and colours."""
    images, labels = (
        np.concatenate(parts) for parts in zip(blocks(12, 3), blocks(12, 3, seed=1), strict=True)
    )
    labels[:12][labels[:12] == 2] = -1
    images[:12] = images[:12].mean(3, keepdims=True)
    return images[:12, ..., 0] if (rank, size) == (0, 2) else np.split(images, size)[
        rank
    ], np.split(labels, size)[rank]


def fields(rank, size):
    fields = {
        "convex": quick_field(),
        "small pool": quick_field(memory_gb=1.4e-3 * (1 if size > 1 else 10)),
        "default": DecisionTreeField(
            features=IntensityTests(num_tests=16), boosted_stages=1, progress=False
        ),
        "disco": DiscoField(num_steps=20, encoder=None),
    }
    pyro.set_rng_seed(rank)
    return {
        name: field.fit(*own_images(rank, size), distributed=size > 1)
        for name, field in fields.items()
    }


def complaints(rank, size):
    images, labels = own_images(rank, size)
    messages = []
    for field, training, choice in [
        (quick_field(), np.where(rank == 1, np.inf, images), True),
        (quick_field(boosted_stages=rank), images, True),
        (quick_field(), images, None),
    ]:
        try:
            field.fit(training, labels, distributed=choice)
        except ValueError as error:
            messages.append(str(error))
    return messages


def die_while_fitting(rank, size):
    if rank == 1:
        Terms.loss = lambda *arguments: os._exit(9)
    quick_field().fit(*own_images(rank, size), distributed=True)


def die_while_stepping(rank, size):
    if rank == 1:
        Line.forward = lambda *arguments: os._exit(9)
    elbo_gradients(rank, size)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "The 90% intervals of areas")
    shorten_training(pytest.MonkeyPatch())
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    size = distributed.get_world_size()
    torch.save(
        {job: globals()[job](rank, size) for job in sys.argv[2:]}, Path(sys.argv[1], f"{rank}.pt")
    )
    distributed.destroy_process_group()
