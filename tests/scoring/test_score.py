import math

import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco import decide, energy_score
from pyro_disco.dissimilarities import Euclidean, Hamming
from tests.oracles import naive_energy_score


@pytest.mark.parametrize("event_shape", [(), (1,), (3,), (2, 3)])
@pytest.mark.parametrize("num_samples", [2, 3, 8, 40])
@pytest.mark.parametrize(("beta", "gamma"), [(1, 0.5), (0.5, 0.25), (2, 0.5), (1.5, 0)])
def test_score_equals_a_naive_double_loop(event_shape, num_samples, beta, gamma):
    samples, target = (
        torch.randn(num_samples, 4, *event_shape).double(),
        torch.randn(4, *event_shape).double(),
    )
    expected = [
        naive_energy_score(
            samples[:, n].numpy(),
            target[n].numpy(),
            lambda a, b: ((a - b) ** 2).sum() ** (beta / 2),
            gamma,
        )
        for n in range(4)
    ]
    scores = energy_score(
        samples, target, event_dim=len(event_shape), dissimilarity=Euclidean(beta), gamma=gamma
    )
    assert_allclose(scores, expected, atol=1e-9)


def test_score_is_unbiased_with_two_samples():
    """The CRPS of a standard normal at 0 is (√2 − 1)/√π."""
    scores = energy_score(torch.randn(2, 200_000), torch.zeros(200_000), event_dim=0)
    assert abs(
        scores.mean() - (math.sqrt(2) - 1) / math.sqrt(math.pi)
    ) < 4 * scores.std() / math.sqrt(len(scores))


@pytest.mark.parametrize("beta", [0.5, 1, 2])
@pytest.mark.parametrize("shape", [(4, 1), (4, 3), (40, 3)])
def test_tied_samples_have_finite_gradients(beta, shape):
    samples = torch.zeros(shape, requires_grad=True)
    energy_score(
        samples, torch.zeros(shape[1]), event_dim=1, dissimilarity=Euclidean(beta)
    ).backward()
    assert samples.grad.isfinite().all()


def test_an_offset_costs_no_accuracy():
    samples, target = 750 + 0.1 * torch.randn(50, 20, 5), 750 + 0.1 * torch.randn(20, 5)
    exact = energy_score(samples.double() - 750, target.double() - 750, event_dim=1)
    assert_allclose(energy_score(samples, target, event_dim=1), exact, rtol=1e-4)


def test_meu_picks_the_sample_with_the_least_summed_loss():
    samples = torch.randn(9, 5, 2)
    for datum, choice in zip(samples.unbind(1), decide(samples, event_dim=1), strict=True):
        assert torch.equal(
            choice, min(datum, key=lambda a, datum=datum: sum(math.dist(a, b) for b in datum))
        )


def test_decisions_on_labels_and_by_the_other_methods():
    labels = torch.tensor([[3, 7], [3, 12], [7, 12]])
    assert decide(labels, event_dim=1, dissimilarity=Hamming()).tolist() == [3, 12]
    assert decide(labels.float(), event_dim=0, method="mean").tolist() == pytest.approx(
        [13 / 3, 31 / 3]
    )
    chosen = decide(torch.arange(2.0)[:, None].expand(2, 1000), event_dim=0, method="random")
    assert abs(chosen.mean() - 0.5) < 4 * 0.5 / math.sqrt(1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: energy_score(torch.zeros(4, 5), torch.zeros(5, 1), event_dim=0),
            r"target has shape \(5, 1\)",
        ),
        (lambda: energy_score(torch.zeros(4), torch.zeros(()), event_dim=1), "lower event_dim"),
        (lambda: energy_score([0, torch.nan], 0.0, event_dim=0), "samples holds 1 NaN"),
        (lambda: energy_score([0.0, 1.0], torch.nan, event_dim=0), "target holds 1 NaN"),
        (lambda: energy_score([0.0], 0.0, event_dim=0), "at least 2 samples, or gamma=0"),
        (lambda: energy_score([0, 1, 2], 0, event_dim=0), "integer labels .* Use Hamming"),
        (lambda: decide([0, 1, 2], event_dim=0, method="mean"), "integer labels"),
        (
            lambda: decide(torch.zeros(3, 2), event_dim=1, dissimilarity=torch.sub),
            "reduce the last 1 axes",
        ),
        (lambda: Euclidean(beta=3), "beta must be above 0 and at most 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_whole_targets_of_continuous_draws_are_numbers():
    samples = 5 * torch.rand(10, 4)
    assert_allclose(
        energy_score(samples, [0, 1, 2, 3], event_dim=0),
        energy_score(samples, torch.arange(4.0), event_dim=0),
    )
