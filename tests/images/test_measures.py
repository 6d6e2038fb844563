import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage
from sklearn.metrics import accuracy_score, brier_score_loss, jaccard_score

from pyro_disco.images.measures.measurement import Measurement
from pyro_disco.images.measures.quantities import enough_draws
from pyro_disco.images.measures.scores import report_on, score_image
from pyro_disco.images.measures.tallies import tallies_of


@given(st.integers(0, 10**6), st.sampled_from([(1, 1), (1, 9), (8, 12), (4, 4, 8)]))
def test_tallies_match_scipy_and_a_naive_count(seed, shape):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, shape, p=[0.6, 0.3, 0.1])
    counts = rng.random(shape) < 0.9
    tallies = tallies_of([labels], counts, 3, cuts=4)
    assert tallies.pieces[0].tolist() == [
        ndimage.label((labels == n) & counts)[1] for n in range(3)
    ]
    assert_array_equal(tallies.areas_in(1)[0, 0], np.bincount(labels[counts], minlength=3))
    known = np.where(counts, labels, np.nan)
    assert tallies.edges[0] == sum(
        (abs(np.diff(known, axis=a)) > 0).sum() for a in range(len(shape))
    )
    corner = tuple(slice((size + 1) // 2) for size in shape)
    expected = np.bincount(labels[corner][counts[corner]], minlength=3)
    assert_array_equal(tallies.areas_in(2)[0, 0], expected)


def test_the_marginals_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1, 1], (2, 8, 8))
    truths = rng.integers(-1, 3, (2, 8, 8))
    findings = map(score_image, probabilities, truths, rng.integers(3, size=(2, 39, 8, 8)))
    report = report_on(list(findings), np.array([5, 6, 9]), 2)
    chances = probabilities[truths >= 0]
    labels = truths[truths >= 0]
    assert report.accuracy == pytest.approx(accuracy_score(labels, chances.argmax(1)))
    ious = jaccard_score(labels, chances.argmax(1), average=None)
    assert report.iou == pytest.approx(dict(zip([5, 6, 9], ious, strict=True)))
    assert report.brier == pytest.approx(brier_score_loss(labels, chances, scale_by_half=False))
    assert "2 held-out images: too few to know" in repr(report)


@pytest.mark.parametrize("are_honest", [True, False])
def test_coverage_is_nominal_for_honest_draws_and_flagged_for_others(are_honest):
    """The truth's share varies between images, and dishonest draws ignore that."""
    rng = np.random.default_rng(0)

    def labels(count, spread):
        return (rng.random((count, 32, 32)) < rng.normal(0.5, spread, (count, 1, 1))).astype(int)

    even = np.full((32, 32, 2), 0.5)
    findings = [score_image(even, truth, labels(39, 0.2 * are_honest)) for truth in labels(80, 0.2)]
    report = report_on(findings, np.arange(2), 80)
    if are_honest:
        assert abs(report.coverage.value - 0.9) < 2.5 * report.coverage.stderr < 0.09
        assert not report.doubt()
    else:
        assert report.image_coverage.value < 0.25
        assert "too narrow" in report.doubt()


@pytest.mark.parametrize(("level", "count"), [(0.9, 19), (0.9, 50), (0.5, 7), (0.99, None)])
def test_an_interval_holds_one_more_draw_at_least_as_often_as_its_level(level, count):
    count = enough_draws(count, level)
    ranks = np.arange(count + 1)
    others = np.stack([np.delete(ranks, rank) for rank in ranks])
    measured = Measurement.of(others, 1, level)
    cover = np.mean((measured.low <= ranks) & (ranks <= measured.high))
    assert level - 1e-9 <= cover < level + 2 / (count + 1)
