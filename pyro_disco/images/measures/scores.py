"""Score one image's marginals and draws against its truth, and sum the scores up in a report."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from pyro_disco.images.measures.report import LEVEL, Coverage, Report
from pyro_disco.images.measures.tallies import Tallies, tallies_of
from pyro_disco.scoring.score import energy_score

NUM_DRAWS = 39  # the interval then runs from the second lowest to the second highest
UNLIKE = 1.25
_CUTS = 4
_LEAST_SHARE = 0.01  # of a window, below which a class counts as absent and tests nothing
_SHARING_AN_ERROR = 3  # intervals, at the least: those of one image are not independent
_FALSE_ALARMS = 0.02
_SMALL_BIAS = 0.02


class ImageScores(NamedTuple):
    """One image's part of a report."""

    confusion: np.ndarray  # (true label, predicted label)
    squared_error: float
    covered: tuple[np.ndarray, np.ndarray, np.ndarray]  # of the three kinds of interval
    crps: np.ndarray
    edges: tuple[float, float]  # drawn and true
    pieces: tuple[float, float]
    areas: np.ndarray  # (draw, L)
    mean_areas: np.ndarray  # (L,)
    true_areas: np.ndarray  # (L,)
    counts: tuple[np.ndarray, np.ndarray]  # each (L,): the draws' mean, and the truth
    factors: np.ndarray | float = 1.0  # by which the areas enter a total
    unlikeness: float = math.nan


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
    probabilities: np.ndarray,
    truth: np.ndarray,
    draws: Iterable[np.ndarray],
    are_objects: bool = False,
) -> ImageScores:
    """``truth`` holds label indices or objects' numbers, and −1 at the pixels that do not count."""
    num_labels = probabilities.shape[-1]
    is_counted = (truth >= 0) & probabilities.any(-1)
    chances = probabilities[is_counted]
    labels = truth[is_counted].astype(int).clip(max=num_labels - 1)
    cells = labels * num_labels + chances.argmax(1)
    drawn = tallies_of(draws, is_counted, num_labels, _CUTS, are_objects)
    true = tallies_of([truth], is_counted, num_labels, _CUTS, are_objects)
    in_windows = _shares(drawn, _CUTS), _shares(true, _CUTS)[0]
    in_image = _shares(drawn, 1), _shares(true, 1)[0]
    is_present = (drawn.pieces.mean(0) >= 0.5) | (true.pieces[0] > 0)
    is_present[0] &= not are_objects
    areas = drawn.areas_in(1)[:, 0]
    of_counts = covered(drawn.pieces, true.pieces[0])[is_present]
    return ImageScores(
        confusion=np.bincount(cells, minlength=num_labels**2).reshape(num_labels, -1),
        squared_error=float(brier_scores(chances, labels).sum(dtype=float)),
        covered=(_covered_areas(*in_windows), _covered_areas(*in_image), of_counts),
        crps=_fair_crps(*in_windows),
        edges=(drawn.edges.mean(), true.edges[0]),
        pieces=(drawn.pieces.sum(1).mean(), true.pieces.sum()),
        areas=areas,
        mean_areas=areas.mean(0),
        true_areas=true.areas_in(1)[0, 0],
        counts=(drawn.pieces.mean(0), true.pieces[0]),
    )


def report_on(
    scores: Sequence[ImageScores],
    classes: np.ndarray,
    num_images: int,
    note: str = "",
    units: Sequence[int] | None = None,
) -> Report:
    """The scores may be of parts of the images. Those of one unit may share an error."""
    bias, bias_stderr, width = (
        dict(zip(classes.tolist(), figures.tolist(), strict=True))
        for figures in (*_bias(scores, units or range(len(scores))), _widths(scores))
    )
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
        bias=bias,
        bias_stderr=bias_stderr,
        width=width,
        num_unlike=sum(score.unlikeness > UNLIKE for score in scores),
    )


