import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro.infer import SVI, Predictive
from pyro.infer.autoguide import AutoNormal
from sklearn import config_context
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from pyro_disco import DiscoRegressor, EnergyScoreELBO, load, save
from pyro_disco.regression.model import gaussian_process
from pyro_disco.regression.reading.training_set import read_training_set
from pyro_disco.regression.serialization import regressor_to_parts
from pyro_disco.regression.training import calibration
from pyro_disco.regression.training.fit import fit_predictor
from pyro_disco.storage import read_model_file, write_model_file
from tests.regression.fits import fit

EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeating rows changes the random batches and held-out rows, so weights agree with "
        "repetition only in distribution."
    )
}


def messy_table(rng, count):
    colour, size = rng.choice(["red", "green", None], count), rng.normal(size=count)
    days, is_missing = rng.integers(300, size=count), rng.random(count) < 0.2
    table = {
        "colour": colour,
        "size": pd.array(np.where(is_missing, np.nan, size), "Float64"),
        "grade": pd.Categorical(rng.choice([1, 2, 10], count)),
        "when": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(days, "D"),
        "constant": 7,
        "empty": np.nan,
    }
    mean = (
        3 * (colour == "red")
        + np.where(is_missing, -3, size)
        + 2 * (table["grade"] == 2)
        + days / 100
    )
    return pd.DataFrame(table), mean


@pytest.fixture(scope="module")
def messy():
    rng = np.random.default_rng(1)
    table, mean = messy_table(rng, 700)
    return fit(table, pd.DataFrame({"a": mean, "b": -mean}) + 0.1 * rng.normal(size=(700, 2)), 200)


@pytest.mark.filterwarnings("ignore:Skipping check", "ignore:Column .* has missing values")
def test_it_passes_the_checks_of_scikit_learn(monkeypatch):
    monkeypatch.setattr(gaussian_process, "_NUM_STEPS", 1)
    monkeypatch.setattr(calibration, "_CHOICES", {"smoother_share": (0.5, 1.0), "stretch": (2.0,)})
    results = check_estimator(DiscoRegressor(num_steps=5), expected_failed_checks=EXCEPTIONS)
    assert {
        result["check_name"] for result in results if result["status"] == "xfail"
    } == EXCEPTIONS.keys()


def test_it_works_in_a_pipeline_under_cross_validation(rng):
    x = rng.normal(size=(120, 2))
    pipeline = make_pipeline(StandardScaler(), DiscoRegressor(0, num_steps=40))
    assert cross_val_score(pipeline, x, x[:, 0] - x[:, 1], cv=2).min() > 0.9


def test_a_fit_takes_one_thread_and_leaves_other_threads_theirs(rng, monkeypatch):
    counts = []

    def spy(*arguments):
        with ThreadPoolExecutor(1) as pool:
            counts.extend([torch.get_num_threads(), pool.submit(torch.get_num_threads).result()])
        return fit_predictor(*arguments)

    monkeypatch.setattr("pyro_disco.regression.estimator.fit_predictor", spy)
    torch.set_num_threads(2)
    x = rng.normal(size=(9, 1))
    fit(x, x, 1)
    assert (*counts, torch.get_num_threads()) == (1, 2, 2)


def test_the_arrays_have_the_keys_of_format_4(messy):
    _, arrays = regressor_to_parts(messy)
    _, pinned = read_model_file(Path(__file__).parents[1] / "format_4/regressor.safetensors")
    differing = arrays.keys() ^ pinned.keys()
    assert {key for key in differing if not key.startswith(("forest.", "extremes."))} == set()


def test_the_smoother_leaves_each_row_out_as_a_refit_would():
    x, y, fitted = (
        torch.randn(20, 2).double(),
        torch.randn(20, 1).double(),
        gaussian_process.GaussianProcess(20, 2, 1),
    )
    fitted.anchors = x
    found = fitted._solve(y, torch.ones(20), torch.tensor([17, 19]))
    fitted.anchors = x[:19]
    fitted._solve(y[:19], torch.ones(19), torch.tensor([0]))
    assert_allclose(found[1], fitted(x[19:])[0], atol=1e-6)


