"""No row's answer, warning or refusal depends on what else is in the call."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.regression.fits import fit

# For each column: cells that are read, then cells that are refused.
CELLS = {
    "price": (["1,200", "950", "2,950.5", 700, "?", None, "90,000"], ["1,5", -9999]),
    "day": (["01/02/2024", "13/01/2024", "2024-02-01", "01/01/2030", pd.NaT], ["01/13/2024", 3]),
    "time": (
        ["2024-03-10 02:30", "2024-03-11 12:00-04:00", pd.Timestamp("2024-03-09", tz="Asia/Tokyo")],
        ["01/02/2024"],
    ),
    "town": (["Ayr", "Ely", "AYR", "Rye", "Wem", None], []),
    "grade": ([1, 2, 2.0, "2", 7, np.nan], []),
}
READABLE = st.fixed_dictionaries({name: st.sampled_from(good) for name, (good, _) in CELLS.items()})
DAMAGE = st.sampled_from([{name: cell} for name, (_, bad) in CELLS.items() for cell in bad])


@pytest.fixture(scope="module")
def regressor():
    rng = np.random.default_rng(0)
    prices = 100 * rng.integers(5, 31, 100)
    hours = pd.to_timedelta(rng.integers(200, size=100), "h")
    table = {
        "price": [f"{price:,}" for price in prices],
        "day": (pd.Timestamp("2024") + 6 * hours).strftime("%d/%m/%Y"),
        "time": pd.Timestamp("2024-03-06", tz="America/New_York") + hours,
        "town": [*rng.choice(["Ayr", "Ely"], 75), *(f"Town {n}" for n in range(25))],
        "grade": pd.Categorical(rng.choice([1, 2], 100)),
    }
    return fit(pd.DataFrame(table), prices / 1000 + rng.normal(size=100), 5)


def outcome(regressor, rows):
    """The summaries (summary, row) and the warnings, without their examples."""
    table = pd.DataFrame(rows)  # pandas chooses each dtype by all the rows
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [regressor.predict(table), *regressor.predict_quantiles(table, [0.1, 0.9])]
    return np.array(found), {re.sub(r"\[.*\]", "", str(each.message)) for each in caught}


@settings(max_examples=15)
@given(st.lists(READABLE, min_size=2, max_size=4), DAMAGE)
def test_a_row_gets_the_same_alone_as_among_others(regressor, rows, damage):
    together, messages = outcome(regressor, rows)
    alone = [outcome(regressor, [row]) for row in rows]
    assert_allclose(together, np.hstack([found for found, _ in alone]), rtol=1e-9, atol=1e-9)
    assert messages == set().union(*(messages for _, messages in alone))
    assert outcome(regressor, rows[:1] * 12)[1] == alone[0][1]

    refusals = set()
    for others in ([], rows):
        with pytest.raises(ValueError, match=f"Column '{next(iter(damage))}'") as error:
            outcome(regressor, [*others, rows[0] | damage])
        refusals.add(str(error.value))
    assert len(refusals) == 1
