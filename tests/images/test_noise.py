import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr
from scipy.stats import norm

from pyro_disco.images.compiled.draws import waiting_times
from pyro_disco.images.draws.calibration import USUAL_NOISE, HeldOut, calibrate
from pyro_disco.images.draws.noise import BLURS, SmoothNoise, white_size
from tests.oracles import assert_counts_follow
from tests.segmentation.toys import smooth


def only(blur):
    return SmoothNoise(tuple(float(scale == blur) for scale in BLURS))


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (3, 4, 5)])
def test_every_pixel_of_a_field_has_variance_one(shape):
    responses = USUAL_NOISE.fields(np.eye(white_size(shape), dtype=np.float32), shape)
    assert_allclose((responses**2).sum(0), 1, rtol=1e-5)


@pytest.mark.parametrize("blur", [1, 4, 16])
def test_a_blur_has_the_correlations_of_a_gaussian_filter_at_every_place(blur):
    shape = (1, 120)
    responses = only(blur).fields(np.eye(white_size(shape), dtype=np.float32), shape)
    distances = np.subtract.outer(np.arange(120), np.arange(120))
    assert_allclose(responses.T @ responses, np.exp(-(distances**2) / (4 * blur**2)), atol=0.04)


def test_waiting_times_are_right_far_into_both_tails():
    values = np.linspace(-5.9, 5.9, 1001, dtype=np.float32)[None]
    assert_allclose(waiting_times(values), -norm.logcdf(values.astype(float)), rtol=1e-3)


@pytest.mark.parametrize("num_labels", [2, 4])
def test_the_draws_have_the_marginals_and_never_an_impossible_label(num_labels):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.3] * num_labels, (3, 4))
    probabilities[0, :2] = np.eye(num_labels)[:2]
    draws = np.stack(list(USUAL_NOISE.draws(probabilities, 5000, rng)))
    assert_counts_follow(np.eye(num_labels)[draws].sum(0), 5000, probabilities)


@pytest.mark.full_training
@pytest.mark.parametrize("blur", [0, 4])
def test_fitting_finds_how_far_errors_reach(blur):
    rng = np.random.default_rng(0)
    evidence = smooth(rng, (24, 32, 32), 4)
    truths = (evidence + smooth(rng, evidence.shape, blur) > 0).astype(np.int16)
    probabilities = np.stack([ndtr(-evidence), ndtr(evidence)], -1)
    noise, report = calibrate(list(map(HeldOut, probabilities, truths)), np.arange(2), 24, rng)
    near = [
        share
        for share, scale in zip(noise.shares, BLURS, strict=True)
        if blur / 2 <= scale <= 2 * blur
    ]
    assert sum(near) > 0.6
    assert report.coverage.value == pytest.approx(0.9, abs=0.06)
    assert report.edges == pytest.approx(1, abs=0.15)
