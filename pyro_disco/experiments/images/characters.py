"""Complete occluded characters: sections 2.2 and 3.3 of the supplement to Decision Tree Fields."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyro
import torch
from scipy.ndimage import uniform_filter

from pyro_disco import (
    CategoryTests,
    DecisionTreeField,
    FactorGraph,
    Gibbs,
    SimulatedAnnealing,
    VectorizedMCMC,
)
from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.images.character_data import (
    BOX_SIDES,
    HIDDEN,
    find_characters,
    occlude,
    random_boxes,
)
from pyro_disco.experiments.images.character_fields import Design, changes_to, choose_scales
from pyro_disco.experiments.images.forest import PixelForest, look_around
from pyro_disco.experiments.images.labelled import Labelled, gallery
from pyro_disco.experiments.report import Report


class Sizes(NamedTuple):
    training_images: int
    test_images: int
    tests_per_node: int
    tests_per_node_on_validation: int
    pair_priors: tuple[float, ...]
    unary_priors: tuple[float, ...]
    exported_problems: int


_PAIR_PRIORS = (0.1, 0.03, 0.01, 0.001)
_UNARY_PRIORS = (1.0, 0.3, 0.1)
SIZES = {
    "quick": Sizes(12, 4, 10, 5, (0.1,), (1.0,), 1),
    "default": Sizes(300, 100, 2000, 100, _PAIR_PRIORS, _UNARY_PRIORS, 10),
    "paper": Sizes(300, 100, 2000, 2000, _PAIR_PRIORS, _UNARY_PRIORS, 100),
}
_BOXES_TO_VALIDATE = 4
_FOREST_TREES = 50
_PAPER = "DTF, paper's settings"
_OURS = "DTF, our defaults"
_PUBLISHED = {"Annealing < TRW-S": 59, "Truth < TRW-S": 15, "Truth < annealing": 2}
_TIE = 1e-3


class Solution(NamedTuple):
    mpm: np.ndarray
    map: np.ndarray
    energies: dict[str, float]


def run(report: Report, data: Path | None) -> None:
    characters = find_characters(data)
    sizes = SIZES[report.scale]
    report.start(characters.description, False, **report.against(sizes, SIZES["paper"]))
    accuracies: dict[str, dict[str, Estimate]] = {}
    orders: dict[str, dict[str, Estimate]] = {}
    for size in BOX_SIDES:
        rng = np.random.default_rng(report.seed)
        train, test = characters.occluded(size, rng)
        train = train.at_most(sizes.training_images)
        test = test.at_most(sizes.test_images)
        fitted, validation = _hold_out(train, size, rng)
        design = Design(sizes.tests_per_node_on_validation)
        design = choose_scales(design, sizes.unary_priors, sizes.pair_priors, fitted, validation)
        report.details[f"prior scales, {size}"] = design.unary_scale, design.pair_scale
        if size == "small":
            _report_changes(report, changes_to(design, sizes.tests_per_node), fitted, validation)
        fields = {
            _PAPER: design._replace(tests_per_node=sizes.tests_per_node).fit(train),
            _OURS: train.fit(DecisionTreeField(features=CategoryTests())),
        }
        predictions = {
            "Forest": _fit_forest(train, _FOREST_TREES, report.seed).predict(test),
            "One tree": _fit_forest(train, 1, report.seed).predict(test),
        }
        for name, field in fields.items():
            solutions = [
                _solve(_graph(field, test, number), test.labels[number])
                for number in range(len(test))
            ]
            mpm = (
                [solution.mpm for solution in solutions]
                if name == _PAPER
                else field.predict(test.images, test.given)
            )
            predictions |= {
                f"{name}: MPM": mpm,
                f"{name}: MAP": [solution.map for solution in solutions],
            }
            orders[f"{name}: {size} box"] = _compare_energies(solutions)
            report.details[f"energies, {name}, {size}"] = [
                solution.energies for solution in solutions
            ]
        for name, predicted in predictions.items():
            accuracies.setdefault(name, {})[f"{size.title()} box"] = test.accuracy(predicted)
        _export(fields[_PAPER], test, sizes.exported_problems, report.folder / "uai", size)
        columns = {
            "Input": [np.array([0, 1, 0.4])[image] for image in test.images],
            "Truth": test.labels,
            **predictions,
        }
        report.figure(size, gallery(columns, {}, {"cmap": "Greys", "vmin": 0, "vmax": 1}))
    report.table("Accuracy inside the box, in %", accuracies)
    published = {f"{_PAPER}: {size} box": _PUBLISHED for size in BOX_SIDES}
    report.table(
        "How often one energy is below another, in % of the test images",
        orders,
        published,
        digits=0,
    )
    for size in BOX_SIDES:
        column = f"{size.title()} box"
        margin = accuracies[f"{_PAPER}: MPM"][column] - accuracies["Forest"][column]
        report.finding(f"The DTF beats the forest, {size} box", margin)
        order = orders[f"{_PAPER}: {size} box"]
        report.finding(
            f"Annealing beats TRW-S more often than not, {size} box",
            order["Annealing < TRW-S"] - order["TRW-S < annealing"],
        )


def _hold_out(train: Labelled, size: str, rng: np.random.Generator) -> tuple[Labelled, Labelled]:
    """One box says little, so each held-out character gets several."""
    fitted, held_out = train.hold_out()
    inks = list(held_out.labels) * _BOXES_TO_VALIDATE
    return fitted, occlude(inks, random_boxes(inks, size, rng))


def _report_changes(
    report: Report, designs: dict[str, Design], fitted: Labelled, validation: Labelled
) -> None:
    forest = _fit_forest(fitted, _FOREST_TREES, report.seed)
    baseline = validation.accuracy(forest.predict(validation))
    rows = {}
    for name, design in designs.items():
        accuracy = validation.accuracy(design.predict(fitted, validation))
        rows[name] = {"Accuracy": accuracy, "Over the forest": accuracy - baseline}
    report.table("Changes to the paper's field, on small boxes of validation images, in %", rows)


def _fit_forest(train: Labelled, num_trees: int, seed: int) -> PixelForest:
    return PixelForest(_describe, train, num_trees, 100_000, seed)


def _describe(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    planes = np.dstack([image == 1, image == HIDDEN]).astype(np.float32)
    near = look_around(planes, rows, columns, (-6, -4, -2, -1, 0, 1, 2, 4, 6))
    far = look_around(
        uniform_filter(planes, 3, axes=(0, 1)), rows, columns, (-20, -14, -9, -4, 0, 4, 9, 14, 20)
    )
    return np.column_stack([near, far, rows, columns])


@torch.no_grad()
def _graph(field: DecisionTreeField, part: Labelled, number: int) -> FactorGraph:
    return field(part.images[number], part.given and part.given[number])


def _solve(graph: FactorGraph, truth: np.ndarray) -> Solution:
    """By Algorithms 1 and 2 with the paper's numbers of sweeps, and by TRW-S."""

    def model() -> None:
        pyro.sample("y", graph)

    gibbs = VectorizedMCMC(Gibbs(model), 200, warmup_steps=50, num_chains=1, disable_progbar=True)
    annealing = VectorizedMCMC(
        SimulatedAnnealing(model), 1, warmup_steps=200, num_chains=1, disable_progbar=True
    )
    gibbs.run()
    annealing.run()
    annealed = annealing.get_samples()["y"][0]
    labellings = {
        "annealing": annealed,
        "TRW-S": graph.map("trws").labels,
        "truth": torch.tensor(truth),
    }
    energies = {name: float(graph.energy(labels)) for name, labels in labellings.items()}
    return Solution(
        (gibbs.get_samples()["y"].float().mean(0) > 0.5).long().numpy(), annealed.numpy(), energies
    )


def _compare_energies(solutions: list[Solution]) -> dict[str, Estimate]:
    pairs = [
        ("annealing", "TRW-S"),
        ("TRW-S", "annealing"),
        ("truth", "TRW-S"),
        ("truth", "annealing"),
    ]
    return {
        f"{low[0].upper()}{low[1:]} < {high}": Estimate.mean(
            [
                100 * (solution.energies[low] < solution.energies[high] - _TIE)
                for solution in solutions
            ]
        )
        for low, high in pairs
    }


def _export(field: DecisionTreeField, test: Labelled, count: int, folder: Path, size: str) -> None:
    folder.mkdir(exist_ok=True)
    for number in range(min(count, len(test))):
        _graph(field, test, number).to_uai(folder / f"{size}_{number:03d}.uai.gz")
