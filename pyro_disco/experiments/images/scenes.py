"""Label outdoor scenes: section 1 of the supplement to Decision Tree Fields."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyro_disco import DecisionTreeField, FactorType, IntensityTests
from pyro_disco.experiments.images.contrast_crf import (
    WEIGHTS,
    describe,
    forest_probabilities,
    smooth,
)
from pyro_disco.experiments.images.forest import PixelForest
from pyro_disco.experiments.images.labelled import Images, Labelled, gallery
from pyro_disco.experiments.images.scene_data import find_scenes
from pyro_disco.experiments.report import Report


class Sizes(NamedTuple):
    shrink: int  # of the Stanford images' sides
    training_images: int | None  # of all the folds together
    test_images: int | None
    forest_pixels: int
    priors: tuple[tuple[float, float], ...]  # of the unary and the pairwise tables


SIZES = {
    "quick": Sizes(8, 4, 4, 2000, ((0.03, 0.1),)),
    "default": Sizes(5, 400, None, 100_000, ((0.03, 0.1), (0.03, 0.01), (0.1, 0.1))),
    "paper": Sizes(1, None, None, 5_000_000, tuple(product((0.01, 0.03, 0.1, 1.0), (0.01, 0.1)))),
}
_CRF = "Contrast-sensitive CRF"
_PAPER = "DTF, four neighbours"
_OURS = "DTF, our defaults"


def run(report: Report, data: Path | None) -> None:
    sizes = SIZES[report.scale]
    scenes = find_scenes(data, sizes.shrink)
    whole = scenes.folds[:1] if report.scale == "quick" else scenes.folds
    most = sizes.training_images and sizes.training_images // len(whole)
    folds = [(train.at_most(most), test.at_most(sizes.test_images)) for train, test in whole]
    report.start(
        scenes.description,
        scenes.is_stanford,
        folds=(len(folds), len(scenes.folds)),
        sides_divided_by=(sizes.shrink if scenes.is_stanford else 1, 1),
        training_images=(len(folds[0][0]), len(whole[0][0])),
        test_images=(len(folds[0][1]), len(whole[0][1])),
        forest_pixels=(sizes.forest_pixels, SIZES["paper"].forest_pixels),
        priors_tried=(len(sizes.priors), len(SIZES["paper"].priors)),
    )
    predictions: dict[str, list[np.ndarray]] = defaultdict(list)
    for train, test in folds:
        found = _run_baselines(train, test, sizes.forest_pixels // len(folds), report.seed)
        found[_PAPER] = _run_paper_field(train, test, sizes.priors)
        found[_OURS] = train.fit(DecisionTreeField(memory_gb=16)).predict(test.images)
        for name, predicted in found.items():
            predictions[name] += predicted
    tested = Labelled(
        *(
            [item for _, test in folds for item in getattr(test, kind)]
            for kind in ("images", "labels")
        )
    )
    rows = {
        name: {
            "Per pixel": tested.accuracy(predicted),
            "Per class": tested.class_accuracy(predicted),
        }
        for name, predicted in predictions.items()
    }
    report.table("Accuracy in %", rows, {name: {"Per pixel": 67.5} for name in (_CRF, _PAPER)})
    margin = rows[_CRF]["Per pixel"] - rows[_PAPER]["Per pixel"]
    report.finding("On four neighbours, the DTF does not beat the CRF", margin, allows_ties=True)
    columns = {"Image": tested.images, "Truth": tested.labels, **predictions}
    report.figure(
        "scenes", gallery(columns, {"Image": {}}, {"cmap": "tab20", "vmin": 0, "vmax": 19})
    )


def _run_baselines(
    train: Labelled, test: Labelled, num_pixels: int, seed: int
) -> dict[str, Images]:
    fitted, held_out = train.hold_out()
    held_out = held_out.at_most(24)
    probabilities = forest_probabilities(
        PixelForest(describe, fitted, 30, num_pixels // 2, seed), held_out
    )
    weights = held_out.best(WEIGHTS, lambda weight: smooth(held_out.images, probabilities, weight))
    probabilities = forest_probabilities(PixelForest(describe, train, 50, num_pixels, seed), test)
    return {
        "Forest": [chances.argmax(2) for chances in probabilities],
        _CRF: smooth(test.images, probabilities, weights),
    }


def _run_paper_field(
    train: Labelled, test: Labelled, scales: tuple[tuple[float, float], ...]
) -> Images:
    def predict(fitted: Labelled, part: Labelled, scale: tuple[float, float]) -> Images:
        pairs = [FactorType([(0, 0), step], 1, 6, scale[1]) for step in ((0, 1), (1, 0))]
        kinds = [FactorType([(0, 0)], 10, 12, scale[0]), *pairs]
        field = DecisionTreeField(
            kinds, IntensityTests(), objective="pseudolikelihood", subsample=0.1, memory_gb=16
        )
        return fitted.fit(field).predict(part.images)

    fitted, held_out = train.hold_out()
    return predict(
        train,
        test,
        held_out.at_most(24).best(
            scales, lambda scale: predict(fitted, held_out.at_most(24), scale)
        ),
    )
