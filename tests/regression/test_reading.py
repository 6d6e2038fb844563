"""A column in any dress gives the clean numbers, or an error that names the fix."""

import re
from datetime import time
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco.regression.reading.frames import split_columns
from pyro_disco.regression.reading.training_set import read_training_set
from pyro_disco.runtime.checks import PyroDiscoWarning

UNITS = ["s", "ms", "us", "ns"]
DAYS = pd.date_range("2024-01-01", periods=40)
HOURS = pd.date_range("2024-03-08", periods=96, freq="h", tz="America/New_York")  # clocks change
AGES = np.arange(18.0, 80.0)
NEEDS_PANDAS_3 = pytest.mark.skipif(pd.__version__ < "3", reason="it fails on some dateutil zones")


def table_of(cells, y=None, missing_values=None):
    y = np.arange(len(cells)) if y is None else y
    return read_training_set(pd.DataFrame({"x": cells}), y, None, None, "auto", missing_values)


def learnt(cells, **options):
    return table_of(cells, **options).matrix[:, 0].numpy()


def later(cells, new, **options):
    columns = table_of(cells, **options).columns
    return columns.read(split_columns(pd.DataFrame({"x": new}))[1])[:, 0]


def seconds(times):
    return (pd.DatetimeIndex(times).tz_localize(None) - pd.Timestamp(0)).total_seconds()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "2,950.5", "7"], [1200, 2950.5, 7]),
        (["1,200", "1,234,567"], [1200, 1234567]),
        (["500", "1,200", "2,951"], [500, 1200, 2951]),
        (["500", "1.200", "2.951"], [500, 1200, 2951]),
        (["1,23,456", "12,000"], [123456, 12000]),
        (["8,3", "1,234", "-0,5", "1,5E-03"], [8.3, 1.234, -0.5, 0.0015]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1\u202f234,5", "12\xa0000"], [1234.5, 12000]),
        (["1'234.5", "12'000"], [1234.5, 12000]),
        (["8.30", "8.3", "8.30", "8.3", "08.3", "9"], [8.3] * 5 + [9]),
        (["$1,200.50", "-$3", "$ 7"], [1200.5, -3, 7]),
        (["12,5 %", "7 %"], [12.5, 7]),
        (["12 kg", "7.5 kg"], [12, 7.5]),
        (["1 year", "2 years", "10 years"], [1, 2, 10]),
        (["2 inches", "1 inch"], [2, 1]),
        (["1 day", "2 days", "1.5 days"], [86400, 172800, 129600]),
        ([" −5 ", "+3", "#N/A", "", None, 2.5], [-5, 3, np.nan, np.nan, np.nan, 2.5]),
        (["08:30", "1:05 PM", "12:00 am"], [30600, 47100, 0]),
        (["1 days 02:00:00", "-00:00:01.5", time(0, 1)], [93600, -1.5, 60]),
    ],
)
def test_numbers_and_durations_as_text(cells, expected):
    assert_array_equal(learnt(cells), expected)


@pytest.mark.parametrize(
    "layout",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y %H:%M",
        "%m-%d-%Y %I:%M:%S %p",
        "%Y/%m/%d",
        "%Y-%m-%dT%H:%M:%S.%f",
        "%Y-%m-%d %H:%M:%S+05:30",
        "%b %d, %Y",
        "%d-%b-%Y",
        "%A, %d %B %Y %H:%M GMT",
    ],
)
def test_the_layout_of_dates_is_learnt_and_kept(layout):
    assert_array_equal(learnt(DAYS.strftime(layout)), seconds(DAYS))
    new = pd.DatetimeIndex(["2024-03-01"])
    for cells in (new.strftime(layout), new, ["2024-03-01"]):
        assert_array_equal(later(DAYS.strftime(layout), cells), seconds(new))


