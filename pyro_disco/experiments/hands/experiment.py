"""Estimate hand poses from depth: section 3 of the supplement to DISCO Nets."""

import math
from collections import defaultdict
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
    encode,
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
    fixed_cgan_epochs: float
    values_of_C: tuple[float, ...]
    seeds: int
    initial_convolutions: str


_PAPER_START = "N(0, 0.01²)"
_WARM_START = "scaled by fan-in"
SIZES = {
    "quick": Sizes(32, 4, 8, 2, 16, 1, 1, 1, (1e-3,), 1, _PAPER_START),
    "default": Sizes(5777, 100, 600, 100, 32, 6, 3, 3, (1e-4, 1e-3), 1, _WARM_START),
    "long": Sizes(5777, 100, 600, 100, 32, 20, 20, 100, (1e-3,), 3, _WARM_START),
    "paper": Sizes(None, None, None, None, 256, 400, 400, 400, (1e-4, 1e-3, 1e-2), 3, _PAPER_START),
}
_DISCOS = {f"DISCO γ={gamma:g}": gamma for gamma in (0, 0.25, 0.5)}
_FIXED_CGAN = "cGAN init, fixed"
_ADAM_CGAN = "cGAN init, fixed, Adam"
_VARIANCES = (1, 5, 10)  # of BASE's noise, in mm²
_TEST_DRAWS = 100
_DRAWS_FOR_MODES = 1000

Scores = dict[str, dict[str, Estimate]]


def run(report: Report, data: Path | None) -> None:
    sizes = SIZES[report.scale]
    split = _find_frames(data, sizes[:3], np.random.default_rng(report.seed))
    report.start(split.description, split.is_original, **report.against(sizes, SIZES["paper"]))
    report.details["frames"] = [len(part) for part in (split.train, split.validation, split.test)]
    trials = _train_all(report, split, sizes)
    pyro.set_rng_seed(report.seed)
    working = {name: runs for name, runs in trials.items() if math.isfinite(_mean_loss(runs))}
    by_seed: dict[str, list[Scores]] = defaultdict(list)
    for name, runs in working.items():
        for trial in runs:
            for row, row_scores in _score(name, trial.network, split.test).items():
                by_seed[row].append(row_scores)
    report.details["scores of each seed"] = by_seed
    scores = {row: _over_seeds(seeds) for row, seeds in by_seed.items()}
    for method in METHODS:
        rows: dict[str, dict[str, Cell]] = {
            name: dict(row_scores[method]) for name, row_scores in scores.items()
        }
        rows |= {name: {"ProbLoss": "diverged"} for name in trials if name not in working}
        report.table(
            f"Under {method}: ProbLoss, MeJEE and MaJEE in mm, and FF(80 mm) in %",
            rows,
            published.METRICS[method],
        )
    _judge(report, scores, trials)

    discos = {name: _best(working[name]).network for name in _DISCOS if name in working}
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


def _train_all(report: Report, split: Split, sizes: Sizes) -> dict[str, list[Trial]]:
    """Each model's trials, one for each seed, under the C of the least validation loss.

    As in the paper, its own three cGANs get one seed.
    """
    chosen: dict[str, list[Trial]] = {}
    curves: dict[str, Curves] = report.details.setdefault("validation curves", {})

    def search(
        name: str,
        learner: Callable[[float, bool], Learner],
        epochs: float,
        num_seeds: int = 1,
        data: Split = split,
    ) -> None:
        schedule = Schedule(
            sizes.batch_size,
            epochs,
            max(int(epochs) // 2, min(int(epochs), 3)),
            sizes.initial_convolutions != _PAPER_START,
        )
        for decay in sizes.values_of_C:
            trials = []
            for seed in range(report.seed, report.seed + num_seeds):
                trials.append(train(name, learner, decay, seed, data, schedule))
                curves.setdefault(name, {})[f"C={decay:g}, seed {seed}"] = trials[-1].curve
                report.write()
            chosen[name] = min(chosen.get(name, trials), trials, key=_mean_loss)

    search("BASE", base_learner, sizes.epochs, sizes.seeds)
    for name, gamma in _DISCOS.items():
        search(name, partial(disco_learner, gamma), sizes.epochs, sizes.seeds)
    encoder = _best([trial for name in _DISCOS for trial in chosen[name]]).network.encoder
    assert isinstance(encoder, torch.nn.Module)
    search("cGAN", partial(gan_learner, None), sizes.cgan_epochs)
    search("cGAN init", partial(gan_learner, encoder), sizes.cgan_epochs)
    on_features = partial(gan_learner, torch.nn.Identity())
    features = encode(split, encoder)
    search(_FIXED_CGAN, on_features, sizes.fixed_cgan_epochs, data=features)
    with_adam = partial(on_features, with_adam=True)
    search(_ADAM_CGAN, with_adam, sizes.cgan_epochs, sizes.seeds, features)
    for trial in chosen[_FIXED_CGAN] + chosen[_ADAM_CGAN]:
        trial.network.encoder = encoder
    rows: dict[str, dict[str, Cell]] = {
        name: {"C": f"{trials[0].decay:g}", "Validation loss, mm": _mean_loss(trials)}
        for name, trials in chosen.items()
    }
    report.table("The settings of the least validation loss", rows)
    report.figure("validation", draw_curves(curves))
    return chosen


def _mean_loss(trials: list[Trial]) -> float:
    return float(np.mean([trial.final_loss for trial in trials]))


def _best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.final_loss)


def _over_seeds(runs: list[Scores]) -> Scores:
    return {
        method: {name: Estimate.over_runs([run[method][name] for run in runs]) for name in row}
        for method, row in runs[0].items()
    }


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


def _judge(report: Report, scores: dict[str, Scores], trials: dict[str, list[Trial]]) -> None:
    rivals = ["BASE σ=10", "DISCO γ=0"]
    for name in (_FIXED_CGAN, _ADAM_CGAN):
        if all(trial.has_learnt for trial in trials[name]):
            rivals.append(name)
        else:
            print(f"\n- The validation loss of {name} did not fall, so it is no fair rival.")
    for rival, metric in product(rivals, ("ProbLoss", "MeJEE")):
        if rival in scores and "DISCO γ=0.5" in scores:
            margin = scores[rival]["MEU"][metric] - scores["DISCO γ=0.5"]["MEU"][metric]
            report.finding(f"DISCO γ=0.5 has a lower {metric} than {rival}", margin)
