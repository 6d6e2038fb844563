import numpy as np
import pytest
import scoringrules
import torch
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, decide, energy_score
from pyro_disco.dissimilarities import (
    Euclidean,
    FrameWithin,
    GaussianKernel,
    Hamming,
    Manhattan,
    MaxJointError,
    MeanJointError,
    Patches,
    Variogram,
)
from pyro_disco.scoring import decisions, pairs
from tests.oracles import naive_energy_score

WEIGHTS = np.array([[10, 0.1, 0], [1, 2, 3]])


def joints(a, b):
    return np.sqrt(((a - b) ** 2).sum(1))


def variogram(a):
    return np.abs(a.ravel()[:, None] - a.ravel()) ** 0.7


DEFINITIONS = {
    Euclidean(): lambda a, b: ((a - b) ** 2).sum() ** 0.5,
    Euclidean(0.3): lambda a, b: ((a - b) ** 2).sum() ** 0.15,
    Euclidean(1.5, WEIGHTS): lambda a, b: (WEIGHTS * (a - b) ** 2).sum() ** 0.75,
    Euclidean(2): lambda a, b: ((a - b) ** 2).sum(),
    Manhattan(): lambda a, b: np.abs(a - b).sum(),
    GaussianKernel(2): lambda a, b: 1 - np.exp(-((a - b) ** 2).sum() / 8),
    Variogram(0.7): lambda a, b: ((variogram(a) - variogram(b)) ** 2).sum(),
    MeanJointError(): lambda a, b: joints(a, b).mean(),
    MaxJointError(): lambda a, b: joints(a, b).max(),
    FrameWithin(2.5): lambda a, b: -float(joints(a, b).max() <= 2.5),
    (lambda a, b: (a - b).relu().sum((-2, -1))): lambda a, b: np.maximum(a - b, 0).sum(),
}


@pytest.fixture(params=[False, True], ids=["one block", "many blocks"])
def _blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(pairs, "BLOCK_SIZE", 100)
        monkeypatch.setattr(decisions, "BLOCK_SIZE", 100)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("count", [3, 27])
@pytest.mark.parametrize("loss", DEFINITIONS, ids=lambda loss: type(loss).__name__)
def test_scores_and_decisions_follow_the_definitions(loss, count):
    samples, target, naive = (
        torch.randn(count, 2, 2, 3).double(),
        torch.randn(2, 2, 3).double(),
        DEFINITIONS[loss],
    )
    scores = energy_score(samples, target, event_dim=2, dissimilarity=loss, gamma=0.3)
    for datum, choice in enumerate(decide(samples, event_dim=2, dissimilarity=loss).numpy()):
        draws = samples[:, datum].numpy()
        assert_allclose(
            scores[datum], naive_energy_score(draws, target[datum].numpy(), naive, 0.3), rtol=1e-6
        )
        assert_allclose(
            sum(naive(choice, b) for b in draws),
            min(sum(naive(a, b) for b in draws) for a in draws),
        )


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize(("beta", "size"), [(0.5, 3), (1, 1), (1, 3), (1.5, 1), (2, 3)])
def test_gradients_agree_with_finite_differences(beta, size):
    inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True)
        for shape in ((12, 2, size), (2, size))
    ]
    assert torch.autograd.gradcheck(
        lambda *both: energy_score(*both, event_dim=1, dissimilarity=Euclidean(beta)),
        inputs,
        fast_mode=True,
    )


@pytest.mark.parametrize("beta", [0.2, 1])
def test_tight_distant_clusters_and_ties_keep_their_digits(beta):
    samples = 0.01 * torch.randn(40, 3, 5) + 100 * (torch.arange(40) % 2)[:, None, None]
    samples[:4] = samples[4:8]
    results = []
    for values in (samples.clone().requires_grad_(), samples.double().requires_grad_()):
        scores = energy_score(
            values, torch.zeros_like(values[0]), event_dim=1, dissimilarity=Euclidean(beta)
        )
        results.append((scores.detach(), *torch.autograd.grad(scores.sum(), values)))
    assert_allclose(results[0][0], results[1][0], rtol=1e-4)
    assert_allclose(results[0][1], results[1][1], atol=0.01 * results[1][1].abs().max())


