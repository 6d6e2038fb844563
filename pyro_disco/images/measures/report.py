"""How good a model's marginals are, and how honest its draws."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pyro_disco.images.measures.tallies import Tallies, tallies_of
from pyro_disco.scoring.score import energy_score

LEVEL = 0.9
NUM_DRAWS = 39  # the interval then runs from the second lowest to the second highest
ENOUGH_IMAGES = 5
_CUTS = 4
_LEAST_SHARE = 0.01  # of a window, below which a class counts as absent and tests nothing
_FAR = 0.09
_SHARING_AN_ERROR = 3  # intervals, at the least: those of one image are not independent


class Coverage(NamedTuple):
    """How often the truth lay in a 90% interval. Without any interval, ``value`` is NaN."""

    value: float
    stderr: float
    num_intervals: int

    @property
    def is_off(self) -> bool:
        """Far from 90%, and by more than chance explains."""
        return abs(self.value - LEVEL) > max(_FAR, 2.5 * self.stderr)

    def __str__(self) -> str:
        if not self.num_intervals:
            return "not tested"
        return f"{self.value:.0%} ± {self.stderr:.0%} of {self.num_intervals:,}"


@dataclass(frozen=True, repr=False)
class Report:
    """Scores on labelled images. Unknown and given pixels count in none of them.

    It has ``accuracy``, ``iou`` by class and ``brier`` for single pixels; ``coverage``,
    ``image_coverage`` and ``count_coverage`` for 90% intervals; and ``crps``, ``edges`` and
    ``pieces`` for the draws' shapes.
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

    @property
    def is_empty(self) -> bool:
        return math.isnan(self.accuracy)

    @property
    def has_enough_images(self) -> bool:
        """Whether enough images were held out to know if the intervals hold."""
        return self.num_images >= ENOUGH_IMAGES and self.coverage.num_intervals > 0

    def doubt(self, of_counts: bool = False) -> str:
        """Why the intervals should not be trusted; or nothing, if they can be."""
        if failure := self.failure(of_counts):
            return failure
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
        checks = {"areas in windows": self.coverage, "areas in whole images": self.image_coverage}
        if of_counts:
            checks = {"counts": self.count_coverage}
        for name, coverage in checks.items():
            if coverage.is_off:
                fault = "narrow" if coverage.value < LEVEL else "wide"
                return (
                    f"The 90% intervals of {name} cover {coverage.value:.0%} on "
                    f"{self._checked_on}, so they are too {fault}. Label more images like those "
                    "that you will measure."
                )
        return ""

    @property
    def _checked_on(self) -> str:
        if not self.num_images:
            return "held-out parts of the training images"
        return f"{self.num_images} held-out image" + "s" * (self.num_images > 1)

    def __repr__(self) -> str:
        if self.is_empty:
            return self.doubt()
        ious = ", ".join(f"{label}: {iou:.2f}" for label, iou in self.iou.items())
        rows = {
            "checked on": self._checked_on,
            "accuracy": f"{self.accuracy:.1%}",
            "IoU by class": ious,
            "Brier score": f"{self.brier:.4f}",
            "90% intervals of areas in windows cover": self.coverage,
            "… of areas in whole images": self.image_coverage,
            "… of counts": self.count_coverage,
            "boundary length, draws over truth": f"{self.edges:.2f}",
            "pieces, draws over truth": f"{self.pieces:.2f}",
        }
        lines = [f"{name:<41}{value}" for name, value in rows.items()]
        remarks = [self.doubt(), self.failure(of_counts=True), self.note]
        return "\n".join(lines + [remark for remark in remarks if remark])


class ImageScores(NamedTuple):
    """One image's part of a report."""

    confusion: np.ndarray  # (true label, predicted label)
    squared_error: float
    covered: tuple[np.ndarray, np.ndarray, np.ndarray]  # of the three kinds of interval
    crps: np.ndarray
    edges: tuple[float, float]  # drawn and true
    pieces: tuple[float, float]


def brier_scores(
    probabilities: np.ndarray, labels: np.ndarray, again: np.ndarray | None = None
) -> np.ndarray:
    """(pixel,), from (pixel, L) and (pixel,).

    :param again: an independent estimate of the same probabilities, which takes their noise out.
    """
    truth = labels[:, None] == np.arange(probabilities.shape[1])
    errors = probabilities - truth
    return (errors * (errors if again is None else again - truth)).sum(1)


