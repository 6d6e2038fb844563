"""What both estimators save, as JSON, and back. The keys are the file format."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.exposure import UsualLevels
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.draws.noise import BLURS, SmoothNoise
from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.measures.report import Coverage, Report
from pyro_disco.runtime.checks import require


def describe_options(estimator: ImageEstimator, names: Iterable[str]) -> dict[str, Any]:
    options = {name: getattr(estimator, name) for name in names}
    classes = None if estimator.classes is None else np.asarray(estimator.classes).tolist()
    return options | {"ignore_label": estimator._code.ignore_label, "classes": classes}


def describe_reading(estimator: ImageEstimator) -> dict[str, Any]:
    code = estimator._code
    profile = estimator._profile
    levels = profile.levels
    background = profile.background
    return {
        "is_colour": code.is_colour,
        "palette": code.palette,
        "smudged_from": code.rounds_to,
        "reads_1_as_white": code.reads_1_as_white,
        "blank_is_unknown": code.blank_is_unknown,
        "channels": profile.channels,
        "takes_grey": profile.takes_grey,
        "background": background
        and [background.level.tolist(), background.least_contrast.tolist()],
        "shape": profile.shape,
        "normalizes": profile.normalizes,
        "tests_position": profile.tests_position,
        "spreads_corrections": profile.spreads_corrections,
        "levels": levels
        and {
            "least": levels.least.tolist(),
            "greatest": levels.greatest.tolist(),
            "num_images": levels.num_images,
            "num_pixels": levels.num_pixels,
        },
    }


def restore_code(
    classes: np.ndarray, ignore_label: int, values: dict[str, Any] | None
) -> LabelCode:
    """Files before format 3 have no ``values``."""
    require(classes.ndim == 1 and 2 <= len(classes) <= MAX_CLASSES, "classes")
    require(np.array_equal(np.setdiff1d(classes, ignore_label), classes), "classes")
    if values is None:
        return LabelCode(classes, ignore_label)
    require(not values["is_colour"] or classes.dtype.kind == "i", "classes")
    return LabelCode(
        classes,
        ignore_label,
        is_colour=bool(values["is_colour"]),
        palette=tuple((int(number), int(colour)) for number, colour in values["palette"]),
        rounds_to=tuple(map(int, values["smudged_from"])),
        reads_1_as_white=bool(values["reads_1_as_white"]),
        blank_is_unknown=bool(values.get("blank_is_unknown")),  # from format 4
    )


def restore_profile(estimator: ImageEstimator, values: dict[str, Any]) -> None:
    expected = estimator._expectations()
    shape = values["shape"] and tuple(map(int, values["shape"]))
    require(shape is None or len(shape) == expected.num_axes, "shape")
    levels = None
    if (saved := values["levels"]) is not None:
        least, greatest = np.array([saved["least"], saved["greatest"]], float)
        levels = UsualLevels(least, greatest, int(saved["num_images"]), int(saved["num_pixels"]))
        blank = UsualLevels.of([np.zeros((1, expected.num_channels))])
        require(least.shape == blank.least.shape and levels.num_images > 0, "levels")
    require(levels or not values["normalizes"], "levels")
    # These are from format 4.
    channels = tuple(map(str, values.get("channels", ())))
    require(len(channels) in (0, expected.num_channels), "channels")
    background = None
    if values.get("background"):
        level, least_contrast = np.array(values["background"], float)
        require(level.shape == (expected.num_channels,), "background")
        background = Background(level, least_contrast)
    estimator._profile = InputProfile(
        channels=channels,
        takes_grey=bool(values.get("takes_grey")),
        background=background,
        shape=shape,
        levels=levels,
        normalizes=bool(values["normalizes"]),
        tests_position=bool(values["tests_position"]),
        spreads_corrections=bool(values["spreads_corrections"]),
    )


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
