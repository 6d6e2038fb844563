import arviz
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pyro_disco import Gibbs, SimulatedAnnealing, VectorizedMCMC, diagnose, to_arviz
from pyro_disco.mcmc.label_statistics import label_statistics
from tests.graphs import field_model, ising, run_mcmc


def sample(graph, num_samples=200, warmup_steps=50, kernel=Gibbs, num_chains=4, **options):
    return run_mcmc(
        kernel(field_model),
        graph,
        num_samples=num_samples,
        warmup_steps=warmup_steps,
        num_chains=num_chains,
        **options,
    )


def test_to_arviz_keeps_labels_and_their_energies():
    graph = ising(5, 0.2, 0.1)
    data = to_arviz(sample(graph, 30, 10))
    assert data.posterior["y"].shape == (4, 30, 5, 5)
    assert_allclose(
        data.sample_stats["energy"], graph.energy(data.posterior["y"].to_numpy()), atol=1e-3
    )
    assert_allclose(data.warmup_sample_stats["temperature"][0], np.geomspace(20, 1, 11)[1:])


def test_a_hot_model_converges_to_one_mode():
    mcmc = sample(ising(12, 0.15, 0.2))
    verdict = diagnose(mcmc)
    assert verdict.converged
    assert verdict.num_modes == 1
    assert 25 < verdict.burn_in < 70
    assert repr(verdict).startswith("Usable")
    assert repr(diagnose(to_arviz(mcmc))) == repr(verdict)


def test_a_cold_model_with_chains_in_both_phases_is_flagged():
    kernel = Gibbs(field_model, cluster_moves=False)
    options = {"num_samples": 400, "num_chains": 8, "runner": VectorizedMCMC}
    verdict = diagnose(run_mcmc(kernel, ising(8, 0.9), **options))
    assert not verdict.converged
    assert verdict.num_modes == 2


def test_chains_stuck_on_different_labels_are_flagged():
    verdict = diagnose({"y": np.arange(4).reshape(4, 1, 1).repeat(50, 1).repeat(30, 2)})
    assert (verdict.converged, verdict.r_hat, verdict.num_modes) == (False, np.inf, 4)


def test_label_statistics_match_arviz_on_indicators():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(4, 50, 6)).repeat(4, 1)
    r_hat, ess = label_statistics(labels)
    for v in range(6):
        columns = [(labels[..., v] == label).astype(float) for label in range(3)]
        assert_allclose(r_hat[v], max(arviz.rhat(column, method="split") for column in columns))
        assert_allclose(
            ess[v], min(arviz.ess(column, method="mean") for column in columns), rtol=0.02
        )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sample(ising(3, 0.1), num_chains=1), "one chain"),
        (lambda: sample(ising(3, 0.1), num_samples=5), "too few"),
        (lambda: to_arviz(sample(ising(3, 0.1), 30, kernel=SimulatedAnnealing)), "no posterior"),
        (lambda: {"y": np.zeros((4, 100, 3), int)}, "frozen"),
    ],
)
def test_draws_that_cannot_tell_say_so(make, reason):
    verdict = diagnose(make())
    assert not verdict.converged
    assert repr(verdict).startswith("Cannot tell")
    assert reason in repr(verdict)


def test_rounding_in_tied_energies_is_no_disagreement():
    verdict = diagnose(sample(ising(3, 0.35, -1.15), 800, runner=VectorizedMCMC))
    assert verdict.converged
    assert verdict.r_hat < 1.02