@pytest.mark.parametrize("layout", ["%Y-%m", "%m/%Y", "%B %Y", "%Y %b"])
def test_months_are_their_first_days(layout):
    months = pd.date_range("2023-01", periods=14, freq="MS")
    assert_array_equal(learnt(months.strftime(layout)), seconds(months))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,200", "2,950"], "may be 1200.0 or 1.2.*thousands="),
        (["1.250", "2", "3.125"], "may be 1.25 or 1250.*decimal="),
        (["8,3", "8.4"], "both '8,3' and '8.4'"),
        (["01/02/2024", "03/04/2024"], "may be 2024-02-01.* or 2024-01-02.*format="),
        (["13/02/2024", "02/13/2024"], "not written the same way"),
        (["13/02/24", "14/02/24"], "seems to hold dates.*format="),
        ([*DAYS.astype(str), "2024-13-01"], "'2024-13-01' is not one"),
        ([*DAYS.astype(str), "unknown"], "'unknown' is not one.*missing_values="),
        (["13/02/2024 10:00 EST", "13/02/2024 11:00 EST"], "seems to hold dates"),
        (["59:30", "1:02:10"], "not written the same way"),
        (["3.1", "3.10", "3.9"] * 2, "as versions do.*categorical"),
        ([*range(40), "<5"], r"numbers, and the text \['<5'\].*missing_values="),
        ([f"{n} {unit}" for n in range(20) for unit in ("g", "kg")], "holds numbers, and the text"),
        (["2024-01-01", 45000], "mixes dates and numbers"),
        (HOURS.astype(str), "mixes times of the zones.*tz_convert"),
        (["2024-01-01 10:00Z", "2024-01-01 10:00"], "mixes times of the zones"),
        (2**60 + np.arange(20), "varies in digits"),
        ([str(2**60 + n) for n in range(20)], "varies in digits"),
    ],
)
def test_what_has_several_readings_is_refused(cells, message):
    with pytest.raises(ValueError, match=f"Column 'x' of X .*{message}"):
        learnt(cells)


@pytest.mark.parametrize(
    ("cells", "new", "message"),
    [
        (["500", "900"], ["1.200"], "may be 1.2 or 1200"),
        (["8,3", "9,1"], ["8.5"], "not written as they were, '8.5'"),
        (DAYS.strftime("%d/%m/%Y"), ["01/13/2024"], "not written as they were"),
        (DAYS, ["01/02/2024"], "held dates in training"),
        (DAYS, HOURS, "has a time zone, but had none"),
        (HOURS[:24].astype(str), HOURS[-1:].astype(str), "fixed offset UTC-05:00"),
        (AGES, DAYS, "held numbers in training, but now holds dates"),
        (DAYS - DAYS[0], [3], "held durations in training, but now holds numbers"),
        (pd.date_range("1950", "2020", 50), [20200301], "held dates.*now holds numbers"),
    ],
)
def test_what_training_does_not_settle_is_refused_later(cells, new, message):
    with pytest.raises(ValueError, match=message):
        later(cells, new)


@pytest.mark.parametrize(
    "cells",
    [
        ["12 Market St", "30 Mayfair", "Decatur 10"],
        ["May", "June", "July"],
        ["1", "2", "3+"],
        ["1.2.10", "1.3.1", "2.0.0"],
        ["1_1", "11", "1_2"],
        pd.Categorical(["3.1", "3.10", "3.9"]),
    ],
)
def test_labels_stay_categories(cells):
    assert sorted(learnt(pd.concat([pd.Series(cells)] * 2))) == [0, 0, 1, 1, 2, 2]


def test_spaces_make_no_new_category():
    assert_array_equal(learnt(["Ayr", "Ayr ", " Ely", "Ely"]), [0, 0, 1, 1])


@pytest.mark.parametrize(
    "zone", ["America/New_York", pytest.param("dateutil/America/New_York", marks=NEEDS_PANDAS_3)]
)
def test_zoned_times_are_on_the_clock_of_training(zone):
    hours = HOURS.tz_convert(zone)
    expected = seconds(HOURS)
    assert_array_equal(learnt(hours), expected)
    assert_array_equal(learnt(hours.astype(object)), expected)
    instants = seconds(HOURS.tz_convert("UTC"))
    for new in (
        HOURS.tz_localize(None),
        HOURS.tz_convert("Asia/Tokyo"),
        HOURS.astype(str),
        instants,
    ):
        assert_array_equal(later(hours, new), expected)


@pytest.mark.parametrize("unit", UNITS)
def test_the_unit_of_storage_changes_nothing(unit):
    waits = pd.to_timedelta(np.arange(40), "min").as_unit(unit)
    assert_array_equal(learnt(waits), 60 * np.arange(40))
    for y in (
        waits,
        pd.Series(waits),
        pd.DataFrame({"wait": waits}),
        waits.to_numpy(),
        list(waits),
    ):
        assert_array_equal(table_of(DAYS, y).targets[:, 0], 60 * np.arange(40))
    assert_array_equal(table_of(DAYS, DAYS.as_unit(unit)).targets[:, 0], seconds(DAYS))
    for times in (DAYS[:3], HOURS[:3], waits[:3]):
        cells = pd.Categorical(times.as_unit(unit).repeat(2))
        for new in (*map(times.as_unit, UNITS), pd.Categorical(times), times.astype(str)):
            assert_array_equal(later(cells, new), learnt(cells)[::2])


