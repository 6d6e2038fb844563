"""Amortised posteriors: C2ST beside sbi's NPE, and coverage where a score cannot work."""

import contextlib
import io
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyro
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

from pyro_disco import AmortizedPosterior, check_calibration
from tests import simulators
from tests.benchmarks.data import data_folder

NUM_SIMULATIONS = 10_000


def c2st(draws, reference):
    points = np.concatenate([draws, reference])
    is_reference = np.arange(len(points)) >= len(draws)
    classifier = HistGradientBoostingClassifier(max_iter=60)
    return cross_val_score(classifier, points, is_reference, cv=3).mean()


def fit_ours(task, generator="auto"):
    posterior = AmortizedPosterior(simulators.task_model, ["x"], generator=generator)
    posterior.fit(task, num_simulations=NUM_SIMULATIONS)
    print(f"    {posterior.generator_}, {posterior.scores_}, {posterior.validation_.coverage}")
    return lambda x, count: posterior.sample({"x": x}, count)["theta"]


def fit_sbi(task):
    from sbi.inference import NPE

    prior, simulator = simulators.TASKS[task]
    theta = prior.sample((NUM_SIMULATIONS,))
    # It writes logs where it runs.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(io.StringIO()):
            inference = NPE(prior, show_progress_bars=False)
            inference.append_simulations(theta, simulator(theta)).train()
        posterior = inference.build_posterior()
    return lambda x, count: posterior.sample((count,), x=x, show_progress_bars=False)


def accuracy(fit):
    if not os.environ.get("PYRO_DISCO_DATA"):
        print("  Skipped: PYRO_DISCO_DATA does not name the evaluation data.")
        return
    for task in simulators.TASKS:
        start = time.process_time()
        sample = fit(task)
        seconds = time.process_time() - start
        with np.load(Path(os.environ["PYRO_DISCO_DATA"], "simulators", f"{task}.npz")) as file:
            pairs = zip(torch.tensor(file["observed"]).float(), file["posterior"], strict=True)
            scores = [c2st(sample(x, len(reference)).numpy(), reference) for x, reference in pairs]
        print(f"  {task}: C2ST {np.mean(scores):.3f} {np.round(scores, 2)}, {seconds:.0f} CPU s")


def sequential_ours(task, x, count, num_steps=None):
    posterior = AmortizedPosterior(simulators.task_model, ["x"], num_steps=num_steps)
    posterior.fit(task, num_simulations=250)
    return posterior.refine({"x": x}, 750).sample({"x": x}, count)["theta"]


def sequential_in_a_hurry(task, x, count):
    return sequential_ours(task, x, count, num_steps=200)


def sequential_sbi(task, x, count):
    """Four rounds of 250, as ours has."""
    from sbi.inference import NPE

    prior, simulator = simulators.TASKS[task]
    proposal = prior
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        inference = NPE(prior, show_progress_bars=False)
        for _ in range(4):
            quiet = {} if proposal is prior else {"show_progress_bars": False}
            theta = proposal.sample((250,), **quiet)
            inference.append_simulations(theta, simulator(theta), proposal=proposal).train()
            proposal = inference.build_posterior().set_default_x(x)
    # On slcp nearly all its draws can fall outside the prior, and rejecting those takes hours.
    patience = {"max_sampling_time": 10, "return_partial_on_timeout": True}
    draws = proposal.sample((count,), show_progress_bars=False, **patience)
    return draws[torch.arange(count) % len(draws)]


def sequential(num_sets=3):
    warnings.simplefilter("ignore")
    for task in simulators.TASKS:
        with np.load(data_folder("simulators") / f"{task}.npz") as file:
            pairs = list(
                zip(torch.tensor(file["observed"]).float(), file["posterior"], strict=True)
            )
        for infer in (sequential_ours, sequential_in_a_hurry, sequential_sbi):
            start = time.process_time()
            draws = [infer(task, x, len(reference)) for x, reference in pairs[:num_sets]]
            seconds = (time.process_time() - start) / num_sets
            scores = [c2st(one.numpy(), pair[1]) for one, pair in zip(draws, pairs, strict=False)]
            print(
                f"  {task}, {infer.__name__}: C2ST {np.mean(scores):.3f} "
                f"{np.round(scores, 2)}, {seconds:.0f} CPU s"
            )


