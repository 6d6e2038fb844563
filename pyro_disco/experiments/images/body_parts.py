"""Label 31 body parts from depth: section 2.3 of the supplement to Decision Tree Fields."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from pyro_disco import DecisionTreeField, DepthTests, FactorGraph, FactorType
from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.images.bodies import render_bodies
from pyro_disco.experiments.images.histograms import HistogramField
from pyro_disco.experiments.images.labelled import Images, Labelled, gallery
from pyro_disco.experiments.report import Report
from pyro_disco.experiments.sources import DataError, find_file, unrecognised
from pyro_disco.runtime.threads import thread_map


class Sizes(NamedTuple):
    training_images: tuple[int, ...]
    test_images: int
    tests_per_node: int
    pair_priors: tuple[float, ...]
    pair_depths: tuple[int, ...]
    iterations: int


SIZES = {
    "quick": Sizes((3,), 2, 10, (0.1,), (1, 6), 3),
    "default": Sizes((30,), 150, 200, (0.1, 0.2, 0.5), (1, 2, 3, 4, 5, 6), 300),
    "paper": Sizes((30, 1500), 150, 2000, (0.1, 0.2, 0.5), (1, 2, 3, 4, 5, 6), 300),
}
_ONE = [(0, 1), (1, 0)]
_FIVE = [(0, 5), (5, 0), (5, 5), (5, -5)]
_TWENTY = [(0, 20), (20, 0)]
FULL = "+1,5,20"
STRUCTURES: dict[str, list[tuple[int, int]]] = {
    "unary": [],
    "+1": _ONE,
    "+1,20": _ONE + _TWENTY,
    FULL: _ONE + _FIVE + _TWENTY,
}
_PUBLISHED = {"Forest": (19.79, 20.91, 20.79, 23.39), "DTF": (21.36, 23.71, 25.72, 27.35)}
_HISTOGRAM_WEIGHTS = (0.02, 0.06, 0.2, 0.6, 2.0)
_PIXELS_PER_IMAGE = 2000
_EXPECTED = (
    "an .npz file with depths x_train and x_test, 0 on the background, and labels y_train and "
    "y_test"
)


class Outcome(NamedTuple):
    labels: Images
    row: dict[str, Estimate]


def run(report: Report, data: Path | None) -> None:
    sizes = SIZES[report.scale]
    source, pool, validation, test = _find_bodies(data, sizes, np.random.default_rng(report.seed))
    report.start(source, False, **report.against(sizes, SIZES["paper"]))
    for count in dict.fromkeys(min(count, len(pool)) for count in sizes.training_images):
        train = pool.at_most(count)
        fit = partial(_fit, train, sizes, report.seed)
        scale = _choose_scale(fit, validation, sizes)
        report.details[f"pairwise prior scale, {count} images"] = scale
        outcomes = {}
        for name in STRUCTURES:
            field = fit(name, 6, scale)
            outcomes[f"Forest {name}"] = _solve_forest(field, train, validation, sizes, test)
            outcomes[f"DTF {name}"] = _solve_field(field, sizes, test)
        by_depth = {
            depth: _solve_field(fit(FULL, depth, scale), sizes, test)
            for depth in sizes.pair_depths[:-1]
        }
        _report(report, count, test, outcomes, by_depth | {6: outcomes[f"DTF {FULL}"]})


def _find_bodies(
    data: Path | None, sizes: Sizes, rng: np.random.Generator
) -> tuple[str, Labelled, Labelled, Labelled]:
    num_validation = max(sizes.test_images // 10, 1)
    if data is None:
        counts = max(sizes.training_images), num_validation, sizes.test_images
        pool, validation, test = map(render_bodies, counts, rng.spawn(3))
        return "rendered capsule bodies", pool, validation, test
    if (path := find_file(data, "images/bodies.npz")) is None:
        raise unrecognised(data, _EXPECTED)
    train = Labelled.read(path, "train")
    test = Labelled.read(path, "test")
    if not all(image.ndim == 2 and (image > 0).any() for image in (*train.images, *test.images)):
        raise DataError(
            f"{path} has images in colour, or without a foreground. Expected {_EXPECTED}."
        )
    train, test = (
        Labelled(part.images, list(np.where(np.array(part.images) > 0, part.labels, -1)))
        for part in (train, test)
    )
    pool, validation = train.hold_out()
    return path.name, pool, validation.at_most(num_validation), test.at_most(sizes.test_images)


def _solve_forest(
    field: DecisionTreeField, train: Labelled, validation: Labelled, sizes: Sizes, test: Labelled
) -> Outcome:
    """The paper chose the pairwise weight on its test images. Here the validation images do."""
    model = HistogramField(field, train)

    def solve(part: Labelled, weight: float) -> Outcome:
        return _solve(part, partial(model.graph, weight=weight), field.decode, sizes.iterations)

    weights = _HISTOGRAM_WEIGHTS if len(field.factor_types_) > 1 else (0.0,)
    return solve(test, validation.best(weights, lambda weight: solve(validation, weight).labels))


def _choose_scale(
    fit: Callable[[str, int, float], DecisionTreeField], validation: Labelled, sizes: Sizes
) -> float:
    return validation.best(
        sizes.pair_priors, lambda prior: _solve_field(fit(FULL, 6, prior), sizes, validation).labels
    )


def _fit(
    train: Labelled, sizes: Sizes, seed: int, structure: str, depth: int, scale: float
) -> DecisionTreeField:
    """The seed gives all the fields the same unary trees."""
    unary = FactorType([(0, 0)], 4, 16 if len(train) <= 30 else 20, 1.0)
    kinds = [
        unary,
        *(FactorType([(0, 0), step], 1, depth, scale) for step in STRUCTURES[structure]),
    ]
    share = min(_PIXELS_PER_IMAGE / np.mean([mask.sum() for mask in train.targets()]), 1.0)
    features = DepthTests(max_offset=60, num_tests=sizes.tests_per_node)
    field = DecisionTreeField(
        kinds,
        features,
        -1,
        seed,
        objective="pseudolikelihood",
        subsample=float(share),
        memory_gb=16,
    )
    return train.fit(field)


def _solve_field(field: DecisionTreeField, sizes: Sizes, part: Labelled) -> Outcome:
    @torch.no_grad()
    def graph_of(image: np.ndarray) -> FactorGraph:
        return field(image, given=np.where(image > 0, -1, field.classes_[0]))

    return _solve(part, graph_of, field.decode, sizes.iterations)


def _solve(
    part: Labelled,
    graph_of: Callable[[np.ndarray], FactorGraph],
    decode: Callable[..., np.ndarray],
    iterations: int,
) -> Outcome:
    """TRW-S on each image, which is timed on one core."""

    def solve(image: np.ndarray) -> tuple[np.ndarray, float, float]:
        graph = graph_of(image)
        start = time.perf_counter()
        best = graph.map("trws", num_sweeps=iterations)
        seconds = time.perf_counter() - start
        found = decode(best.labels)
        labels = np.full(image.shape, -1)
        labels[image > 0] = found if found.ndim == 1 else found[image > 0]
        return labels, float(best.energy - best.lower_bound) / (image > 0).sum(), seconds

    labels, gaps, seconds = zip(*thread_map(solve, part.images), strict=True)
    accuracies = {"Per part, %": part.class_accuracy(labels), "Per pixel, %": part.accuracy(labels)}
    return Outcome(
        labels,
        accuracies
        | {
            "Gap per 100 pixels": Estimate.mean(100 * np.array(gaps)),
            "Seconds": Estimate.mean(seconds),
        },
    )


def _report(
    report: Report,
    count: int,
    test: Labelled,
    outcomes: dict[str, Outcome],
    by_depth: dict[int, Outcome],
) -> None:
    published = {
        f"{model} {name}": {"Per part, %": figure}
        for model, figures in _PUBLISHED.items()
        for name, figure in zip(STRUCTURES, figures, strict=True)
    }
    published[f"DTF {FULL}"]["Seconds"] = 30
    rows = {name: outcome.row for name, outcome in outcomes.items()}
    report.table(
        f"Accuracy, and TRW-S's duality gap and time, with {count} training images",
        rows,
        published if count <= 30 else None,
        2,
    )
    accuracy = {name: row["Per part, %"] for name, row in rows.items()}
    for name in STRUCTURES:
        report.finding(
            f"The DTF beats the forest at {name}",
            accuracy[f"DTF {name}"] - accuracy[f"Forest {name}"],
        )
    report.finding(f"{FULL} beats the unary DTF", accuracy[f"DTF {FULL}"] - accuracy["DTF unary"])

    report.table(
        f"The depth of the pairwise trees at {FULL}",
        {f"Depth {depth}": result.row for depth, result in by_depth.items()},
        digits=2,
    )
    curve = {depth: outcome.row["Per part, %"] for depth, outcome in by_depth.items()}
    report.finding("Depth 6 beats the MRF", curve[6] - curve[1])
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(
        list(curve),
        [estimate.value for estimate in curve.values()],
        [estimate.stderr for estimate in curve.values()],
        marker="o",
    )
    axes.set(
        xlabel="depth of the pairwise trees (1 is an MRF)", ylabel="accuracy per part, % ± s.e."
    )
    report.figure(f"depth_{count}", figure)

    columns = {
        "Depth": [np.where(image > 0, image, -1) for image in test.images],
        "Truth": test.labels,
    }
    columns |= {name: outcomes[name].labels for name in (f"Forest {FULL}", "DTF unary")}
    columns |= {f"MRF {FULL}": by_depth[1].labels, f"DTF {FULL}": by_depth[6].labels}
    style = {
        "cmap": "nipy_spectral",
        "vmin": 0,
        "vmax": max(truth.max() for truth in test.labels) + 1,
    }
    report.figure(f"parts_{count}", gallery(columns, {"Depth": {}}, style))
