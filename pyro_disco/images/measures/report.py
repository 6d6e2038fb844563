"""How good a model's marginals are, and how honest its draws."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LEVEL = 0.9
ENOUGH_IMAGES = 5
_LEAST_COVER = 0.75
_FAR = 0.09
_BEYOND_CHANCE = 2.5  # standard errors


class Coverage(NamedTuple):
    """How often the truth lay in a 90% interval. Without any interval, ``value`` is NaN."""

    value: float
    stderr: float
    num_intervals: int

    @property
    def is_off(self) -> bool:
        """Far from 90%, and by more than chance explains."""
        return abs(self.value - LEVEL) > max(_FAR, _BEYOND_CHANCE * self.stderr)

    def __str__(self) -> str:
        if not self.num_intervals:
            return "not tested"
        return f"{self.value:.0%} ± {self.stderr:.0%} of {self.num_intervals:,}"


@dataclass(frozen=True, repr=False)
class Report:
    """Scores on labelled images. Unknown and given pixels count in none of them.

    It has ``accuracy``, ``iou`` by class and ``brier`` for single pixels; ``coverage``,
    ``image_coverage`` and ``count_coverage`` for 90% intervals; and ``crps``, ``edges`` and
    ``pieces`` for the draws' shapes. By class, ``bias`` is the share by which the measured areas
    sum to more than the true ones, with its ``bias_stderr``, and ``width`` is that of an image's
    interval over its area.
    """

    num_images: int  # of which the model learned from no part
    accuracy: float  # the share of pixels whose most probable label is right
    iou: dict[int, float]  # by class; NaN for one that is neither present nor predicted
    brier: float
    coverage: Coverage  # of each class's area, in each of 4×4 windows
    image_coverage: Coverage  # of each class's area in a whole image
    count_coverage: Coverage  # of each class's number of pieces in a whole image
    crps: float  # of the windows' areas, in % of a window
    edges: float  # the length of the boundaries in a draw, over that in the truth
    pieces: float  # the same for the number of connected pieces
    note: str = ""
    bias: dict[int, float] = field(default_factory=dict)
    bias_stderr: dict[int, float] = field(default_factory=dict)
    width: dict[int, float] = field(default_factory=dict)  # the median over the images
    missed_totals: tuple[int, ...] = ()  # the classes whose true total lay far from all draws
    num_unlike: int = 0  # of the images

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"bias": {}, "bias_stderr": {}, "width": {}} | state)  # 0.1 had none

    @property
    def is_empty(self) -> bool:
        return math.isnan(self.accuracy)

    @property
    def has_enough_images(self) -> bool:
        """Whether enough images were held out to know if the intervals hold."""
        return self.num_images >= ENOUGH_IMAGES and self.coverage.num_intervals > 0

    def withholds(self, of_counts: bool = False) -> bool:
        """Whether whole images' intervals cover so seldom that ``measure`` gives none."""
        coverage = self.count_coverage if of_counts else self.image_coverage
        return coverage.is_off and coverage.value < _LEAST_COVER

    def doubt(self, of_counts: bool = False) -> str:
        """Why the intervals should not be trusted; or nothing, if they can be."""
        if failure := self.failure(of_counts):
            return failure
        if 2 * self.num_unlike > self.num_images:
            return (
                f"{self.num_unlike} of these images are unlike those of training, so their "
                "intervals are widened by a rule of thumb. Pass them to adapt()."
            )
        if self.has_enough_images:
            return ""
        if self.is_empty:
            return f"No image was held out, so the intervals are unchecked. {self.note}".strip()
        return (
            f"The intervals were checked on {self._checked_on}: too few to know whether they hold. "
            "Fit again on about 20 labelled images, or pass more to evaluate() in Python."
        )

    def failure(self, of_counts: bool = False) -> str:
        """The first coverage that is far from its level, in words."""
        checks = {"areas in whole images": self.image_coverage, "areas in windows": self.coverage}
        remedy = "Label more images like those that you will measure."
        if of_counts:
            checks = {"counts": self.count_coverage}
            remedy = "Fit with objects=True, or count the larger pieces with your own function."
        for name, coverage in checks.items():
            if coverage.is_off:
                fault = "narrow" if coverage.value < LEVEL else "wide"
                if self.withholds(of_counts):
                    fault += ". They are withheld, and the means may be far off"
                return (
                    f"The 90% intervals of {name} cover {coverage.value:.0%} on "
                    f"{self._checked_on}, so they are too {fault}. {remedy}"
                )
        if self.missed_totals and not of_counts:
            label = self.missed_totals[0]
            return (
                f"The areas of class {label} are off by {self.bias[label]:+.0%} on "
                f"{self._checked_on}, far more than the intervals allow. Pass them to adapt()."
            )
        return ""

    @property
    def _reach(self) -> str:
        """What so many images can show, in words."""
        errors = [error for error in self.bias_stderr.values() if math.isfinite(error)]
        if not self.image_coverage.num_intervals or not errors:
            return ""
        cover = max(LEVEL - max(_FAR, _BEYOND_CHANCE * self.image_coverage.stderr), 0)
        return (
            f"So many images can show a cover of whole images under {cover:.0%}, and a bias over "
            f"{_BEYOND_CHANCE * max(errors):.0%}. Smaller faults can go unseen."
        )

    @property
    def _checked_on(self) -> str:
        if not self.num_images:
            return "held-out parts of the training images"
        return f"{self.num_images} held-out image" + "s" * (self.num_images > 1)

    def __repr__(self) -> str:
        if self.is_empty:
            return self.doubt()
        rows = {
            "checked on": self._checked_on,
            "accuracy": f"{self.accuracy:.1%}",
            "IoU by class": _by_class("{:.2f}", self.iou),
            "Brier score": f"{self.brier:.4f}",
            "90% intervals of areas in windows cover": self.coverage,
            "… of areas in whole images": self.image_coverage,
            "… of counts": self.count_coverage,
            "bias of areas by class": _by_class("{:+.1%} ± {:.1%}", self.bias, self.bias_stderr),
            "intervals' width over the area": _by_class("{:.0%}", self.width),
            "boundary length, draws over truth": f"{self.edges:.2f}",
            "pieces, draws over truth": f"{self.pieces:.2f}",
        }
        lines = [f"{name:<41}{value}" for name, value in rows.items() if value]
        remarks = [self._reach, self.doubt(), self.failure(of_counts=True), self.note]
        return "\n".join(lines + [remark for remark in remarks if remark])


def _by_class(form: str, *columns: dict[int, float]) -> str:
    rows = {label: [column[label] for column in columns] for label in columns[0]}
    cells = {label: "-" if math.isnan(row[0]) else form.format(*row) for label, row in rows.items()}
    return ", ".join(f"{label}: {cell}" for label, cell in cells.items())


def empty_report(note: str) -> Report:
    untested = Coverage(math.nan, math.nan, 0)
    return Report(
        num_images=0,
        accuracy=math.nan,
        iou={},
        brier=math.nan,
        coverage=untested,
        image_coverage=untested,
        count_coverage=untested,
        crps=math.nan,
        edges=math.nan,
        pieces=math.nan,
        note=note,
    )
