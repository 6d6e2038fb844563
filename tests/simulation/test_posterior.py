"""Amortised posteriors against exact ones."""

import io
import pickle
import runpy
import sys
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions.transforms import OrderedTransform
from torch import nn

from pyro_disco import AmortizedPosterior, PyroDiscoWarning, check_calibration, load, save, to_arviz
from pyro_disco.simulation.model import generators
from pyro_disco.storage import read_model_file, write_model_file
from tests import simulators
from tests.simulators import STANDARD

pytestmark = pytest.mark.usefixtures("small_heap")

Y = 1 + torch.linspace(-1.6, 1.6, 20)


def normal(y=None):
    loc = pyro.sample("loc", STANDARD)
    with pyro.plate("data", 20):
        pyro.sample("y", dist.Normal(loc, 1.0), obs=y)


def briefly(model, observed=("y",), **options):
    posterior = AmortizedPosterior(model, observed, num_steps=5, **options)
    return posterior.fit(num_simulations=300)


def same_draws(first, second, data):
    results = []
    for posterior in (first, second):
        torch.manual_seed(0)
        results.append(posterior.sample(data, 20))
    return all(torch.equal(draws, results[1][name]) for name, draws in results[0].items())


def pickled(posterior):
    """A copy, through a pickle that names nothing of ours but its loader."""
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    twin = Watcher(io.BytesIO(pickle.dumps(posterior))).load()
    ours = {name for name in named if name.startswith("pyro_disco")}
    assert ours == {"pyro_disco.pickles.restore_model"}
    return twin


@pytest.fixture(scope="module")
def fitted():
    pyro.set_rng_seed(0)
    return AmortizedPosterior(normal, num_steps=200).fit(Y, num_simulations=3000)


def test_it_finds_the_conjugate_posterior(fitted):
    draws = fitted.sample({"y": Y}, 4000)["loc"]
    assert float(draws.mean()) == pytest.approx(20 / 21, abs=0.06)
    assert float(draws.std()) == pytest.approx(21**-0.5, rel=0.15)
    assert fitted.encoders_ == {"y": "set"}
    assert fitted.scores_.keys() == {"flow"}


def test_its_intervals_hold(fitted):
    report = check_calibration(normal, lambda data: fitted.sample(data, 50), ["y"])
    assert 0.84 < report.coverage["loc"] < 0.96
    assert 0.84 < fitted.validation_.coverage["loc"] < 0.96


def test_the_order_and_the_container_of_a_set_do_not_matter(fitted):
    torch.manual_seed(0)
    expected = fitted.sample({"y": Y}, 10)["loc"]
    for data in (Y.flip(0), Y.numpy().astype(">f8"), Y.tolist(), Y[:, None]):
        torch.manual_seed(0)
        assert torch.allclose(fitted.sample({"y": data}, 10)["loc"], expected, atol=1e-4)


@pytest.mark.parametrize("data", [Y + 20, 10 * Y, Y.sign(), 1000 * Y])
def test_strange_data_are_refused_unless_it_may_extrapolate(fitted, data):
    with pytest.raises(ValueError, match=r"unlike all the simulations.*extrapolate=True"):
        fitted.sample({"y": data})
    assert fitted.sample({"y": data}, 5, extrapolate=True)["loc"].shape == (5,)


def test_data_at_the_edge_get_a_warning(fitted):
    with pytest.warns(PyroDiscoWarning, match="at the edge of the simulations"):
        assert fitted.sample({"y": Y + 7})["loc"].mean() > 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Y, r"a dict of the sites \['y'\]"),
        ({"x": Y}, r"a dict of the sites \['y'\]"),
        ({"y": Y[:5]}, r"shape \(5,\), but the simulations had \(20,\)"),
        ({"y": Y.log()}, "NaN or infinite"),
    ],
)
def test_wrong_data_are_refused(fitted, data, message):
    with pytest.raises(ValueError, match=message):
        fitted.sample(data)


