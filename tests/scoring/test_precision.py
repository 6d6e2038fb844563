"""Scores and decisions at any shift, scale and type, against the definitions in float64."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import decide, energy_score
from pyro_disco.dissimilarities import (
    Dissimilarity,
    Euclidean,
    FrameWithin,
    GaussianKernel,
    Hamming,
    Manhattan,
    Variogram,
)
from tests.accelerator import pretend_accelerator
from tests.oracles import naive_energy_score
from tests.scoring.test_dissimilarities import DEFINITIONS

LOSSES = DEFINITIONS | {Hamming(): lambda a, b: float((a != b).sum())}
BUILT_IN = [loss for loss in LOSSES if isinstance(loss, Dissimilarity)]
NOW = 1_700_000_000
FORMS = {
    "list": lambda values: values.tolist(),
    "float64": lambda values: values,
    "int64": lambda values: values.astype(np.int64),
    "uint32": lambda values: values.astype(np.uint32),
    "tensor": torch.from_numpy,
}
seeds = st.integers(0, 10**6)
counts = st.sampled_from([3, 9, 26])


def name_of(loss):
    return type(loss).__name__


def poses(seed, count):
    """Small whole numbers, which every float type holds exactly."""
    values = np.random.default_rng(seed).integers(-2, 3, (count + 1, 2, 3)).astype(float)
    return values[1:], values[0]


def assert_is_best(choice, samples, loss):
    sums = [sum(LOSSES[loss](candidate, other) for other in samples) for candidate in samples]
    chosen_sum = sum(LOSSES[loss](choice, other) for other in samples)
    assert chosen_sum == pytest.approx(min(sums), rel=1e-3)


def at_scale(loss, scale):
    """The loss for scaled data, and the power of the scale in its values."""
    if isinstance(loss, GaussianKernel):
        return GaussianKernel(loss.bandwidth * scale), 0
    if isinstance(loss, FrameWithin):
        return FrameWithin(loss.distance * scale), 0
    if isinstance(loss, Euclidean) and loss.weights is not None:
        return dataclasses.replace(loss, weights=np.array(loss.weights) / scale**2), 0
    if isinstance(loss, Variogram):
        return loss, 2 * loss.p
    return loss, 0 if isinstance(loss, Hamming) else getattr(loss, "beta", 1)


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
@settings(max_examples=10)
@given(seeds, counts, st.sampled_from(list(FORMS)), st.sampled_from(list(FORMS)))
def test_a_shift_changes_nothing(loss, seed, count, form, target_form):
    if form == "uint32" and loss not in BUILT_IN:
        form = "int64"  # a function gets the samples as they are
    samples, target = poses(seed, count)
    shifted = FORMS[form](samples + NOW)
    truth = FORMS[form if target_form == "uint32" else target_form](target + NOW)
    score = energy_score(shifted, truth, event_dim=2, dissimilarity=loss)
    assert_allclose(score, naive_energy_score(samples, target, LOSSES[loss], 0.5), atol=1e-4)
    choice = decide(shifted, event_dim=2, dissimilarity=loss).double().numpy()
    assert_is_best(choice - NOW, samples, loss)


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
@settings(max_examples=10)
@given(seeds, counts, st.sampled_from([-83, -40, 40, 63, 100]), st.booleans())
def test_a_scale_comes_out_as_its_power(loss, seed, count, exponent, is_double):
    dtype = torch.float64 if is_double else torch.float32
    scale = 2.0 ** (5 * exponent if is_double else exponent)
    samples, target = poses(seed, count)
    scaled_loss, power = at_scale(loss, scale)
    options = {"event_dim": 2, "dissimilarity": scaled_loss}
    scaled = torch.tensor(samples * scale, dtype=dtype)
    truth = torch.tensor(target * scale, dtype=dtype)
    assert_is_best(decide(scaled, **options).double().numpy() / scale, samples, loss)
    if not is_double and power * exponent > 125:
        with pytest.raises(ValueError, match=r"overflows torch\.float32"):
            energy_score(scaled, truth, **options)
    elif is_double or power * exponent > -120:
        score = float(energy_score(scaled, truth, **options)) / scale**power
        assert_allclose(score, naive_energy_score(samples, target, LOSSES[loss], 0.5), atol=1e-3)


@pytest.mark.parametrize("loss", BUILT_IN, ids=name_of)
@settings(max_examples=6)
@given(seeds, counts, st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
def test_neither_the_type_nor_autocast_changes_anything(loss, seed, count, dtype):
    samples, target = poses(seed, count)
    draws = torch.tensor(samples, dtype=dtype)
    truth = torch.tensor(target, dtype=dtype)
    with torch.autocast("cpu"):
        score = energy_score(draws, truth, event_dim=2, dissimilarity=loss)
        choice = decide(draws, event_dim=2, dissimilarity=loss)
    assert score.dtype == torch.float32
    assert choice.dtype == dtype
    assert_allclose(score, naive_energy_score(samples, target, LOSSES[loss], 0.5), atol=1e-3)
    assert_is_best(choice.double().numpy(), samples, loss)


@pytest.mark.parametrize("loss", BUILT_IN, ids=name_of)
@pytest.mark.parametrize(("dtype", "shift"), [(torch.uint8, 2), (torch.int64, NOW)])
def test_dissimilarities_subtract_integers_exactly(loss, dtype, shift):
    samples, target = poses(0, 1)
    a = torch.tensor(samples[0] + shift).to(dtype)
    b = torch.tensor(target + shift).to(dtype)
    assert_allclose(loss(a, b, 2), LOSSES[loss](samples[0], target), rtol=1e-5)


@pytest.mark.parametrize("loss", [Euclidean(), lambda a, b: ((a - b) @ torch.eye(3)).norm(dim=-1)])
def test_autocast_changes_no_decision(loss):
    samples = torch.randn(40, 300, 3)
    expected = decide(samples, event_dim=1, dissimilarity=loss)
    with torch.autocast("cpu"):
        assert torch.equal(decide(samples, event_dim=1, dissimilarity=loss), expected)


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("scale", [1e19, 1e-25])
def test_the_gradient_is_the_same_at_any_scale(count, scale):
    def gradient(samples):
        score = energy_score(samples.requires_grad_(), torch.zeros(3), event_dim=1)
        return torch.autograd.grad(score, samples)[0]

    samples = torch.randn(count, 3)
    assert_allclose(gradient(samples * scale), gradient(samples.double()), atol=1e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_traced_and_mapped_distances_hold_at_any_scale():
    def length(vectors):
        return Euclidean()(vectors, torch.zeros(2), 1)

    traced = torch.jit.trace(length, torch.ones(3, 2))
    scales = torch.tensor([1e-25, 1, 1e19])
    for function in (traced, torch.vmap(length)):
        assert_allclose(function(scales[:, None] * torch.tensor([3, 4])), 5 * scales, rtol=1e-6)


@pytest.mark.parametrize("target", [NOW + 30, NOW + 30.0, np.float64(NOW + 30)])
def test_a_target_keeps_its_digits_beside_float32_samples(target):
    samples = torch.full((2,), float(NOW))
    assert energy_score(samples, target, event_dim=0) == 30
    with pretend_accelerator() as device:
        score = energy_score(samples.to(device), target, event_dim=0)
        assert score.device == device
        assert score.cpu() == 30


def test_python_numbers_give_the_default_type_where_it_holds_them():
    assert energy_score([0.1, 0.7], 0.9, event_dim=0).dtype == torch.float32
    assert decide([0.1, 0.2, 0.7], event_dim=0).dtype == torch.float32
    assert energy_score([0.0, 2e200], 3e200, event_dim=0).item() == pytest.approx(1e200)
    assert decide([NOW, NOW + 1, NOW + 5], event_dim=0, method="mean").item() == NOW + 2
    assert energy_score(torch.full((2,), 0.1), 0.1, event_dim=0, dissimilarity=Hamming()) == 0


def test_what_has_no_right_answer_is_refused():
    with pytest.raises(ValueError, match="Subtract a common offset"):
        energy_score([2**60, 2**60 + 20], 2**60 + 30, event_dim=0, dissimilarity=Manhattan())
    with pytest.raises(ValueError, match="summed dissimilarity is NaN"):
        decide([0.0, 1.0], event_dim=0, dissimilarity=lambda a, b: (a - b).sqrt() * torch.nan)


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
@pytest.mark.parametrize("count", [3, 30])
def test_an_empty_batch_gives_an_empty_result(loss, count):
    samples = torch.zeros(count, 4, 0, 2, 3, requires_grad=True)
    options = {"event_dim": 2, "dissimilarity": loss}
    assert energy_score(samples, np.zeros((4, 0, 2, 3), int), **options).shape == (4, 0)
    for method in ("meu", "mean", "random"):
        assert decide(samples, method=method, **options).shape == (4, 0, 2, 3)
