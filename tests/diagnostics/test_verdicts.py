import arviz
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco import diagnose, find_modes, to_arviz
from pyro_disco.mcmc.label_statistics import indicator_statistics
from tests.diagnostics.cases import (
    BAD_RUNS,
    GOOD_RUNS,
    MIXTURES,
    autoregressive,
    label_images,
    sticky_labels,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", [*BAD_RUNS, *GOOD_RUNS])
def test_the_verdict_is_right(name, rng):
    verdict = diagnose((BAD_RUNS | GOOD_RUNS)[name](rng))
    assert verdict.converged == (name in GOOD_RUNS)
    assert verdict.findings[-1].startswith("Next: ") != verdict.usable
    assert verdict.converged or not verdict.usable
    assert verdict.findings[0] in verdict._repr_html_()


@pytest.mark.parametrize(("num_draws", "stay"), [(200, 0), (200, 0.9), (129, 0.98), (21, 0.5)])
def test_each_indicator_has_the_statistics_of_arviz(rng, num_draws, stay):
    labels = sticky_labels(rng, 3, 3, stay)[:, :num_draws].reshape(4, num_draws, 9)
    found = indicator_statistics(labels)
    columns = [
        1.0 * (labels[..., v] == label)
        for v, label in zip(found.variables, found.labels, strict=True)
    ]
    assert len(columns) > 15
    with np.errstate(divide="ignore"):
        assert_allclose(found.r_hat, [arviz.rhat(column, method="split") for column in columns])
    assert_allclose(found.ess, [arviz.ess(column, method="mean") for column in columns])


def test_continuous_sites_have_the_statistics_of_arviz(rng):
    draws = autoregressive(rng, 0.5, 1)[..., 0]
    verdict = diagnose({"x": draws})
    assert_allclose([verdict.r_hat, verdict.ess], [arviz.rhat(draws), arviz.ess(draws)])


def test_a_bad_patch_is_located(rng):
    labels = sticky_labels(rng, 20, 3)
    labels[0, :, 4:9, 11:16], labels[1:, :, 4:9, 11:16] = 0, 1
    verdict = diagnose({"y": labels})
    assert verdict.disagreement["y"].sum() == 25
    assert "y[4:9, 11:16]" in repr(verdict)


def test_the_burn_in_is_dated(rng):
    draws = rng.normal(size=(4, 200)) + 10 * (np.arange(200) < 30)
    assert 30 <= diagnose({"x": draws}).burn_in < 42
    assert diagnose({"x": draws[:, 30:]}).burn_in == 0


@pytest.mark.parametrize("name", ["chains on disjoint labels", "sticky, 100×100"])
def test_renaming_labels_changes_nothing(name, rng):
    labels = (BAD_RUNS | GOOD_RUNS)[name](rng)["y"][..., :12, :12]
    renamed = np.array([300, -4, 7, 0, 2, 255, 9, 1], np.int16)[labels]
    assert repr(diagnose({"y": renamed})) == repr(diagnose({"y": labels}))


def test_switched_labels_are_named(rng):
    labels = (rng.integers(3, size=(8, 8)) + np.arange(4).reshape(4, 1, 1, 1)).repeat(50, 1) % 3
    assert "under different names" in repr(diagnose({"y": labels}))


@pytest.mark.parametrize("read", [diagnose, find_modes, to_arviz])
@pytest.mark.parametrize("shape", [(1000, 3), (100, 200), (12, 3), (1000,), (200, 8, 8)])
def test_draws_that_may_lack_an_axis_of_chains_are_refused(read, shape):
    with pytest.raises(ValueError, match=r"group_by_chain.*num_chains="):
        read({"x": np.zeros(shape)})


@pytest.mark.parametrize("num_chains", [1, 4, 20])
def test_num_chains_settles_the_axes(num_chains, rng):
    chains = rng.normal(size=(num_chains, 50, 3))
    for draws in (chains, chains.reshape(-1, 3)):
        data = to_arviz({"x": draws}, num_chains=num_chains)
        assert np.array_equal(data.posterior["x"], chains)
        assert repr(diagnose({"x": draws}, num_chains=num_chains)) == repr(diagnose(data))
    with pytest.raises(ValueError, match="num_chains is 7"):
        diagnose({"x": chains}, num_chains=7)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("name", MIXTURES)
def test_modes_are_counted(name, count, rng):
    assert len(find_modes(MIXTURES[name](rng, count)).weights) == count


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.lognormal(0, 2, 5000),
        lambda rng: rng.standard_cauchy((5000, 2)),
        lambda rng: rng.poisson(2, 5000).astype(float),
        lambda rng: rng.normal(size=5000).round(1),
        lambda rng: rng.normal(size=(100, 1000)),
        lambda rng: np.ones((50, 3)),
    ],
)
def test_skew_tails_and_rounding_make_no_second_mode(make, rng):
    assert repr(find_modes(make(rng))) == "One mode."


def test_modes_hidden_in_a_narrow_direction_get_their_weights_and_centres(rng):
    is_second = rng.random(2000) < 0.3
    wide, narrow = 10 * rng.normal(size=2000), 0.1 * rng.normal(size=2000) + is_second
    modes = find_modes(np.stack([wide + narrow, wide - narrow], 1))
    assert_array_equal(modes.assignments, is_second)
    assert_allclose(modes.weights[1], is_second.mean())
    assert modes.reliable


def test_weights_are_reliable_only_if_the_chains_cross(rng):
    images = label_images(rng, 2)
    mixed = find_modes({"y": images.reshape(4, 150, 12, 12)})
    order = np.argsort(mixed.assignments.ravel(), kind="stable")
    stuck = find_modes({"y": images[order].reshape(4, 150, 12, 12), "x": rng.normal(size=(4, 150))})
    assert (mixed.reliable, stuck.reliable, stuck.site) == (True, False, "y")
    assert_array_equal(mixed.centers, stuck.centers)
    assert (images == mixed.centers[mixed.assignments.ravel()]).mean() == pytest.approx(
        0.8, abs=0.01
    )


def test_a_patch_that_seldom_flips_is_flagged(rng):
    labels = rng.integers(2, size=(4, 200, 30, 30))
    labels[:, :, 3:8, 3:8] = ((np.arange(200) + 35 * np.arange(4)[:, None]) // 70 % 2)[
        ..., None, None
    ]
    assert diagnose({"y": labels}).disagreement["y"].sum() == 25


def test_a_single_label_and_a_frozen_site_are_described(rng):
    verdict = diagnose({"k": rng.integers(2, size=(4, 200)), "z": np.zeros((4, 200), int)})
    assert "Cannot tell for 'z'" in repr(verdict)
    assert verdict.r_hat < 1.02


def test_resampling_makes_no_modes(rng):
    for draws in (
        rng.normal(size=400),
        rng.normal(size=(200, 3)),
        rng.integers(2, size=(200, 10, 10)),
    ):
        assert len(find_modes(rng.choice(draws, 1000)).weights) == 1
