"""Groups, and the trees that are fitted fold by fold."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor

from pyro_disco import load, save
from pyro_disco.regression.training.boosting import boost, flatten
from pyro_disco.regression.training.folds import neighbours_leak
from pyro_disco.storage import read_model_file, write_model_file
from tests.regression.fits import fit


def patients(rng, count, visits):
    """A patient's features give away a level that is the patient's own."""
    groups = np.arange(count).repeat(visits)
    x = rng.normal(size=(count, 3))[groups]
    y = x[:, 0] + rng.normal(size=count)[groups] + 0.2 * rng.normal(size=len(x))
    return x, y, groups


@pytest.mark.parametrize("are_given", [True, False])
def test_intervals_hold_for_new_groups(rng, are_given):
    x, y, groups = patients(rng, 100, 8)
    new_x, new_y, _ = patients(rng, 1000, 1)
    regressor = fit(x, y, 300, groups=groups if are_given else None)
    low, high = regressor.predict_quantiles(new_x, [0.05, 0.95])
    assert 0.85 < np.mean((low < new_y) & (new_y < high)) < 0.95


def test_a_series_is_noticed_and_a_sorted_table_is_not(rng):
    x = np.linspace(0, 1, 1000)[:, None]
    for noise in (0, 0.1, 1):
        assert not neighbours_leak(x, np.sin(8 * x[:, 0]) + noise * rng.normal(size=1000))
    wandering = np.convolve(rng.normal(size=1029), np.ones(30), "valid")
    assert neighbours_leak(x, wandering)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1] * 5, "one label for each of 6"),
        ([*"abcde", None], "missing for 1"),
        ([1, 2] * 3, "2 groups"),
    ],
)
def test_wrong_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        fit(np.eye(6), np.arange(6), groups=groups)


def test_flat_trees_predict_as_scikit_learns(rng):
    x = rng.normal(size=(500, 3)).round(1).astype(np.float32)
    y = 5 + x[:, 0] * x[:, 1]
    trees = HistGradientBoostingRegressor(max_iter=20, early_stopping=True, random_state=0).fit(
        x, y
    )
    expected = list(trees.staged_predict(x))[np.argmax(trees.validation_score_) - 1]
    assert_allclose(flatten(trees, np.empty((0, 1))).predict(x), expected, rtol=1e-10)


def test_held_out_predictions_know_nothing_of_their_rows(rng):
    codes = rng.integers(300, size=(1000, 1)).astype(np.float32)
    y = rng.normal(size=1000)
    _, predictions = boost(codes, 1, y, np.ones(1000), np.arange(1000) % 5, rng)
    assert abs(np.corrcoef(predictions, y)[0, 1]) < 0.1


@pytest.fixture(scope="module")
def postcodes():
    rng = np.random.default_rng(0)
    levels = rng.normal(size=300)
    codes = rng.integers(300, size=3000)
    table = pd.DataFrame({"postcode": [f"P{code}" for code in codes]})
    return fit(table, rng.normal(levels[codes], 0.2)), table, levels[codes]


def test_hundreds_of_categories_are_learnt(postcodes):
    regressor, table, truth = postcodes
    assert np.std(regressor.predict(table) - truth) < 0.25


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("children", lambda array: array * 0),
        ("children", lambda array: array + 10**6),
        ("columns", lambda array: array + 5),
        ("roots", lambda array: array - 1),
        ("encodings", lambda array: array[:, 1:]),
        ("values", lambda array: array[1:]),
    ],
)
def test_damaged_trees_are_refused(postcodes, key, damage, tmp_path):
    save(postcodes[0], tmp_path / "model")
    header, arrays = read_model_file(tmp_path / "model")
    arrays[f"forest.0.0.{key}"] = damage(arrays[f"forest.0.0.{key}"])
    write_model_file(tmp_path / "model", header, arrays)
    with pytest.raises(ValueError, match=r"damaged.*forest\.0\.0"):
        load(tmp_path / "model")