def score_image(
    probabilities: np.ndarray, truth: np.ndarray, draws: Iterable[np.ndarray]
) -> ImageScores:
    """``truth`` holds label indices, and −1 at the pixels that do not count."""
    num_labels = probabilities.shape[-1]
    is_counted = (truth >= 0) & probabilities.any(-1)
    chances = probabilities[is_counted]
    labels = truth[is_counted].astype(int)
    cells = labels * num_labels + chances.argmax(1)
    drawn = tallies_of(draws, is_counted, num_labels, _CUTS)
    true = tallies_of([truth], is_counted, num_labels, _CUTS)
    in_windows = _shares(drawn, _CUTS), _shares(true, _CUTS)[0]
    in_image = _shares(drawn, 1), _shares(true, 1)[0]
    is_present = (drawn.pieces.mean(0) >= 0.5) | (true.pieces[0] > 0)
    of_counts = _covered(drawn.pieces, true.pieces[0])[is_present]
    return ImageScores(
        confusion=np.bincount(cells, minlength=num_labels**2).reshape(num_labels, -1),
        squared_error=float(brier_scores(chances, labels).sum(dtype=float)),
        covered=(_covered_areas(*in_windows), _covered_areas(*in_image), of_counts),
        crps=_fair_crps(*in_windows),
        edges=(drawn.edges.mean(), true.edges[0]),
        pieces=(drawn.pieces.sum(1).mean(), true.pieces.sum()),
    )


def report_on(
    scores: Sequence[ImageScores], classes: np.ndarray, num_images: int, note: str = ""
) -> Report:
    """The scores may be of parts of the images."""
    confusion = np.sum([score.confusion for score in scores], 0)
    hits = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - hits
    by_kind = zip(*(score.covered for score in scores), strict=True)
    coverage, image_coverage, count_coverage = map(_coverage, by_kind)
    crps = np.concatenate([score.crps for score in scores])
    return Report(
        num_images=num_images,
        accuracy=_ratio(hits.sum(), confusion.sum()),
        iou=dict(zip(classes.tolist(), map(_ratio, hits, unions), strict=True)),
        brier=_ratio(sum(score.squared_error for score in scores), confusion.sum()),
        coverage=coverage,
        image_coverage=image_coverage,
        count_coverage=count_coverage,
        crps=100 * _ratio(crps.sum(), len(crps)),
        edges=_ratio(*np.sum([score.edges for score in scores], 0)),
        pieces=_ratio(*np.sum([score.pieces for score in scores], 0)),
        note=note,
    )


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


def covered_areas(drawn: Tallies, true: Tallies, cuts: int = _CUTS) -> np.ndarray:
    """For each area that is tested, the chance that its interval holds the truth."""
    return _covered_areas(_shares(drawn, cuts), _shares(true, cuts)[0])


def _shares(tallies: Tallies, cuts: int) -> np.ndarray:
    """(image, window·label), of the pixels that count. One of two labels tells all."""
    areas = tallies.areas_in(cuts)
    sizes = areas[0].sum(1)
    shares = areas[:, sizes > 0] / sizes[sizes > 0, None]
    return (shares[..., 1:] if areas.shape[2] == 2 else shares).reshape(len(areas), -1)


def _covered_areas(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    is_tested = abs(drawn.mean(0) - 0.5) < 0.5 - _LEAST_SHARE
    return _covered(drawn, true)[is_tested]


def _covered(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The chance that the truth's rank among the draws is central, with ties broken at random."""
    lowest = (drawn < true).sum(0) / (len(drawn) + 1)
    highest = ((drawn <= true).sum(0) + 1) / (len(drawn) + 1)
    tail = (1 - LEVEL) / 2
    return (highest.clip(tail, 1 - tail) - lowest.clip(tail, 1 - tail)) / (highest - lowest)


def _fair_crps(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    samples = torch.from_numpy(drawn)
    return energy_score(samples, torch.from_numpy(true), event_dim=0).numpy()


def _coverage(by_image: Sequence[np.ndarray]) -> Coverage:
    counts = np.array([len(covered) for covered in by_image])
    total = int(counts.sum())
    if not total:
        return Coverage(math.nan, math.nan, 0)
    hits = np.array([covered.sum() for covered in by_image])
    value = hits.sum() / total
    num_tested = int(np.count_nonzero(counts))
    between_images = ((hits - value * counts) ** 2).sum() / total**2
    between_images *= num_tested / max(num_tested - 1, 1)
    num_independent = max(total / _SHARING_AN_ERROR, num_tested)
    variance = max(between_images, LEVEL * (1 - LEVEL) / num_independent)
    return Coverage(float(value), math.sqrt(variance), total)


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
