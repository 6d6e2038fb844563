"""An estimator's noise and validation as JSON, and back. The keys are the file format."""

from typing import Any

import numpy as np

from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.noise import BLURS, SmoothNoise
from pyro_disco.images.report import Coverage, Report
from pyro_disco.runtime.checks import require


def describe_draws(estimator: ImageEstimator) -> dict[str, Any]:
    report = estimator._validation
    return {
        "shares": estimator._noise and estimator._noise.shares,
        "num_images": report.num_images,
        "accuracy": report.accuracy,
        "iou": list(report.iou.values()),
        "brier": report.brier,
        "coverages": [report.coverage, report.image_coverage, report.count_coverage],
        "crps": report.crps,
        "edges": report.edges,
        "pieces": report.pieces,
        "note": report.note,
    }


def restore_draws(estimator: ImageEstimator, values: dict[str, Any]) -> None:
    if values["shares"] is not None:
        shares = np.array(values["shares"], float)
        is_mixture = (shares >= 0).all() and abs(shares.sum() - 1) < 1e-6
        require(shares.shape == (len(BLURS),) and is_mixture, "noise")
        estimator._noise = SmoothNoise(tuple(shares.tolist()))
    in_windows, in_images, of_counts = (
        Coverage(float(value), float(stderr), int(count))
        for value, stderr, count in values["coverages"]
    )
    classes = estimator._code.classes.tolist()
    estimator._validation = Report(
        num_images=int(values["num_images"]),
        accuracy=float(values["accuracy"]),
        iou=dict(zip(classes, map(float, values["iou"]), strict=False)),
        brier=float(values["brier"]),
        coverage=in_windows,
        image_coverage=in_images,
        count_coverage=of_counts,
        crps=float(values["crps"]),
        edges=float(values["edges"]),
        pieces=float(values["pieces"]),
        note=str(values["note"]),
    )
