"""What both estimators save, as JSON, and back. The keys are the file format."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.exposure import UsualLevels
from pyro_disco.images.data.likeness import NUM_STATISTICS, Likeness
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.draws.correction import Correction
from pyro_disco.images.draws.fragments import NUM_TERMS
from pyro_disco.images.draws.noise import BLURS, SmoothNoise
from pyro_disco.images.draws.objects import Parting
from pyro_disco.images.draws.shared import SHIFTS, SharedErrors, Shift
from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.grid import UNKNOWN_GRID, Grid
from pyro_disco.images.io.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.io.spacing import read_spacings
from pyro_disco.images.measures.objects import ObjectDoubt
from pyro_disco.images.measures.report import Coverage, Report
from pyro_disco.runtime.checks import require

_BY_CLASS = ("iou", "bias", "bias_stderr", "width")


def describe_options(estimator: ImageEstimator, names: Iterable[str]) -> dict[str, Any]:
    options = {name: getattr(estimator, name) for name in names}
    classes = None if estimator.classes is None else np.asarray(estimator.classes).tolist()
    code = estimator._code
    return options | {
        "ignore_label": code.ignore_label,
        "classes": classes,
        "objects": code.are_objects,
    }


def describe_reading(estimator: ImageEstimator) -> dict[str, Any]:
    code = estimator._code
    profile = estimator._profile
    background = profile.background
    return {
        "is_colour": code.is_colour,
        "are_objects": code.are_objects,
        "palette": code.palette,
        "smudged_from": code.rounds_to,
        "reads_1_as_white": code.reads_1_as_white,
        "blank_is_unknown": code.blank_is_unknown,
        "channels": profile.channels,
        "takes_grey": profile.takes_grey,
        "background": background
        and [background.level.tolist(), background.least_contrast.tolist()],
        "shape": profile.shape,
        "grid": vars(profile.grid),
        "normalizes": profile.normalizes,
        "tests_position": profile.tests_position,
        "spreads_corrections": profile.spreads_corrections,
        "likeness": _as_lists(profile.likeness),
        "levels": _as_lists(profile.levels),
        "learnt_from": profile.learnt_from,
    }


def _as_lists(record: object) -> dict[str, Any] | None:
    return {k: np.asarray(v).tolist() for k, v in vars(record).items()} if record else None


def restore_code(
    classes: np.ndarray, ignore_label: int, values: dict[str, Any] | None
) -> LabelCode:
    """Files before format 3 have no ``values``."""
    if values and values.get("are_objects"):  # from format 4
        return LabelCode.of_objects(ignore_label)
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
    levels = _restore_levels(values.get("levels"), expected.num_channels)
    # These are from format 4.
    channels = tuple(map(str, values.get("channels", ())))
    require(len(channels) in (0, expected.num_channels), "channels")
    background = None
    if values.get("background"):
        level, least_contrast = np.array(values["background"], float)
        require(level.shape == (expected.num_channels,), "background")
        background = Background(level, least_contrast)
    elif values["normalizes"]:
        if levels is None:
            raise ValueError("it normalises by nothing")
        background = Background.of_levels(levels, expected.num_channels)
    estimator._profile = InputProfile(
        channels=channels,
        takes_grey=bool(values.get("takes_grey")),
        background=background,
        shape=shape,
        grid=_restore_grid(values.get("grid"), expected.num_axes),
        levels=levels,
        likeness=_restore_likeness(values.get("likeness"), expected.num_channels),
        learnt_from=tuple(map(int, values.get("learnt_from", ()))),
        normalizes=bool(values["normalizes"]),
        tests_position=bool(values["tests_position"]),
        spreads_corrections=bool(values["spreads_corrections"]),
    )


def _restore_grid(values: dict[str, Any] | None, num_axes: int) -> Grid:
    if values is None:
        return UNKNOWN_GRID
    directions, first_axis = str(values["directions"]), int(values["first_axis"])
    require(set(directions) <= set("LRPAIS") and first_axis in range(num_axes), "grid")
    spacing = None
    if values["spacing"]:
        steps, unit = values["spacing"]
        (spacing,) = read_spacings([*steps, unit], 1, num_axes)
    return Grid(spacing, directions, first_axis)


def _restore_levels(values: dict[str, Any] | None, num_channels: int) -> UsualLevels | None:
    if values is None:
        return None
    least, greatest = np.array([values["least"], values["greatest"]], float)
    counts = int(values["num_images"]), int(values["num_pixels"])
    require(least.ndim == 2 and len(least) == 3 and least.shape[1] >= num_channels, "levels")
    require(min(counts) > 0, "levels")
    return UsualLevels(least, greatest, *counts)


def _restore_likeness(values: dict[str, Any] | None, num_channels: int) -> Likeness | None:
    if values is None:
        return None
    scales = _finite(values["scales"], num_channels)
    count = len(values["directions"][0])
    directions = _finite(values["directions"], NUM_STATISTICS * num_channels, count)
    windows = _finite(values["windows"], len(values["windows"]), count)
    require((scales > 0).all() and 4 <= values["side"] <= 256, "likeness")
    return Likeness(int(values["side"]), scales, directions, windows)


def describe_draws(estimator: ImageEstimator) -> dict[str, Any]:
    report = estimator._validation
    correction = estimator._correction
    return {
        "shares": estimator._noise and estimator._noise.shares,
        "of_objects": estimator._noise and estimator._noise.of_objects,
        "parting": estimator._parting and estimator._parting._asdict(),
        "errors": estimator._errors and _describe_errors(estimator._errors),
        "correction": correction and [correction.power, correction.offsets.tolist()],
        **{name: list(getattr(report, name).values()) for name in _BY_CLASS},
        "num_images": report.num_images,
        "accuracy": report.accuracy,
        "brier": report.brier,
        "coverages": [report.coverage, report.image_coverage, report.count_coverage],
        "crps": report.crps,
        "edges": report.edges,
        "pieces": report.pieces,
        "note": report.note,
    }


def restore_draws(estimator: ImageEstimator, values: dict[str, Any]) -> None:
    if values["shares"] is not None:
        estimator._noise = _restore_noise(values)
    if values.get("parting"):  # from format 4, as are the next two
        estimator._parting = _restore_parting(values["parting"])
    classes = estimator._code.reported.tolist()
    if values.get("errors"):
        estimator._errors = _restore_errors(values["errors"], len(classes))
    if values.get("correction"):
        power, offsets = values["correction"]
        estimator._correction = Correction(
            float(_finite(power)), _finite(offsets, len(estimator._code.classes))
        )
    in_windows, in_images, of_counts = (
        Coverage(float(value), float(stderr), int(count))
        for value, stderr, count in values["coverages"]
    )
    by_class: dict[str, Any] = {
        name: dict(zip(classes, map(float, values.get(name, ())), strict=False))
        for name in _BY_CLASS
    }
    estimator._validation = Report(
        num_images=int(values["num_images"]),
        accuracy=float(values["accuracy"]),
        brier=float(values["brier"]),
        coverage=in_windows,
        image_coverage=in_images,
        count_coverage=of_counts,
        crps=float(values["crps"]),
        edges=float(values["edges"]),
        pieces=float(values["pieces"]),
        note=str(values["note"]),
        **by_class,
    )


def _restore_noise(values: dict[str, Any]) -> SmoothNoise:
    shares = np.array(values["shares"], float)
    is_mixture = (shares >= 0).all() and abs(shares.sum() - 1) < 1e-6
    of_objects = float(values.get("of_objects", 0))  # from format 4
    require(shares.shape == (len(BLURS),) and is_mixture and 0 <= of_objects <= 1, "noise")
    return SmoothNoise(tuple(shares.tolist()), of_objects)


def _restore_parting(values: dict[str, Any]) -> Parting:
    weights, stretch = values["doubt"]
    require(0 <= values["of_image"] <= 1, "noise")
    return Parting(
        tuple(_finite(values["weights"], NUM_TERMS).tolist()),
        int(values["least_area"]),
        float(_finite(values["offset"])),
        float(values["of_image"]),
        ObjectDoubt(tuple(_finite(weights, 3).tolist()), float(_finite(stretch))),
    )


def _describe_errors(errors: SharedErrors) -> dict[str, Any]:
    shifts = {name: getattr(errors, name) for name in SHIFTS}
    return vars(errors) | {
        k: shift and [part.tolist() for part in shift] for k, shift in shifts.items()
    }


def _restore_errors(values: dict[str, Any], count: int) -> SharedErrors:
    def shift(centre: Any, *matrices: Any) -> Shift:
        return Shift(_finite(centre, count), *(_finite(one, count, count) for one in matrices))

    shifts = {name: values[name] and shift(*values[name]) for name in SHIFTS}
    seed, freedom = int(values["seed"]), float(_finite(values["degrees_of_freedom"]))
    require(seed >= 0 and freedom >= 1, "shared errors")
    return SharedErrors(seed, freedom, bool(values["has_groups"]), **shifts)


def _finite(values: Any, *shape: int) -> np.ndarray:
    array = np.array(values, float)
    require(array.shape == shape and np.isfinite(array).all(), "calibration")
    return array