def test_scores_agree_with_the_fair_estimators_of_scoringrules():
    samples, target = torch.randn(30, 6, 4).double(), torch.randn(6, 4).double()
    theirs = target.numpy(), samples.transpose(0, 1).numpy()
    options = {"estimator": "fair"}
    crps = scoringrules.crps_ensemble(*theirs, m_axis=1, **options)
    assert_allclose(energy_score(samples, target, event_dim=0), crps)
    for loss, expected in {
        Euclidean(): scoringrules.es_ensemble(*theirs, **options),
        Manhattan(): crps.sum(1),
        Variogram(0.5): scoringrules.vs_ensemble(*theirs, p=0.5, **options),
        GaussianKernel(1): scoringrules.gksmv_ensemble(*theirs, **options),
    }.items():
        assert_allclose(
            energy_score(samples, target, event_dim=1, dissimilarity=loss),
            expected,
            err_msg=str(loss),
        )


def test_the_variogram_sees_correlations_that_the_energy_score_hardly_does():
    def correlated(*shape):
        return 0.8**0.5 * torch.randn(*shape, 1) + 0.2**0.5 * torch.randn(*shape, 5)

    target, right, wrong = correlated(1000), correlated(8, 1000), torch.randn(8, 1000, 5)
    energy, vario = (
        energy_score(wrong, target, event_dim=1, dissimilarity=loss).mean()
        / energy_score(right, target, event_dim=1, dissimilarity=loss).mean()
        for loss in (Euclidean(), Variogram())
    )
    assert energy < 1.15 < 1.8 < vario


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("prior", (20.750, 44.781, 91.190)),
        ("prior_refined", (19.726, 44.708, 88.148)),
        ("feedback", (15.973, 36.098, 97.334)),
    ],
)
def test_pose_metrics_give_the_published_rows(data_folder, name, published):
    poses = np.load(data_folder / "poses" / "nyu_test.npz")
    mean, worst, within = (
        energy_score(
            poses[name][None], poses["joints"], event_dim=2, dissimilarity=loss, gamma=0
        ).mean()
        for loss in (MeanJointError(), MaxJointError(), FrameWithin(80))
    )
    assert_allclose([mean, worst, -100 * within], published, atol=1e-3)


def test_meu_on_a_fields_draws_finds_the_clear_labelling():
    truth = torch.randint(4, (3, 3))
    draws = FactorGraph.grid(
        logits=4.0 * torch.eye(4)[truth], pair_energies={(0, 1): torch.zeros(4, 4)}
    ).sample((50,))
    assert torch.equal(decide(draws, event_dim=2, dissimilarity=Hamming()), truth)


@pytest.mark.parametrize("count", [2, 30])
def test_an_empty_batch_gives_an_empty_result(count):
    assert energy_score(torch.zeros(count, 0, 3), torch.zeros(0, 3), event_dim=1).shape == (0,)
    assert decide(torch.zeros(count, 0, 3), event_dim=1).shape == (0, 3)


@pytest.mark.parametrize(
    ("loss", "event_dim", "message"),
    [
        (
            lambda: Euclidean(weights=[1, 2]),
            1,
            r"weights has shape \(2,\), but one outcome has \(3,\)",
        ),
        (lambda: Euclidean(weights=[1, 1, 1]), 0, "check event_dim"),
        (lambda: Euclidean(weights=[1, -1, 1]), 1, "not negative"),
        (Variogram, 0, "only one. Raise event_dim"),
        (MeanJointError, 1, r"shape \(joints, coordinates\)"),
        (lambda: GaussianKernel(0), 1, "bandwidth must be a positive"),
    ],
)
def test_misused_losses_are_refused(loss, event_dim, message):
    with pytest.raises(ValueError, match=message):
        energy_score(
            torch.zeros(4, 3, 3), torch.zeros(3, 3), event_dim=event_dim, dissimilarity=loss()
        )


def test_patches_match_a_loop_and_take_short_axes_whole():
    a, b = torch.randn(2, 7, 2, 5, 4)
    places = [(row, column) for row in range(3) for column in range(2)]
    norms = [
        (a - b)[..., row : row + 3, column : column + 3].flatten(1).norm(dim=1)
        for row, column in places
    ]
    torch.testing.assert_close(Patches(3)(a, b, 3), torch.stack(norms).mean(0))
    torch.testing.assert_close(Patches()(a, b, 0), (a - b).abs())


def test_patches_feel_dependence_far_more_than_the_whole_image_does():
    """Smooth images against white noise, with the same marginals."""

    def smooth(*batch):
        return 5 * torch.nn.functional.avg_pool2d(torch.randn(*batch, 20, 20), 5, 1)

    truth, right, white = smooth(300), smooth(8, 300), torch.randn(8, 300, 16, 16)
    excess = []
    for loss in (Euclidean(), Patches()):
        scores = [
            energy_score(draws, truth, event_dim=2, dissimilarity=loss).mean()
            for draws in (right, white)
        ]
        excess.append(scores[1] / scores[0] - 1)
    assert excess[1] > 3 * abs(excess[0])