def missed_totals(scores: Sequence[ImageScores], classes: np.ndarray) -> tuple[int, ...]:
    """The classes whose true total area is far from that of every joint draw, the worst first."""
    drawn = sum(score.areas * score.factors for score in scores)
    true = np.sum([score.true_areas for score in scores], 0)
    errors = abs(np.mean(drawn, 0) - true)
    is_outside = (true < np.min(drawn, 0)) | (true > np.max(drawn, 0))
    far = -ndtri(_FALSE_ALARMS / 2 / (len(classes) - 1))
    is_far = errors > np.maximum(far * np.std(drawn, 0), _SMALL_BIAS * true)
    order = np.argsort(-errors / true.clip(1))
    return tuple(classes[order][(is_outside & is_far & (true > 0))[order]].tolist())


def covered_areas(drawn: Tallies, true: Tallies, cuts: int = _CUTS) -> np.ndarray:
    """For each area that is tested, the chance that its interval holds the truth."""
    return _covered_areas(_shares(drawn, cuts), _shares(true, cuts)[0])


def _bias(scores: Sequence[ImageScores], units: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """(L,) and its standard error, as of a ratio estimator."""
    places = np.unique(units, return_inverse=True)[1]
    count = places.max() + 1
    sums = np.zeros((count, 2, len(scores[0].true_areas)))
    np.add.at(sums, places, [(score.mean_areas, score.true_areas) for score in scores])
    drawn, true = sums.swapaxes(0, 1)
    total = np.where(true.any(0), true.sum(0), np.nan)
    ratio = drawn.sum(0) / total
    variance = ((drawn - ratio * true) ** 2).sum(0) * _ratio(count, count - 1)
    return ratio - 1, np.sqrt(variance) / total


def _widths(scores: Sequence[ImageScores]) -> np.ndarray:
    """(L,): the median over the images that show the class."""
    ends = [
        np.quantile(one.areas, [0.5 - LEVEL / 2, 0.5 + LEVEL / 2], 0, method="weibull")
        for one in scores
    ]
    true = np.ma.masked_equal([score.true_areas for score in scores], 0)
    return np.ma.median(np.ptp(ends, 1) / true, 0).filled(np.nan)


def _shares(tallies: Tallies, cuts: int) -> np.ndarray:
    """(image, window·label), of the pixels that count. One of two labels tells all."""
    areas = tallies.areas_in(cuts)
    sizes = areas[0].sum(1)
    shares = areas[:, sizes > 0] / sizes[sizes > 0, None]
    return (shares[..., 1:] if areas.shape[2] == 2 else shares).reshape(len(areas), -1)


def _covered_areas(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    is_tested = abs(drawn.mean(0) - 0.5) < 0.5 - _LEAST_SHARE
    return covered(drawn, true)[is_tested]


def covered(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The chance that the truth's rank among the draws is central, with ties broken at random."""
    lowest = (drawn < true).sum(0) / (len(drawn) + 1)
    highest = ((drawn <= true).sum(0) + 1) / (len(drawn) + 1)
    tail = (1 - LEVEL) / 2
    return (highest.clip(tail, 1 - tail) - lowest.clip(tail, 1 - tail)) / (highest - lowest)


def _fair_crps(drawn: np.ndarray, true: np.ndarray) -> np.ndarray:
    samples = torch.from_numpy(drawn)
    return energy_score(samples, torch.from_numpy(true), event_dim=0).numpy()


def _coverage(by_image: Sequence[np.ndarray]) -> Coverage:
    counts = np.array(list(map(len, by_image)))
    total = int(counts.sum())
    if not total:
        return Coverage(math.nan, math.nan, 0)
    hits = np.array([one.sum() for one in by_image])
    value = hits.sum() / total
    num_tested = int(np.count_nonzero(counts))
    between_images = ((hits - value * counts) ** 2).sum() / total**2
    between_images *= num_tested / max(num_tested - 1, 1)
    num_independent = max(total / _SHARING_AN_ERROR, num_tested)
    variance = max(between_images, LEVEL * (1 - LEVEL) / num_independent)
    return Coverage(float(value), math.sqrt(variance), total)


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