@pytest.mark.parametrize("code", [-9999, -999.9, -99, 999, 9998, 65535, 1e10, -3.4e38])
def test_a_code_is_refused_until_the_user_says_what_it_is(code):
    coded = np.r_[code, code, AGES]
    for ask in (
        lambda: learnt(coded),
        lambda: table_of(AGES, coded[:-2]),
        lambda: later(AGES, [code]),
    ):
        with pytest.raises(ValueError, match=r"missing_values=\[.+\]. If it is real.*=\[\]"):
            ask()
    assert_array_equal(learnt(coded, missing_values=[]), coded)
    gaps = np.r_[np.nan, np.nan, AGES]
    for cells in (coded, coded.astype(str), coded.astype("f4")):
        assert_array_equal(learnt(cells, missing_values=code), gaps)
    assert_array_equal(table_of(coded, coded, {"y": [code]}).targets[:, 0], AGES)
    with pytest.warns(PyroDiscoWarning, match="has missing values"):
        assert np.isnan(later(AGES, [code], missing_values={"x": code}))


def test_a_negative_code_among_incomes_and_a_code_for_a_date_are_refused():
    with pytest.raises(ValueError, match="holds -9999"):
        learnt(np.r_[-9999, 2000 * AGES])
    cells = ["1900-01-01", *DAYS.astype(str)]
    with pytest.raises(ValueError, match=r"missing_values=\['1900-01-01'\]"):
        learnt(cells)
    for dressed in (cells, pd.to_datetime(cells)):
        for code in ("1900-01-01", pd.Timestamp("1900")):
            assert_array_equal(learnt(dressed, missing_values=code), [np.nan, *seconds(DAYS)])


def test_text_can_be_a_code():
    assert_array_equal(learnt(["1,5", "n.d.", "2"], missing_values="n.d."), [1.5, np.nan, 2])
    assert_array_equal(
        learnt(["a", "a", "a", None, "n.d."], missing_values="n.d."), [0, 0, 0, 1, 1]
    )
    table = table_of([1, 2, 3], ["1,5", "n.d.", "2"], "n.d.")
    assert_array_equal(table.targets[:, 0], [1.5, 2])
    with pytest.raises(ValueError, match=r"missing_values names \['z'\]"):
        learnt(AGES, missing_values={"z": -1})


def test_large_values_and_long_tails_are_real(rng):
    samples = [
        rng.choice([0, 0.1, 1, 1000, 10000], 300),
        np.r_[[5000] * 4, AGES],
        np.r_[1e6, 0 * AGES],
    ]
    samples += [rng.lognormal(0, 2, 1000).round(digits) for digits in (0, 9) * 10]
    samples += [(rng.random(1000) < 0.02) * rng.lognormal(8, 1, 1000) for _ in range(10)]
    for values in samples:
        table = table_of(values, values)
        assert_allclose(table.matrix, table.targets)
        assert_array_equal(table.targets[:, 0], values)


def test_a_new_category_is_expected_where_training_had_many_rare_ones():
    towns = ["Ayr", "Ely"] * 20 + [f"Town {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    assert_array_equal(later(towns, ["Rye"] * 100), -1)
    with pytest.warns(PyroDiscoWarning, match=r"categories \['AYR'\]"):
        later(towns, ["AYR", "Rye"])


def from_csv(*cells):
    return pd.read_csv(StringIO("\n".join(["x", *cells])))["x"]


def test_a_float_that_may_have_been_grouped_thousands_is_refused():
    prices = ["1.022.874", "850.000", "99.500", "700"]
    assert_array_equal(later(prices, from_csv("850.000", "1.022.874")), [850_000, 1_022_874])
    assert_array_equal(later(prices, from_csv("700")), [700])
    assert_array_equal(later(prices, [850_000.0]), [850_000])
    for new in (from_csv("850.000"), from_csv("99.500"), [850.0, "1.022.874"]):
        with pytest.raises(ValueError, match=r"may have been '\d+\.\d00'.*dtype=str"):
            later(prices, new)
    assert_array_equal(later(["8,3", "9,1"], [8.5]), [8.5])


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "012", "A12"],
        ["False", "True", "unknown"],
        ["1", "TRUE", "unknown"],
        ["1.0", "2.0", "beta"],
        ["1.10", "1E3", "beta"],
        [f"0{2**60}", f"0{2**60 + 1}", "other"],
    ],
)
def test_a_category_is_known_whatever_pandas_made_of_it(labels):
    for code, label in enumerate(labels):
        assert later(labels * 2, from_csv(label)) == code
        assert later(labels * 2, from_csv(label, labels[2]))[0] == code


@pytest.mark.parametrize("labels", [["007", "008"], ["False", "True"], ["1.0", "2.50"]])
def test_a_category_that_training_had_as_a_value_is_known_as_text(labels):
    with pytest.warns(PyroDiscoWarning, match=r"categories \['beta'\]"):
        found = later(from_csv(*labels * 2).astype("category"), from_csv(*labels, "beta"))
    assert_array_equal(found, [0, 1, -1])


