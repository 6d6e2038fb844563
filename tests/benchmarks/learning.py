"""The speed of a pseudolikelihood pass, and how the cost of fitting grows."""

import time

import numpy as np
import torch

from pyro_disco import DecisionTreeField
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.unrolling import unroll
from pyro_disco.trees.training.pseudolikelihood import Terms
from tests.benchmarks.image_tasks import load_task
from tests.benchmarks.timing import best_times, peak_growth, report


def autograd_pass(terms, energies):
    """From the same precomputed lines, and without the sums along the trees' paths, which favours
    autograd.
    """
    lines = torch.from_numpy(terms.lines.T.astype(np.int64)).contiguous()
    truths = torch.from_numpy(terms.truths).long()

    def run():
        total = sum(energies.index_select(0, column) for column in lines)
        torch.nn.functional.cross_entropy(-total, truths, reduction="sum").backward()

    return run


def pseudolikelihood_pass(name, count):
    images, labels = (part[:count] for part in load_task(name, 0).train[:2])
    dtf = DecisionTreeField(
        objective="pseudolikelihood", subsample=0.01, random_state=0, progress=False
    ).fit(images, labels)
    data = dtf._structure.read(
        [np.atleast_3d(image) for image in images], [np.full(mask.shape, -1) for mask in labels]
    )
    data.labels[:] = dtf.encode(np.stack(labels)).flatten()
    graphs = [unroll(dtf._structure.forests, data, Tile(image)) for image in range(count)]
    terms = Terms(dtf._structure.forests, graphs, 1.0, np.random.default_rng(0))
    energies = torch.zeros(int(terms.lines.max()) + 1, terms.num_labels, requires_grad=True)
    ours, theirs = best_times(
        lambda: terms.loss(Tables(list(dtf.weights), dtf.trust)),
        autograd_pass(terms, energies),
        repeats=3,
    )
    report(
        f"Pseudolikelihood pass on {name}",
        ours,
        "torch autograd",
        theirs,
        f"{len(terms.truths):,} pixels",
    )


def growth():
    """Copies of the training set, each shifted so that no two label images are the same."""
    images, labels, _ = load_task("camvid", 0).train
    for copies in (1, 10):
        task = [
            [np.roll(image, shift, 1) for image in part for shift in range(copies)]
            for part in (images, labels)
        ]
        start = time.perf_counter()
        megabytes = peak_growth(
            lambda task=task: DecisionTreeField(random_state=0, progress=False, memory_gb=16).fit(
                *task
            )
        )
        print(
            f"Fitting {copies}× camvid: {time.perf_counter() - start:.0f} s, "
            f"{megabytes / 1024:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    pseudolikelihood_pass("membranes", 10)
    pseudolikelihood_pass("camvid", 100)
    growth()