def test_draws_go_into_predictive_and_arviz(fitted):
    draws = fitted.sample({"y": Y}, 500)
    predictions = pyro.infer.Predictive(normal, draws)()
    data = to_arviz(draws, posterior_predictive=predictions, observed_data={"y": Y})
    assert data.posterior["loc"].shape == (1, 500)
    assert data.posterior_predictive["y"].shape == (1, 500, 20)


def test_it_is_saved_and_pickled(fitted, tmp_path):
    save(fitted, tmp_path / "file")
    loaded = load(tmp_path / "file")
    assert same_draws(fitted, loaded, {"y": Y})
    assert same_draws(fitted, pickled(loaded), {"y": Y})
    twin = pickled(fitted)
    assert same_draws(fitted, twin, {"y": Y})
    for name in ("model", "observed", "latents", "generator", "num_steps", "scores_"):
        assert getattr(twin, name) == getattr(fitted, name)
    assert repr(loaded.validation_) == repr(fitted.validation_)
    with pytest.raises(ValueError, match="unlike all"):
        loaded.sample({"y": Y + 20})


def test_a_file_of_format_3_gives_the_posterior_that_it_gave():
    folder = Path(__file__).parents[1] / "format_3"
    with np.load(folder / "posterior.npz") as file:
        expected = dict(file)
    data = {name: expected.pop(name) for name in ("rows", "series", "single")}
    for name, draws in load(folder / "posterior.safetensors").sample(data, 20_000).items():
        mean, sd = expected[name].tolist()
        assert float(draws.float().mean()) == pytest.approx(mean, abs=0.04 * sd)
        assert float(draws.float().std()) == pytest.approx(sd, rel=0.04)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("network.is_free", lambda array: array.astype(float)),
        ("network._encoders.0.scaling.spread", np.zeros_like),
        ("novelty.lowest", lambda array: array[:-1]),
        ("novelty.whitening", lambda array: array[None]),
    ],
)
def test_a_file_whose_parts_do_not_fit_together_is_refused(name, spoil, tmp_path):
    header, parts = read_model_file(Path(__file__).parents[1] / "format_3/posterior.safetensors")
    write_model_file(tmp_path / "file", header, parts | {name: spoil(parts[name])})
    with pytest.raises(ValueError, match=r"damaged.*inconsistent"):
        load(tmp_path / "file")


def test_discrete_and_continuous_latents_get_their_joint_posterior():
    chances = torch.tensor([0.2, 0.5, 0.3])

    def model():
        kind = pyro.sample("kind", dist.Categorical(chances))
        loc = pyro.sample("loc", dist.Normal(2.0 * kind, 1.0))
        pyro.sample("y", dist.Normal(loc, 1.0))

    posterior = AmortizedPosterior(model, ["y"], generator="flow", num_steps=250)
    draws = posterior.fit(num_simulations=6000).sample({"y": 1.0}, 5000)
    exact = (
        chances.log() + dist.Normal(2.0 * torch.arange(3), 2**0.5).log_prob(torch.tensor(1.0))
    ).softmax(0)
    assert torch.allclose(draws["kind"].bincount() / 5000, exact, atol=0.05)
    assert float(draws["loc"][draws["kind"] == 1].mean()) == pytest.approx(1.5, abs=0.15)


def test_a_disco_net_finds_the_posterior_too():
    posterior = AmortizedPosterior(normal, ["y"], generator="disco", num_steps=250)
    draws = posterior.fit(num_simulations=3000).sample({"y": Y}, 2000)["loc"]
    assert posterior.generator_ == "disco"
    assert float(draws.mean()) == pytest.approx(20 / 21, abs=0.1)
    assert float(draws.std()) == pytest.approx(21**-0.5, rel=0.25)