@pytest.mark.parametrize("labels", [["007", "7", "A"], ["3.1", "3.10", "A"], ["TRUE", "true", "A"]])
def test_a_value_that_two_categories_give_is_refused(labels):
    with pytest.raises(ValueError, match=r"may be any of the categories.*dtype=str"):
        later(labels * 2, from_csv(labels[0]))


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda rng: rng.normal(0, 2000, 300), -9999),
        (lambda rng: rng.uniform(-9900, 9900, 300).round(), -9999),
        (lambda rng: rng.lognormal(7, 1.5, 300) - 50, -9999),
        (lambda rng: rng.normal(5000, 1200, 300).round(), 9999),
        (lambda rng: rng.integers(18, 80, 300) * (np.arange(300) % 3 > 0), 999),
        (lambda rng: rng.choice([9.99, 19.99, 29.99], 300), 9999),
        (lambda rng: rng.integers(5, size=300), 1e20),
    ],
)
def test_a_code_that_is_repeated_at_the_extreme_is_refused(rng, make, code):
    values = make(rng).astype(float)
    values[::30] = code
    for x, y in ((values, np.arange(300)), (np.arange(300), values)):
        with pytest.raises(ValueError, match=re.escape(f"missing_values=[{code:.10g}]")):
            table_of(x, y)


def test_every_suspect_is_listed(rng):
    x, y = rng.normal(0, 2000, (2, 300))
    with pytest.raises(ValueError, match=r"missing_values=\[-9999, -8888\]"):
        later(x, [-8888, 0, -9999])
    x[::30], x[1::30], y[::30] = -9999, -8888, 99999
    with pytest.raises(
        ValueError, match=r"X holds -9999 and -8888.*y holds 99999.*=\[-9999, -8888, 99999\]"
    ):
        table_of(x, y)


@pytest.mark.parametrize(
    "levels",
    [
        [99, 199, 299, 499, 999],
        [0, 49, 149, 999],
        [9.99, 19.99, 29.99, 99.99],
        np.float32([9.99, 19.99, 29.99, 99.99]),
        [1, 2, 3, 5, 10, 15, 20, 25, 50, 75, 99],
        range(100),
        range(-999, 1000),
    ],
)
def test_prices_and_the_ends_of_ranges_are_no_codes(rng, levels):
    for count in (100, 1000, 10_000):
        values = rng.choice(levels, count)
        assert_array_equal(table_of(values, values).matrix[:, 0], values)


@pytest.mark.parametrize(
    "layout",
    [
        *("{}kg", "{}mm", "{}h", "{}k", "{} km/h", "{} mg/dL", "{} sq ft", "{} min.", "{} m2"),
        *("USD {}", "CHF {:.2f}"),
    ],
)
def test_numbers_with_a_unit_are_numbers(layout):
    cells = [layout.format(number) for number in range(30)]
    assert_array_equal(learnt(cells), range(30))
    assert_array_equal(later(cells, [layout.format(7.5)]), [7.5])
    with pytest.raises(ValueError, match="not written as they were"):
        later(cells, ["7 ms"])


@pytest.mark.parametrize(
    "layout",
    [
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%dT%H%M%S",
        "%Y:%m:%d %H:%M:%S",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%Y_%m_%d",
        "%H:%M %d/%m/%Y",
        "%Y年%m月%d日",
    ],
)
def test_dates_in_other_layouts_are_refused(layout):
    for days in (DAYS, DAYS[:3]):
        with pytest.raises(ValueError, match=r"seems to hold dates.*format="):
            learnt(days.strftime(layout))


@pytest.mark.parametrize(
    "cells",
    [
        [*range(15), "unknown"],
        [*map(str, range(15)), "unknown", "refused"],
        [f"{n}{unit}" for n in range(8) for unit in ("m", "ms")],
        *(
            [layout.format(n, n + 1) for n in range(15)]
            for layout in ("{}K", "{}h {}m", "{}/{}", "{}'{}\"", "pH {}.{}", "{} L/100km")
        ),
    ],
)
def test_many_texts_of_one_pattern_are_categories_only_if_marked(cells):
    with pytest.raises(ValueError, match=r"holds numbers, and the text.*categorical"):
        learnt(cells * 2)
    assert set(learnt(pd.Categorical(cells * 2))) == set(range(len(cells)))


@pytest.mark.parametrize(
    "layout",
    [
        "A{}",
        "ward {}",
        "{}-{}",
        "{} to {} years",
        "({}, {}]",
        "patient_{}",
        "E{}.{}",
        "{}th",
        "#{}",
    ],
)
def test_many_numbered_labels_stay_categories(layout):
    cells = [layout.format(n, n + 7) for n in range(18, 58)]
    assert set(learnt(cells * 2)) == set(range(40))
