import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from pyro_disco import diagnose, plots
from tests.diagnostics.cases import gibbs
from tests.graphs import ising

RNG = np.random.default_rng(0)


@pytest.fixture
def ax():
    plt.switch_backend("agg")
    yield plt.subplots()[1]
    plt.close("all")


def test_burn_in_shows_the_energies_and_the_verdicts_sweep(ax):
    run = gibbs(ising(6, 0.3), 20)
    assert plots.plot_burn_in(run, ax=ax) is ax
    assert_array_equal(ax.lines[0].get_ydata(), run.diagnostics()["energy"]["chain 0"])
    assert ax.lines[-1].get_xdata()[0] == diagnose(run).burn_in


def test_maps_show_each_pixels_own_value(ax):
    labels = np.zeros((4, 40, 1, 3), int)
    labels[:, ::2, 0, 1] = labels[:2, :, 0, 2] = 1
    for plot, expected in {
        plots.plot_marginals: [0, 0.5, 0.5],
        plots.plot_entropy: [0, 1, 1],
        plots.plot_r_hat: [np.nan, 1, 2],
    }.items():
        assert_allclose(
            plot({"y": labels}, ax=ax).images[-1].get_array().filled(np.nan), [expected]
        )
    assert_allclose(plots.plot_marginals([[[0.2, 0.3, 0.5]]], 1, ax=ax).images[-1].get_array(), 0.3)


def test_the_gallery_shows_each_mode_and_its_caveat(ax):
    plots.plot_modes(gibbs(ising(6, 1.0), starts=[0, 1, 1, 1]), ax=ax)
    assert [image.get_array().mean() for image in ax.images] == [1, 0]
    assert "unreliable" in ax.get_title()


def test_ranks_are_flat_for_calibrated_draws_with_ties(ax):
    samples = RNG.poisson(1, (6, 20_000))
    heights = (
        plots.plot_pit(samples[1:], samples[0], num_bins=4, ax=ax).patches[0].get_data().values
    )
    assert_allclose(heights, 1, atol=0.05)


def test_coverage_of_narrow_draws_follows_the_normal_law(ax):
    levels, found = (
        plots.plot_coverage(0.5 * RNG.normal(size=(300, 4000)), RNG.normal(size=4000), ax=ax)
        .lines[0]
        .get_data()
    )
    assert_allclose(found[:46], 2 * norm.cdf(norm.ppf(0.5 + levels[:46] / 2) / 2) - 1, atol=0.03)


def test_reliability_counts_each_class_and_skips_unknown_labels(ax):
    line = plots.plot_reliability([[0.25, 0.75]] * 6, [1, 1, 1, 1, 0, -1], ax=ax).lines[0]
    assert_allclose(line.get_data(), [[0.25, 0.75], [0.2, 0.8]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.plot_burn_in({"x": np.zeros((2, 30))}), "no energies"),
        (lambda: plots.plot_entropy({"y": np.zeros((2, 30, 2, 4, 4), int)}), "one image's"),
        (lambda: plots.plot_marginals(np.full((4, 4, 2), 3.0)), "sum to 1"),
        (lambda: plots.plot_pit(np.zeros((5, 3)), np.zeros(5)), r"\(num_samples, \*target.shape\)"),
        (lambda: plots.plot_reliability([0.5, 0.5], [0, 255]), "dtf.encode"),
    ],
)
def test_wrong_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