def sizes(num_sets=1000):
    """A normal's mean and variance under their conjugate prior, at all sizes at once."""

    def model():
        variance = pyro.sample("variance", pyro.distributions.InverseGamma(3.0, 2.0))
        mean = pyro.sample("mean", pyro.distributions.Normal(0.0, 2 * variance.sqrt()))
        with pyro.plate("rows", 100):
            pyro.sample("y", pyro.distributions.Normal(mean, variance.sqrt()))

    posterior = AmortizedPosterior(model, ["y"], min_rows=5).fit()
    truths = pyro.infer.Predictive(model, num_samples=num_sets)()
    for size in (5, 10, 30, 100):
        y = truths["y"].view(num_sets, -1)[:, :size]
        weight = size + 0.25
        rate = 2 + (y.var(1) * (size - 1) + y.mean(1) ** 2 * size * 0.25 / weight) / 2
        variances = pyro.distributions.InverseGamma(3 + size / 2, rate).sample((500,))
        exact = {
            "variance": variances,
            "mean": torch.normal(y.sum(1) / weight, (variances / weight).sqrt()),
        }
        figures = []
        for name, draws in posterior.sample({"y": y}, 500, extrapolate=True).items():
            ours, theirs = (
                one.quantile(torch.tensor([0.05, 0.95]), dim=0) for one in (draws, exact[name])
            )
            truth = truths[name].flatten()
            covered = ((ours[0] <= truth) & (truth <= ours[1])).float().mean()
            ratio = (ours.diff(dim=0) / theirs.diff(dim=0)).mean()
            figures.append(f"{name} {covered:.1%}, {ratio:.2f} as wide")
        print(f"  {size} rows:", "; ".join(figures))


def coverage():
    for model in (
        simulators.poisson_counts,
        simulators.hidden_autoregression,
        simulators.moving_average,
    ):
        start = time.process_time()
        posterior = AmortizedPosterior(model, ["y"]).fit(num_simulations=NUM_SIMULATIONS)
        print(f"  {model.__name__}: {posterior.encoders_}, {time.process_time() - start:.0f} CPU s")
        print(
            check_calibration(
                model, lambda data, posterior=posterior: posterior.sample(data, 99), ["y"], 500
            )
        )


def checker():
    """How often check_calibration objects to normal posteriors of known fault."""

    def model():
        loc = pyro.sample("loc", simulators.STANDARD)
        locs = pyro.sample("locs", simulators.STANDARD.expand([5]).to_event(1))
        pyro.sample("x", pyro.distributions.Normal(loc, 1.0))
        pyro.sample("xs", pyro.distributions.Normal(locs, 1.0).to_event(1))

    for width, shift, count in [(1, 0, 1000), (0.7, 0, 200), (1.4, 0, 200), (1, 0.5, 200)]:

        def infer(data, width=width, shift=shift):
            loc = data["x"] / 2 + (shift + width * torch.randn(99)) / 2**0.5
            return {"loc": loc, "locs": data["xs"] / 2 + torch.randn(99, 5) / 2**0.5}

        flagged = [not check_calibration(model, infer, ["x", "xs"]) for _ in range(count)]
        print(f"  sd × {width}, off by {shift} sd: {np.mean(flagged):.1%} of {count} are flagged")


PARTS = {
    "ours": lambda: accuracy(fit_ours),
    "disco": lambda: accuracy(lambda task: fit_ours(task, "disco")),
    "sbi": lambda: accuracy(fit_sbi),
    "sequential": sequential,
    "sizes": sizes,
    "coverage": coverage,
    "checker": checker,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    for part in sys.argv[1:] or PARTS:
        print(part)
        pyro.set_rng_seed(0)
        PARTS[part]()