def test_two_modes_get_their_weights_and_an_empty_gap(rng):
    x = rng.uniform(-1, 1, (1500, 1))
    y = x[:, 0] + np.where(rng.random(1500) < 0.3, 2, -2) + 0.2 * rng.normal(size=1500)
    residuals = fit(x, y, 500).sample(x, 50) - x[:, 0]
    assert (abs(residuals) < 1).mean() < 0.03
    assert (residuals > 0).mean() == pytest.approx(0.3, abs=0.04)


@pytest.mark.long
def test_intervals_cover_under_skew_and_changing_spread(rng):
    x = rng.uniform(size=(4000, 2))
    y = np.exp(2 * x[:, 0] + (0.3 + x[:, 1]) * rng.normal(size=4000))
    regressor = fit(x[:1000], y[:1000], 300)
    low, median, high = regressor.predict_quantiles(x[1000:2000], [0.05, 0.5, 0.95])
    assert 0.86 < ((low < y[1000:2000]) & (y[1000:2000] < high)).mean() < 0.94
    assert np.median(abs(np.log(median) - 2 * x[1000:2000, 0])) < 0.12
    assert_allclose(
        regressor.predict(x[:20]).mean(), regressor.sample(x[:20], 4000).mean(), rtol=0.05
    )


def test_ties_at_a_bound_are_drawn_exactly(rng):
    x, y = rng.normal(size=(700, 1)), (rng.random(700) < 0.3) * rng.lognormal(5, 0.5, 700)
    draws = fit(x, y, 200).sample(x, 20)
    assert draws.min() == 0
    assert (draws == 0).mean() == pytest.approx((y == 0).mean(), abs=0.1)
    assert draws.mean() == pytest.approx(y.mean(), rel=0.15)


def test_a_rare_event_keeps_its_chance(rng):
    x, y = rng.normal(size=(300, 2)), 1.0 * (np.arange(300) % 20 == 0)
    assert fit(x, y, 200).predict(x).mean() == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.to_period("D"),
        lambda dates: dates.dt.tz_localize("UTC").astype(object),
        lambda dates: (dates - pd.Timestamp(0)).astype(object),
        lambda dates: (dates - pd.Timestamp(0)).dt.total_seconds().astype("Float64").astype(object),
        lambda dates: (
            (dates - pd.Timestamp(0)).dt.total_seconds().astype(str).replace("nan", "?").fillna("?")
        ),
    ],
)
def test_numbers_and_dates_are_read_in_any_dress(spoil):
    table = (
        spoil(pd.Series(pd.to_datetime(["1970-01-02", None, "1970-01-05"]))).to_frame().to_numpy()
    )
    matrix = read_training_set(table, np.arange(3), None, None, "auto", None).matrix
    assert_array_equal(matrix[:, 0], [86400, np.nan, 4 * 86400])


def test_columns_that_would_be_lost_are_named():
    with pytest.raises(ValueError, match=r"'a' of X holds numbers, and the text \['<5'\]"):
        fit(pd.DataFrame({"a": [*range(40), "<5"]}), np.zeros(41))
    with pytest.warns(UserWarning, match="column 'id' of X are too rare"):
        fit(pd.DataFrame({"id": list("abcde")}), np.arange(5), 1)


def test_labels_that_are_not_text_are_matched_too(rng):
    table = pd.DataFrame(rng.normal(size=(9, 2)), columns=[2020, 2021])
    regressor = fit(table, table[2020], 3)
    assert_array_equal(regressor.predict(table[[2021, 2020]]), regressor.predict(table))
    with pytest.raises(ValueError, match=r"columns \['5', '6'\], but training had"):
        regressor.predict(table.set_axis([5, 6], axis=1))


