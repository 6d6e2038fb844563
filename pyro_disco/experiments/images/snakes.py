"""Number a snake's cells, which no local model can: section 2.1 of the supplement to Decision Tree
Fields.
"""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from pyro_disco import CategoryTests, DecisionTreeField, FactorType
from pyro_disco.experiments.images.forest import PixelForest, look_around
from pyro_disco.experiments.images.labelled import Images, Labelled, gallery
from pyro_disco.experiments.images.snake_data import LENGTH, STEPS, generate_snakes, read_snakes
from pyro_disco.experiments.report import Report
from pyro_disco.experiments.sources import describe, find_file, unrecognised

_ORIGINAL = "the original snakes"
_PAIR_DEPTHS = {"Unary": 0, "MRF": 1, "DTF": 15}
_REACHES = (1, 2, 4)  # of the unary tests, which the supplement leaves open
_PAIR_SCALES = (0.3, 1.0, 3.0)


def run(report: Report, data: Path | None) -> None:
    is_quick = report.scale == "quick"
    path = find_file(data, "images/snakes.npz")
    if path is not None:
        source = describe(path, "snakes.npz", _ORIGINAL)
        train = read_snakes(path, "train")
        test = read_snakes(path, "test")
    elif data is None:
        rng = np.random.default_rng(report.seed)
        source = "generated snakes"
        train = generate_snakes(200, rng)
        test = generate_snakes(100, rng)
    else:
        raise unrecognised(data, "snakes.npz, with x_, y_ and shape_ arrays for train and test")
    sizes = {"training_images": (min(40, len(train)) if is_quick else len(train), len(train))}
    reaches, scales = ((2,), (1.0,)) if is_quick else (_REACHES, _PAIR_SCALES)
    report.start(
        source,
        source == _ORIGINAL,
        unary_reaches=(reaches, _REACHES),
        priors=(scales, _PAIR_SCALES),
        **sizes,
    )
    train = train.at_most(sizes["training_images"][0])

    predictions = {"Forest": _predict_by_forest(train, test, reaches, report.seed)}
    for name, depth in _PAIR_DEPTHS.items():
        predictions[name], report.details[name] = _predict_as_the_paper(
            train, test, depth, reaches, scales
        )
    if not is_quick:
        predictions["DTF, our training"] = _trws(
            train.fit(_field(15, 1, None, "contrastive")), test
        )
    _report_accuracies(report, test, predictions)
    columns = {"Directions": test.images, "Truth": test.labels, **predictions}
    report.figure(
        "snakes",
        gallery(
            columns, {"Directions": {"cmap": "Set1", "vmin": -4}}, {"cmap": "turbo", "vmax": LENGTH}
        ),
    )


def _predict_by_forest(
    train: Labelled, test: Labelled, reaches: tuple[int, ...], seed: int
) -> Images:
    def forest(reach: int, part: Labelled) -> PixelForest:
        return PixelForest(partial(_describe, reach=reach), part, 100, 10**6, seed)

    fitted, held_out = train.hold_out()
    return forest(
        held_out.best(reaches, lambda reach: forest(reach, fitted).predict(held_out)), train
    ).predict(test)


def _describe(image: np.ndarray, rows: np.ndarray, columns: np.ndarray, reach: int) -> np.ndarray:
    return look_around(
        image[..., None] == np.arange(len(STEPS) + 1), rows, columns, range(-reach, reach + 1)
    )


def _predict_as_the_paper(
    train: Labelled, test: Labelled, depth: int, reaches: tuple[int, ...], scales: tuple[float, ...]
) -> tuple[Images, dict[str, float]]:
    fitted, held_out = train.hold_out()
    settings = list(product(reaches, scales if depth else scales[:1]))
    reach, scale = held_out.best(
        settings, lambda setting: _trws(fitted.fit(_field(depth, *setting)), held_out)
    )
    return _trws(train.fit(_field(depth, reach, scale)), test), {
        "unary reach": reach,
        "pairwise prior scale": scale,
    }


def _field(
    pair_depth: int, reach: int, scale: float | None, objective: str = "pseudolikelihood"
) -> DecisionTreeField:
    steps = ((0, 1), (1, 0)) if pair_depth else ()
    num_trees = 4 if pair_depth > 1 else 1
    pairs = [
        FactorType([(0, 0), step], num_trees, pair_depth, scale, max_offset=1) for step in steps
    ]
    features = CategoryTests(max_offset=reach, radii=[0], position=False, num_tests=200)
    return DecisionTreeField(
        [FactorType([(0, 0)], 10, 25), *pairs], features, objective=objective, progress=False
    )


@torch.no_grad()
def _trws(field: DecisionTreeField, part: Labelled) -> Images:
    return [field.decode(field(image).map("trws").labels) for image in part.images]


def _report_accuracies(report: Report, test: Labelled, predictions: dict[str, Images]) -> None:
    overall = {name: test.accuracy(predicted) for name, predicted in predictions.items()}
    rows = {
        "All pixels": overall,
        "Without the background": {
            name: test.accuracy(predicted, lambda truth: truth > 0)
            for name, predicted in predictions.items()
        },
    }
    for label in np.arange(LENGTH + 1):
        by_model = {
            name: test.accuracy(predicted, label.__eq__) for name, predicted in predictions.items()
        }
        rows[f"Cell {label}" if label else "Background"] = by_model
    report.table("Accuracy in %", rows)
    for baseline in ("Forest", "Unary", "MRF"):
        report.finding(
            f"The DTF is more accurate than '{baseline}'", overall["DTF"] - overall[baseline]
        )
