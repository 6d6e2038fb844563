"""check_calibration on posteriors whose faults are known."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_disco import check_calibration
from pyro_disco.simulation.ranks import rank, rank_jointly
from pyro_disco.simulation.report import judge
from tests.simulators import STANDARD

pytestmark = pytest.mark.usefixtures("small_heap")


def model(size=()):
    loc = pyro.sample("loc", STANDARD.expand(size).to_event())
    pyro.sample("x", dist.Normal(loc, 1.0).to_event(len(size)))


def normal_posterior(width=1.0, shift=0.0):
    def infer(data):
        noise = torch.randn(99, *data["x"].shape)
        return {"loc": data["x"] / 2 + (shift + width * noise) / 2**0.5}

    return infer


@pytest.mark.parametrize("size", [(), (2, 3)])
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({}, "calibrated"),
        ({"width": 0.7}, "too narrow"),
        ({"width": 1.5}, "too wide"),
        ({"shift": 0.5}, "biased high"),
        ({"shift": -0.5}, "biased low"),
    ],
)
def test_the_fault_is_named(fault, verdict, size):
    report = check_calibration(model, normal_posterior(**fault), ["x"], args=[size])
    assert report.verdicts == {"loc": verdict}
    assert report.is_calibrated == (not fault)
    assert report.ranks["loc"].shape == (200, *size)


def test_one_bad_entry_among_many_is_found():
    widths = torch.tensor([0.6] + [1.0] * 29)
    report = check_calibration(model, normal_posterior(widths), ["x"], args=[(30,)])
    assert report.verdicts == {"loc": "too narrow"}


@pytest.mark.long
@pytest.mark.parametrize("correlation", [0.0, 0.99])
def test_false_alarms_are_rare(correlation):
    def is_flagged():
        values = correlation**0.5 * torch.randn(21, 100, 1)
        values = values + (1 - correlation) ** 0.5 * torch.randn(21, 100, 4)
        joint = torch.rand(100, 15)  # the next test shows that they are uniform
        return not judge({"x": rank(values[1:], values[0])}, {"x": values[0]}, joint)

    assert sum(is_flagged() for _ in range(300)) <= 7


@pytest.mark.parametrize("num_draws", [10, 50])
def test_the_joint_ranks_of_a_right_posterior_are_uniform(num_draws):
    values = torch.randn(600, 1 + num_draws, 3).cumsum(-1)
    sites = {"tails": values[..., 0].exp(), "counts": values[..., 1:].round()}
    ranks = [
        rank_jointly(
            {name: site[run, 1:] for name, site in sites.items()},
            {name: site[run, 0] for name, site in sites.items()},
        )
        for run in range(600)
    ]
    assert stats.kstest(torch.stack(ranks), "uniform").pvalue.min() > 0.001


def three_latents():
    first, second, _ = (pyro.sample(name, STANDARD) for name in ("first", "second", "apart"))
    pyro.sample("x", dist.Normal(first + second, 0.1))


@pytest.mark.parametrize("correlation", [-100 / 101, -0.9, 0.0, 100 / 101])
def test_right_marginals_with_a_wrong_correlation_are_found(correlation):
    def infer(data):
        first, other, apart = torch.randn(3, 99)
        second = correlation * first + (1 - correlation**2) ** 0.5 * other
        mean, sd = data["x"] * 100 / 201, (101 / 201) ** 0.5
        return {"first": mean + sd * first, "second": mean + sd * second, "apart": apart}

    verdict = "calibrated" if correlation == -100 / 101 else "wrong jointly"
    report = check_calibration(three_latents, infer, ["x"], 100)
    assert report.verdicts == {"first": verdict, "second": verdict, "apart": "calibrated"}


def ring(shape):
    angle = 2 * torch.pi * torch.rand(shape)
    return torch.stack([angle.cos(), angle.sin()], -1) + 0.05 * torch.randn(*shape, 2)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_dependence_without_correlation_is_found(is_shuffled):
    def circle():
        pyro.deterministic("point", ring(()))
        pyro.sample("x", STANDARD)

    def infer(data):
        points = ring((99,))
        return {"point": torch.stack([points[:, 0], points[:, 1].roll(int(is_shuffled))], 1)}

    report = check_calibration(circle, infer, ["x"], 100, latents=["point"])
    assert report.verdicts == {"point": "wrong jointly" if is_shuffled else "calibrated"}


def test_sites_with_unequal_numbers_of_draws_are_refused():
    draws = {"first": torch.randn(20), "second": torch.randn(30)}
    with pytest.raises(ValueError, match="no joint draws"):
        check_calibration(three_latents, lambda data: draws, ["x"], 20)


@pytest.mark.parametrize(("sharpness", "is_right"), [(1, True), (20, False)])
def test_ties_in_a_discrete_site(sharpness, is_right):
    def coin():
        pyro.sample("x", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0))

    def infer(data):
        return {"z": dist.Bernoulli(logits=sharpness * (data["x"] - 0.5)).sample((99,))}

    assert check_calibration(coin, infer, ["x"]).is_calibrated == is_right


def test_the_prior_is_said_to_have_learnt_nothing():
    report = check_calibration(model, lambda data: {"loc": torch.randn(99)}, ["x"], 2000)
    assert "nothing was learnt" in repr(report)
    right = check_calibration(model, normal_posterior(), ["x"], 2000)
    assert right.narrowing["loc"] == pytest.approx(1 - 0.5**0.5, abs=0.04)
    assert right.coverage["loc"] == pytest.approx(0.9, abs=0.02)


def test_each_run_starts_from_the_same_parameters():
    pyro.param("kept", torch.zeros(()))

    def infer(data):
        assert list(pyro.get_param_store()) == ["kept"]
        assert pyro.param("kept") == 0
        pyro.param("kept").data += 1
        pyro.param("new", torch.zeros(()))
        return normal_posterior()(data)

    check_calibration(model, infer, ["x"], 20)
    assert pyro.param("kept") == 0


@pytest.mark.parametrize(
    ("draws", "error", "message"),
    [
        (torch.zeros(50), TypeError, "Return {site: draws}"),
        ({"mean": torch.zeros(50)}, ValueError, r"latents are \['loc'\]"),
        ({"loc": torch.zeros(4, 50)}, ValueError, "with the chains joined"),
        ({"loc": torch.full((50,), torch.nan)}, ValueError, "NaN"),
    ],
)
def test_wrong_draws_are_refused(draws, error, message):
    with pytest.raises(error, match=message):
        check_calibration(model, lambda data: draws, ["x"])


def test_the_plot_leaves_its_band_where_the_posterior_is_narrow():
    ax = check_calibration(model, normal_posterior(0.4), ["x"]).plot()
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert ax.lines[0].get_ydata()[:50].max() > band.max()
    assert ax.get_legend().get_texts()[0].get_text() == "loc: too narrow"
    plt.close(ax.figure)
