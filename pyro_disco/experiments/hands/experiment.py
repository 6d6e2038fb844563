"""Estimate hand poses from depth: section 3 of the supplement to DISCO Nets."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyro
import torch

from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.hands import nyu, published
from pyro_disco.experiments.hands.evaluation import METHODS, count_bimodal, score_draws
from pyro_disco.experiments.hands.figures import Curves, draw_curves, draw_samples
from pyro_disco.experiments.hands.frames import HALF_CUBE, Frames, Split, evenly
from pyro_disco.experiments.hands.networks import draw_poses
from pyro_disco.experiments.hands.rendered import render_random_poses, render_real_poses
from pyro_disco.experiments.hands.training import (
    Learner,
    Schedule,
    Trial,
    base_learner,
    disco_learner,
    gan_learner,
    train,
)
from pyro_disco.experiments.report import Cell, Report
from pyro_disco.experiments.sources import find_file, unrecognised


class Sizes(NamedTuple):
    training_frames: int | None
    validation_frames: int | None
    test_frames: int | None
    frames_for_modes: int | None
    batch_size: int
    epochs: float
    cgan_epochs: float
    values_of_C: tuple[float, ...]
    seeds: int
    initial_convolutions: str


_PAPER_START = "N(0, 0.01²)"
SIZES = {
    "quick": Sizes(32, 4, 8, 2, 16, 1, 1, (1e-3,), 1, _PAPER_START),
    "default": Sizes(5777, 100, 600, 100, 32, 6, 3, (1e-4, 1e-3), 1, "scaled by fan-in"),
    "paper": Sizes(None, None, None, None, 256, 400, 400, (1e-4, 1e-3, 1e-2), 3, _PAPER_START),
}
_DISCOS = {f"DISCO γ={gamma:g}": gamma for gamma in (0, 0.25, 0.5)}
_VARIANCES = (1, 5, 10)  # of BASE's noise, in mm²
_TEST_DRAWS = 100
_DRAWS_FOR_MODES = 1000

Scores = dict[str, dict[str, Estimate]]


def run(report: Report, data: Path | None) -> None:
    sizes = SIZES[report.scale]
    split = _find_frames(data, sizes[:3], np.random.default_rng(report.seed))
    report.start(split.description, split.is_original, **report.against(sizes, SIZES["paper"]))
    report.details["frames"] = [len(part) for part in (split.train, split.validation, split.test)]
    best = _train_all(report, split, sizes)
    pyro.set_rng_seed(report.seed)
    working = {
        name: trial.network for name, trial in best.items() if math.isfinite(trial.final_loss)
    }
    scores = {
        row: own
        for name, network in working.items()
        for row, own in _score(name, network, split.test).items()
    }
    for method in METHODS:
        rows: dict[str, dict[str, Cell]] = {name: dict(own[method]) for name, own in scores.items()}
        rows |= {name: {"ProbLoss": "diverged"} for name in best if name not in working}
        report.table(
            f"Under {method}: ProbLoss, MeJEE and MaJEE in mm, and FF(80 mm) in %",
            rows,
            published.METRICS[method],
        )
    _judge(report, scores)

    discos = {name: working[name] for name in _DISCOS if name in working}
    frames = split.test[evenly(np.arange(len(split.test)), sizes.frames_for_modes)]
    shares = {
        name: count_bimodal(
            draw_poses(network, frames.crops, _DRAWS_FOR_MODES), frames.poses * HALF_CUBE
        )
        for name, network in discos.items()
    }
    report.table(
        "Frames whose 1,000 sampled MeJEE values are bimodal, in %", shares, published.BIMODAL
    )
    if discos:
        report.figure(
            "poses", draw_samples(discos, split.test[evenly(np.arange(len(split.test)), 6)])
        )


def _find_frames(
    data: Path | None, sizes: tuple[int | None, ...], rng: np.random.Generator
) -> Split:
    for folder in (data, data / "dataset") if data else ():  # the archive unpacks into dataset/
        if (folder / "train").is_dir():
            return nyu.read_nyu(folder, sizes)
    if path := find_file(data, "poses/nyu_test.npz"):
        return render_real_poses(path, sizes, rng)
    if data is None:
        return render_random_poses(sizes, rng)
    raise unrecognised(
        data, f"NYU Hand Pose, with {nyu.EXPECTED}; or nyu_test.npz, with its joints"
    )


def _train_all(report: Report, split: Split, sizes: Sizes) -> dict[str, Trial]:
    """Each model's trial of the least final validation loss.

    As in the paper, the cGANs get one seed.
    """
    best: dict[str, Trial] = {}
    curves: dict[str, Curves] = report.details.setdefault("validation curves", {})

    def search(
        name: str, learner: Callable[[float, bool], Learner], epochs: float, num_seeds: int
    ) -> None:
        schedule = Schedule(
            sizes.batch_size,
            epochs,
            max(int(epochs) // 2, min(int(epochs), 3)),
            sizes.initial_convolutions != _PAPER_START,
        )
        for decay, seed in product(sizes.values_of_C, range(report.seed, report.seed + num_seeds)):
            trial = train(name, learner, decay, seed, split, schedule)
            curves.setdefault(name, {})[f"C={decay:g}, seed {seed}"] = trial.curve
            best[name] = min(best.get(name, trial), trial, key=lambda own: own.final_loss)
            report.write()

    search("BASE", base_learner, sizes.epochs, sizes.seeds)
    for name, gamma in _DISCOS.items():
        search(name, partial(disco_learner, gamma), sizes.epochs, sizes.seeds)
    encoder = min((best[name] for name in _DISCOS), key=lambda own: own.final_loss).network.encoder
    for name, start in {
        "cGAN": (None, False),
        "cGAN init": (encoder, False),
        "cGAN init, fixed": (encoder, True),
    }.items():
        search(name, partial(gan_learner, *start), sizes.cgan_epochs, 1)
    rows: dict[str, dict[str, Cell]] = {
        name: {"C": f"{trial.decay:g}", "Seed": trial.seed, "Validation loss, mm": trial.final_loss}
        for name, trial in best.items()
    }
    report.table("The settings of the least validation loss", rows)
    report.figure("validation", draw_curves(curves))
    return best


def _score(name: str, network: torch.nn.Module, test: Frames) -> dict[str, Scores]:
    truth = test.poses * HALF_CUBE
    if name != "BASE":
        return {name: score_draws(draw_poses(network, test.crops, _TEST_DRAWS), truth)}
    points = [part[0] for part in draw_poses(network, test.crops, 1)]
    return {
        f"BASE σ={variance}": score_draws(
            (part + variance**0.5 * torch.randn(_TEST_DRAWS, *part.shape) for part in points),
            truth,
            torch.cat(points),
        )
        for variance in _VARIANCES
    }


def _judge(report: Report, scores: dict[str, Scores]) -> None:
    for rival, metric in product(
        ("BASE σ=10", "DISCO γ=0", "cGAN init, fixed"), ("ProbLoss", "MeJEE")
    ):
        if rival in scores and "DISCO γ=0.5" in scores:
            margin = scores[rival]["MEU"][metric] - scores["DISCO γ=0.5"]["MEU"][metric]
            report.finding(f"DISCO γ=0.5 has a lower {metric} than {rival}", margin)