PRIORS = {
    "tiny": dist.Gamma(0.05, 1.0),
    "share": dist.Beta(0.1, 0.1).expand([2, 2]).to_event(2),
    "box": dist.Uniform(torch.tensor([-1.0, 100.0]), 101.0).to_event(1),
    "heavy": dist.Cauchy(0.0, 1.0),
    "simplex": dist.Dirichlet(torch.ones(3)),
    "correlation": dist.LKJCholesky(3, 1.0),
    "ordered": dist.TransformedDistribution(STANDARD.expand([3]).to_event(1), OrderedTransform()),
    "flag": dist.Bernoulli(0.5).expand([2]).to_event(1),
    "choice": dist.OneHotCategorical(torch.ones(3)),
    "count": dist.Poisson(50.0),
    "many": dist.BetaBinomial(1.0, 1.0, 500),
    "fixed": dist.Delta(torch.tensor(3.0)),
}


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_draws_stay_in_every_support_and_are_saved(tmp_path):
    def model():
        values = {name: pyro.sample(name, prior) for name, prior in PRIORS.items()}
        pyro.sample("y", dist.Normal(values["tiny"], 1.0))

    posterior = briefly(model)
    for name, draws in posterior.sample({"y": 0.0}, 500).items():
        example = PRIORS[name].sample()
        assert (draws.shape[1:], draws.dtype) == (example.shape, example.dtype)
        assert PRIORS[name].log_prob(draws).isfinite().all(), name
    save(posterior, tmp_path / "file")
    assert same_draws(posterior, load(tmp_path / "file"), {"y": 0.0})


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_bounds_that_another_latent_sets_are_kept(tmp_path):
    posterior = briefly(simulators.moving_average)
    draws = posterior.sample({"y": torch.randn(100)}, 300)
    assert (draws["second"] >= draws["first"].abs() - 1).all()
    twin = pickled(posterior)
    assert same_draws(posterior, twin, {"y": torch.randn(100)})
    for bounded in (posterior, twin):
        with pytest.raises(ValueError, match=r"bounds of \['second'\].*Pickle"):
            save(bounded, tmp_path / "file")


def test_a_covariate_and_its_response_are_read_together():
    def model():
        slope = pyro.sample("slope", STANDARD)
        with pyro.plate("data", 20):
            x = pyro.sample("x", STANDARD)
            pyro.sample("y", dist.Normal(slope * x, 1.0))

    posterior = AmortizedPosterior(model, ["x", "y"], generator="flow", num_steps=200)
    x = torch.randn(20)
    y = torch.randn(20) - x
    draws = posterior.fit(num_simulations=3000).sample({"x": x, "y": y})["slope"]
    assert float(draws.mean()) == pytest.approx(float(x @ y / (1 + x @ x)), abs=0.15)


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_an_own_encoder_is_copied_and_needed_for_loading(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4))

    encoder = make()
    before = encoder[0].weight.clone()
    posterior = briefly(normal, encoder=encoder)
    assert torch.equal(encoder[0].weight, before)
    save(posterior, tmp_path / "file")
    assert same_draws(posterior, load(tmp_path / "file", network=make()), {"y": Y})
    with pytest.raises(ValueError, match=r"your own encoders for the sites \['y'\]"):
        load(tmp_path / "file")


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_many_latents_need_a_choice():
    def model():
        loc = pyro.sample("loc", STANDARD)
        with pyro.plate("data", 100):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(loc, 1.0)), 1.0))

    with pytest.raises(ValueError, match=r"101 numbers.*latents=\['loc'\]"):
        briefly(model)
    assert briefly(model, latents=["loc"]).validation_.ranks.keys() == {"loc"}


def every_layout():
    """A set of pairs, a series with places, a number, and a site for the user's encoder."""
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    kind = pyro.sample("kind", dist.Bernoulli(0.5))
    ramp = torch.linspace(-1, 1, 16)
    pyro.sample("pairs", dist.Normal(loc[..., None, None].expand(*loc.shape, 14, 2), 1).to_event(2))
    pyro.sample("series", dist.Normal(3 * loc[..., None] * ramp, 1).to_event(1))
    pyro.sample("number", dist.Normal(kind, 1))
    pyro.sample("encoded", dist.Normal(loc[..., None] * ramp[:3], 1).to_event(1))