def test_the_scale_of_the_data_changes_nothing(rng):
    x, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    expected = fit(x, y, 5).predict_quantiles(x, 0.9)
    for offset, scale in ((0, 1e-30), (1e9, 1), (0, 1e40)):
        regressor = fit(offset + scale * x, offset + scale * y, 5)
        assert_allclose(
            (regressor.predict_quantiles(offset + scale * x, 0.9) - offset) / scale,
            expected,
            atol=1e-3,
        )
        assert regressor.distribution(offset + scale * x).sample().dtype == torch.float64


def test_a_constant_target_is_given_back(rng):
    assert_array_equal(fit(rng.normal(size=(9, 2)), np.full(9, 0.1), 5).sample([[0, 0]], 3), 0.1)


def test_weights_count_like_repeats(rng):
    x, y = np.zeros((700, 1)), np.arange(700) % 2 + 0.05 * rng.normal(size=700)
    assert fit(x, y, sample_weight=1 + 3 * (np.arange(700) % 2)).predict(x[:1]) == pytest.approx(
        0.8, abs=0.06
    )
    dropped = fit(x[:30], y[:30], 5, sample_weight=np.arange(30) < 20)
    assert_array_equal(dropped.predict(x[:1]), fit(x[:20], y[:20], 5).predict(x[:1]))


def test_a_messy_table_is_learned_in_any_column_order(messy, rng):
    table, mean = messy_table(rng, 200)
    assert abs(messy.predict(table) - np.stack([mean, -mean], 1)).mean() < 0.2
    other_types = table.astype({"colour": "string", "size": float, "grade": float}).iloc[:, ::-1]
    assert_array_equal(messy.predict(other_types), messy.predict(table))


def test_columns_that_differ_are_named(messy, rng):
    table, _ = messy_table(rng, 5)
    with pytest.raises(ValueError, match=r"unseen at fit time:\n- color\n.*missing:\n- colour"):
        messy.predict(table.rename(columns={"colour": "color"}))
    with pytest.raises(ValueError, match=r"'size' .* now holds text"):
        messy.predict(table.assign(size="big"))
    with pytest.raises(ValueError, match="'size' of X holds inf"):
        messy.predict(table.assign(size=np.inf))
    with pytest.warns(UserWarning, match=r"'colour' .* \['blue'\]"):
        assert np.isfinite(messy.predict(table.assign(colour="blue"))).all()
    with pytest.warns(UserWarning, match="'when' of X has missing values"):
        assert np.isfinite(messy.predict(table.assign(when=pd.NaT))).all()


def test_nan_targets_are_named_and_leave_the_old_fit(messy, rng):
    table, mean = messy_table(rng, 5)
    before = messy.predict(table)
    with pytest.raises(
        ValueError, match=r"columns \['b'\], contains NaN .* in 1 rows, first at position 2"
    ):
        messy.fit(table[["size"]], pd.DataFrame({"a": mean, "b": [0, 0, None, 0, 0]}))
    assert_array_equal(messy.predict(table), before)


def test_its_distribution_drops_into_a_model(rng):
    x = rng.uniform(-2, 2, (300, 1))
    regressor = fit(x, 2 * x[:, 0] + 0.2 * rng.normal(size=300))

    def model(y=None):
        cause = pyro.sample("cause", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 30):
            pyro.sample("y", regressor.distribution(cause[..., None]), obs=y)

    guide, y = AutoNormal(model), 2 + 0.2 * torch.randn(30)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), EnergyScoreELBO())
    for _ in range(80):
        svi.step(y)
    assert guide.median()["cause"].item() == pytest.approx(1, abs=0.15)
    draws = Predictive(model, {"cause": torch.ones(40)}, parallel=True)()["y"]
    assert (draws.shape, draws.dtype) == ((40, 30), torch.float32)
    assert draws.std().item() == pytest.approx(regressor.sample([[1.0]], 2000).std(), rel=0.15)


