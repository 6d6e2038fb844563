from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr, softmax
from scipy.stats import gumbel_r, logistic

from pyro_disco.images.compiled.draws import GUMBEL, LOGISTIC
from pyro_disco.images.draws.calibration import calibrate
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.noise import BLURS, SmoothNoise
from pyro_disco.images.draws.noise_fit import USUAL_NOISE, with_right_widths
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.measures.scores import score_image
from tests.oracles import assert_counts_follow
from tests.segmentation.toys import smooth


def only(blur):
    return SmoothNoise(tuple(float(scale == blur) for scale in BLURS))


def draw(noise, probabilities, count, offsets=0):
    offsets = np.zeros((count, probabilities.shape[-1])) + offsets
    return np.stack(list(Drawing(noise).draws(probabilities, offsets, np.random.default_rng(0))))


@pytest.mark.parametrize(
    ("blur", "shape"), [(1, (1, 60)), (4, (60, 1)), (16, (1, 120)), (2, (4, 5, 6))]
)
def test_a_blur_has_the_correlations_of_a_gaussian_filter_at_every_place(blur, shape):
    """The signs of two normals of correlation r have the correlation 2 arcsin(r) / pi."""
    signs = 2.0 * draw(only(blur), np.full((*shape, 2), 0.5), 20_000).reshape(20_000, -1) - 1
    found = np.sin(np.pi / 2 * signs.T @ signs / len(signs))
    places = np.indices(shape).reshape(len(shape), -1)
    squares = ((places[:, None] - places[:, :, None]) ** 2).sum(0)
    assert_allclose(found, np.exp(-squares / (4 * blur**2)), atol=0.06)


@pytest.mark.parametrize("num_labels", [2, 4])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 2)])
def test_the_draws_have_the_shifted_marginals_and_never_an_impossible_label(num_labels, shape):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.3] * num_labels, shape)
    probabilities.reshape(-1, num_labels)[:2] = np.eye(num_labels)[:2]
    offsets = rng.normal(size=num_labels)
    draws = draw(USUAL_NOISE, probabilities, 5000, offsets)
    expected = probabilities * softmax(offsets)
    expected /= expected.sum(-1, keepdims=True)
    assert_counts_follow(np.eye(num_labels)[draws].sum(0), 5000, expected)


@pytest.mark.parametrize("probabilities", [(0.999, 0.001), (0.001, 0.999), (0.5, 0.001, 0.499)])
def test_a_rare_label_comes_as_often_as_it_should(probabilities):
    draws = draw(only(0), np.broadcast_to(probabilities, (100, 100, len(probabilities))), 400)
    assert_allclose(np.bincount(draws.ravel()) / draws.size, probabilities, rtol=0.05)


@pytest.mark.parametrize(("curve", "law"), [(GUMBEL, gumbel_r), (LOGISTIC, logistic)])
def test_the_polynomials_turn_normals_into_their_noise(curve, law):
    normals = np.linspace(-5, 5, 101)
    assert_allclose(np.polyval(curve, normals / 6), law.ppf(ndtr(normals)), atol=1e-3)


def test_thick_slices_are_as_far_apart_in_the_noise_as_in_space():
    noise = SmoothNoise(only(4).shares, aspect=(4, 1))
    signs = 2.0 * draw(noise, np.full((6, 1, 1, 2), 0.5), 20_000).reshape(20_000, -1) - 1
    found = np.sin(np.pi / 2 * signs.T @ signs / len(signs))
    assert_allclose(found[0], np.exp(-(np.arange(6) ** 2) / 4), atol=0.06)


def test_each_object_can_have_noise_of_its_own():
    chances = np.zeros((5, 12))
    chances[1:4, 1:4] = chances[1:4, 7:11] = 0.5
    noise = SmoothNoise(only(0).shares, of_objects=1)
    draws = draw(noise, np.stack([1 - chances, chances], -1), 2000)
    left, right = draws[..., :6].sum((1, 2)), draws[..., 6:].sum((1, 2))
    assert (set(left), set(right)) == ({0, 9}, {0, 12})
    assert abs(np.corrcoef(left, right)[0, 1]) < 0.1


@pytest.mark.parametrize("start", [0.05, 0.7])
def test_widths_are_mended_on_all_the_held_out_images(start):
    def noise_of(whole):
        return SmoothNoise((1 - whole, *[0] * 6, whole))

    chances = np.full((32, 32, 2), 0.5)
    draws = draw(noise_of(start), chances, 39 * 200).reshape(200, 39, 32, 32)
    truths = draw(noise_of(0.15), chances, 8000)[-200:]
    scores = list(map(partial(score_image, chances), truths, draws))
    mended = with_right_widths(noise_of(start), scores)
    assert abs(np.log(mended.shares[-1] / 0.15)) < abs(np.log(start / 0.15)) / 2
    assert sum(mended.shares) == pytest.approx(1)


@pytest.mark.full_training
@pytest.mark.parametrize("blur", [0, 4])
def test_fitting_finds_how_far_errors_reach(blur):
    rng = np.random.default_rng(0)
    evidence = smooth(rng, (24, 32, 32), 4)
    truths = (evidence + smooth(rng, evidence.shape, blur) > 0).astype(np.int16)
    probabilities = np.stack([ndtr(-evidence), ndtr(evidence)], -1)
    cases = list(map(HeldOut, probabilities, truths))
    noise, report, *_ = calibrate(cases, Units(list(range(24)), 24), np.arange(2), rng)
    near = [
        share
        for share, scale in zip(noise.shares, BLURS, strict=True)
        if blur / 2 <= scale <= 2 * blur
    ]
    assert sum(near) > 0.6
    assert report.coverage.value == pytest.approx(0.9, abs=0.06)
    assert report.edges == pytest.approx(1, abs=0.15)