SHAPES = {"pairs": (14, 2), "series": (16,), "number": (), "encoded": (3,)}


def new_encoder():
    return {"encoded": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())}


def new_data(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, scale, shape) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def of_every_layout():
    pyro.set_rng_seed(0)
    with warnings.catch_warnings(action="ignore", category=PyroDiscoWarning):
        return briefly(every_layout, list(SHAPES), encoder=new_encoder())


def outcome(posterior, data):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = {name: draws.tolist() for name, draws in posterior.sample(data, 3).items()}
        except ValueError as error:
            result = str(error)
    return result, [str(warning.message) for warning in caught]


@settings(max_examples=10)
@given(
    st.lists(
        st.builds(new_data, st.integers(0, 99), st.sampled_from([1, 2, 1e3])),
        min_size=2,
        max_size=4,
    )
)
def test_no_result_or_warning_depends_on_other_data_sets(of_every_layout, data_sets):
    alone = [outcome(deepcopy(of_every_layout), data) for data in data_sets]
    assert [outcome(of_every_layout, data) for data in data_sets] == alone

    # Validation sends many data sets through the network at once.
    def features(batch):
        stacked = {name: torch.tensor(np.stack([data[name] for data in batch])) for name in SHAPES}
        return of_every_layout._network.all_features(of_every_layout._network.prepare(stacked))

    one_by_one = torch.cat([features([data]) for data in data_sets])
    assert torch.allclose(features(data_sets), one_by_one, atol=1e-4)


class Labelled(nn.Linear):
    """Its state holds more than arrays."""

    def get_extra_state(self):
        return {"label": "mine"}

    def set_extra_state(self, state):
        pass


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_a_pickle_keeps_the_users_encoders_as_given_and_as_trained(of_every_layout):
    assert outcome(pickled(of_every_layout), new_data(0)) == outcome(of_every_layout, new_data(0))
    posterior = briefly(normal, encoder=Labelled(20, 4))
    twin = pickled(posterior)
    assert same_draws(posterior, twin, {"y": Y})
    assert torch.equal(twin.encoder.weight, posterior.encoder.weight)


def test_a_refused_fit_leaves_the_earlier_one(of_every_layout):
    posterior = deepcopy(of_every_layout)
    posterior.model = lambda: [torch.manual_seed(0), every_layout()]
    with pytest.raises(ValueError, match="model seeds"):
        posterior.fit(num_simulations=300)
    assert outcome(posterior, new_data(0)) == outcome(of_every_layout, new_data(0))


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_it_is_fitted_saved_and_loaded_under_a_default_of_float64(of_every_layout, tmp_path):
    data = new_data(0)
    save(of_every_layout, tmp_path / "single")
    single_encoder = new_encoder()
    expected = outcome(of_every_layout, data)
    torch.set_default_dtype(torch.float64)
    try:
        assert outcome(of_every_layout, data) == expected
        assert outcome(load(tmp_path / "single", network=single_encoder), data) == expected
        posterior = briefly(every_layout, list(SHAPES), encoder=new_encoder())
        assert set(posterior.encoders_.values()) == {"set", "series", "flat", "own"}
        assert posterior.sample(data, 2)["loc"].dtype == torch.float64
        save(posterior, tmp_path / "double")
        assert same_draws(posterior, load(tmp_path / "double", network=new_encoder()), data)
    finally:
        torch.set_default_dtype(torch.float32)


def test_importing_it_leaves_the_checks_of_distributions_on(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "zuko"]:
        monkeypatch.delitem(sys.modules, name)
    runpy.run_path(generators.__file__)
    assert "zuko" in sys.modules
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0, -1)