def test_seeds(rng):
    x, regressors = rng.normal(size=(20, 1)), []
    for _ in range(2):
        pyro.set_rng_seed(3)
        regressors.append(DiscoRegressor(num_steps=3).fit(x, x))
    assert_array_equal(
        regressors[0].sample(x, 2, random_state=1), regressors[1].sample(x, 2, random_state=1)
    )
    assert (regressors[0].sample(x, 2) != regressors[0].sample(x, 2)).all()


def test_it_survives_saving_and_pickling(messy, rng, tmp_path):
    table, _ = messy_table(rng, 20)
    save(messy, tmp_path / "model")
    for other in (load(tmp_path / "model"), pickle.loads(pickle.dumps(messy))):
        assert_array_equal(other.sample(table, 5), messy.sample(table, 5))
        assert other.get_params() == messy.get_params()


@pytest.mark.parametrize("damage", [lambda array: array[:, 1:], lambda array: array * np.nan])
def test_a_file_whose_arrays_do_not_fit_is_refused(messy, damage, tmp_path):
    save(messy, tmp_path / "model")
    header, arrays = read_model_file(tmp_path / "model")
    write_model_file(
        tmp_path / "model", header, arrays | {"members.phases": damage(arrays["members.phases"])}
    )
    with pytest.raises(ValueError, match=r"damaged.*members\.phases"):
        load(tmp_path / "model")


def test_a_file_of_format_1_gives_the_same_draws_from_the_same_noise():
    folder = Path(__file__).parents[1] / "format_1"
    kept = np.load(folder / "regressor.npz")
    source = load(folder / "regressor.safetensors").distribution(kept["x"])
    assert_allclose(source.generator(torch.from_numpy(kept["noise"])), kept["draws"], atol=1e-5)


@pytest.mark.parametrize("version", [3, 4])
def test_a_file_of_a_later_format_gives_the_same_draws_and_means(version):
    folder = Path(__file__).parents[1] / f"format_{version}"
    kept = np.load(folder / "regressor.npz")
    table = pd.DataFrame({name: kept[name] for name in ("size", "kind", "day")})
    regressor = load(folder / "regressor.safetensors")
    draws = regressor.distribution(table).generator(torch.from_numpy(kept["noise"]))
    assert_array_equal(draws, kept["draws"])
    assert_allclose(regressor.predict(table), kept["mean"], rtol=1e-3)


@pytest.mark.parametrize(
    ("column", "key", "value"),
    [(0, "notations", ["1 234"]), (1, "stand_ins", [0, 1, 2, 3, 99]), (2, "zone", "Mars/Gale")],
)
def test_a_file_with_a_wrong_reading_is_refused(column, key, value, tmp_path):
    header, arrays = read_model_file(Path(__file__).parents[1] / "format_4/regressor.safetensors")
    header["settings"]["traits"][column][key] = value
    write_model_file(tmp_path / "model", header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model")


@pytest.mark.parametrize("support", [(0, None), range(20), {0: "count"}, ["real"]])
def test_a_pickle_keeps_the_arguments_as_given(support):
    x = np.arange(9.0)[:, None]
    options = {"num_steps": 1, "support": support, "missing_values": (-1, pd.Timestamp(0))}
    regressor = DiscoRegressor(np.random.default_rng(0), **options).fit(x, x)
    twin = pickle.loads(pickle.dumps(regressor))
    assert twin.get_params() == options | {"random_state": twin.random_state}
    assert_array_equal(twin.sample(x, 3), regressor.sample(x, 3))


def test_a_pickle_keeps_the_requests_for_metadata():
    with config_context(enable_metadata_routing=True):
        regressor = DiscoRegressor(0, num_steps=1).set_fit_request(groups=True)
        twin = pickle.loads(pickle.dumps(regressor.fit(np.eye(3), np.arange(3))))
        assert twin.get_metadata_routing().fit.requests["groups"] is True
