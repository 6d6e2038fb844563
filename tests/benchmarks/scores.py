"""The speed and memory of scores and decisions."""

import time

import torch
from engression.loss_func import energy_loss, energy_loss_two_sample

from pyro_disco import decide, energy_score
from pyro_disco.dissimilarities import Euclidean, MeanJointError
from tests.benchmarks.timing import best_times, peak_growth, pin_to_one_core, report


def score_pass(count, repeats):
    samples = torch.randn(count, 256, 42, requires_grad=True)
    target = torch.randn(256, 42)
    losses = {
        "ours": lambda: energy_score(samples, target, event_dim=1).mean(),
        "energy_loss": lambda: energy_loss(target, list(samples), verbose=False),
    }
    if count == 2:
        losses["energy_loss_two_sample"] = lambda: energy_loss_two_sample(
            target, *samples, verbose=False
        )
    passes = [
        lambda loss=loss: [torch.autograd.grad(loss(), samples) for _ in range(repeats)]
        for loss in losses.values()
    ]
    ours, *theirs = best_times(*passes, repeats=9)
    for name, seconds in zip(list(losses)[1:], theirs, strict=True):
        report(f"{repeats} passes at (256, {count}, 42)", ours, name, seconds)


def measure(work, function):
    start = time.perf_counter()
    megabytes = peak_growth(function)
    print(
        f"{work}: {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB beyond the input",
        flush=True,
    )


if __name__ == "__main__":
    pin_to_one_core()
    score_pass(2, 200)
    score_pass(100, 1)
    scalars = torch.randn(1000, 2000, 1, requires_grad=True)
    measure(
        "A pass at (2000, 1000, 1)",
        lambda: energy_score(scalars, torch.zeros(2000, 1), event_dim=1).sum().backward(),
    )
    poses = torch.randn(1000, 8252, 14, 3)
    for loss in (Euclidean(), MeanJointError()):
        measure(
            f"MEU over 8,252 × 1,000 poses, {loss}",
            lambda loss=loss: decide(poses, event_dim=2, dissimilarity=loss),
        )
