"""Draws are joint over images and calls, so that sums and differences of them are right."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import label
from scipy.special import expit

from pyro_disco import DecisionTreeField, DiscoField, PyroDiscoWarning, load
from pyro_disco.images.data.hold_out import group_folds, grouped_tiles
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.draws.noise_fit import USUAL_NOISE
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.measures.measurement import Measured, measurement_of
from tests.benchmarks.recalibration import covered
from tests.segmentation.toys import overconfident_network, wells

IMAGES, MASKS = wells(200, seed=1000)
UNCHECKED = pytest.mark.filterwarnings("ignore:The (90% )?intervals")


def wrapped(images, masks, **options):
    return DiscoField(overconfident_network(), random_state=0).fit(images, masks, **options)


@pytest.fixture(scope="module")
def field():
    return wrapped(*wells(20))


@pytest.fixture
def _quick_noise(monkeypatch):
    monkeypatch.setattr("pyro_disco.images.draws.noise_fit._MOST_SCORINGS", 1)
    monkeypatch.setattr("pyro_disco.images.draws.noise_fit._MOST_DRAWS", 12)


@UNCHECKED
@pytest.mark.parametrize("kind", ["network", "heads", "trees"])
def test_an_images_draws_depend_on_no_batch_place_type_or_call(kind, field):
    estimators = {"heads": DiscoField, "trees": DecisionTreeField}
    model = field if kind == "network" else estimators[kind](random_state=0).fit(*wells(30))
    together = model.measure(IMAGES[:6], num_samples=39)
    assert_array_equal(model.measure(IMAGES[5::-1], num_samples=39).draws, together.draws[::-1])
    twin = pickle.loads(pickle.dumps(model))
    alone = twin.measure(IMAGES[3].astype(float), num_samples=39)
    assert_array_equal(alone.draws, together.draws[3])
    in_a_loop = sum(twin.measure(image, num_samples=39).total().draws for image in IMAGES[:6])
    assert_allclose(in_a_loop, together.total().draws)
    assert_array_equal(model.sample(IMAGES[3], 39).sum((1, 2)), alone.draws[:, 1])


def test_fewer_draws_are_the_first_of_more(field):
    assert_array_equal(field.sample(IMAGES[0], 5), field.sample(IMAGES[0], 20)[:5])


@pytest.mark.long
@UNCHECKED
@pytest.mark.usefixtures("_quick_noise")
def test_totals_and_differences_cover_over_many_fits_and_are_no_wider_than_need_be():
    covers, widths, errors = [], [], []
    for seed in range(80):
        model = wrapped(*wells(15, seed))
        images, masks = wells(80, seed + 100)
        halves = [model.measure(half, label=1, num_samples=39) for half in np.split(images, 2)]
        first, second = masks.reshape(2, -1).sum(1)
        total = halves[0].total().draws + halves[1].total().draws
        difference = (halves[0].total() - halves[1].total()).draws
        counts = model.measure(images, "count", label=1, num_samples=39).total().draws
        true_count = sum(label(mask)[1] for mask in masks)
        pairs = (total, first + second), (difference, first - second), (counts, true_count)
        covers.append([covered(draws, truth) for draws, truth in pairs])
        widths.append(total.std())
        errors.append(total.mean() - first - second)
    assert_allclose(np.mean(covers, 0), 0.9, atol=0.085)
    assert np.mean(widths) < 1.4 * np.std(errors)


@pytest.mark.long
@UNCHECKED
@pytest.mark.usefixtures("_quick_noise")
def test_intervals_hold_for_new_plates_and_for_their_differences():
    covers = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        plates = np.arange(6).repeat(5)
        model = wrapped(*wells(30, seed, rng.normal(0, 0.25, 6)[plates]), groups=plates)
        new = np.repeat(["a", "b"], 20)
        images, masks = wells(40, seed + 100, rng.normal(0, 0.25, 2).repeat(20))
        measured = model.measure(images, label=1, num_samples=39, groups=new)
        a, b = measured.total(by=new).draws
        true_a, true_b = masks.reshape(2, -1).sum(1)
        singles = covered(measured.draws.T, masks.sum((1, 2))).mean()
        covers.append([covered(a, true_a), covered(a - b, true_a - true_b), singles])
    assert_allclose(np.mean(covers, 0), 0.9, atol=0.085)


@UNCHECKED
def test_whole_groups_are_held_out_and_share_their_error_across_calls(monkeypatch):
    seen = []

    def spy(tiles, count, examples):
        seen.extend(group_folds(grouped_tiles(examples), count, examples))
        return seen

    monkeypatch.setattr("pyro_disco.segmentation.fit.group_folds", spy)
    plates = np.arange(24) % 4
    model = DiscoField(random_state=0).fit(*wells(24, lean=plates / 4 - 0.5), groups=plates)
    assert [{plates[tile.image] for tile in fold.held_out} for fold in seen] == [{0}, {1}, {2}, {3}]

    def draws(images, name):
        return model.measure(images, label=1, groups=[name] * len(images)).total().draws

    first = draws(IMAGES[:20], 7)
    assert np.corrcoef(first, draws(IMAGES[20:40], 7.0))[0, 1] > 0.9
    assert np.corrcoef(first, draws(IMAGES[20:40], 8))[0, 1] < 0.5


def test_totals_by_well_are_those_of_pandas(field):
    names = pd.Series(list("bcabcb"), index=range(10, 16))
    measured = field.measure(IMAGES[:6], label=1)
    by_well = pd.DataFrame(measured.draws, index=names).groupby(level=0)
    assert measured.total(by=names).names == ["a", "b", "c"]
    assert_allclose(measured.total(by=names).draws, by_well.sum())
    assert_allclose(measured.average(by=names).draws, by_well.mean())
    assert_allclose(measured.total(by=names).average().draws, measured.draws.sum(0) / 3)
    assert_allclose(measured.average().mean, measured.mean.mean())
    assert repr(measured.total(by=names)).splitlines()[1].startswith("a:")
    layout = pd.DataFrame({"plate": [1, 1, 1, 2, 2, 2], "well": list(names)})
    assert measured.total(by=layout).names[-1] == (2, "c")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([1, 2], "2 names for 3"),
        ([1, np.nan, 2], "nan"),
        ("abc", "1 names"),
        ([1, "a", 2], "mixes"),
    ],
)
def test_bad_names_are_refused(field, names, message):
    with pytest.raises((ValueError, TypeError), match=message):
        field.measure(IMAGES[:3]).total(by=names)


def test_groups_need_a_model_that_has_held_some_out(field):
    with pytest.raises(ValueError, match="one group"):
        wrapped(*wells(10), groups=["a"] * 10)
    with pytest.warns(PyroDiscoWarning, match="held out no groups"):
        field.measure(IMAGES[:2], groups=[1, 2])


@pytest.mark.filterwarnings("ignore::pyro_disco.PyroDiscoWarning")
def test_an_older_model_has_joint_noise_and_no_totals_until_it_is_adapted():
    folder = Path(__file__).parents[1] / "format_3"
    model = load(folder / "disco.safetensors")
    image = np.load(folder / "disco.npz")["image"]
    images = np.stack([image, image[::-1], image[:, ::-1], image[::-1, ::-1]])
    measured = model.measure(images)
    assert_array_equal(measured.draws[1], model.measure(images[1]).draws)
    with pytest.raises(ValueError, match="adapt"):
        measured.total()
    adapted = model.adapt(images, model.sample(images, 1)[:, 0])
    assert (adapted.measure(images).total().high > 0).all()


@pytest.mark.parametrize("way", ["batch", "plate", "sites", "parallel", "plain", "samples"])
def test_in_a_pyro_model_the_images_share_the_bias(field, way):
    images = IMAGES[:60]
    batch, singles = field(images), list(map(field, images))

    def sites():
        areas = [pyro.sample(str(n), one).sum((-1, -2)) for n, one in enumerate(singles)]
        return pyro.deterministic("total", sum(areas), event_dim=0)

    def plate():
        with pyro.plate("images", len(images)):
            labels = pyro.sample("labels", batch)
        pyro.deterministic("total", labels.sum((-1, -2, -3)))

    def predicted(model, **options):
        return pyro.infer.Predictive(model, num_samples=150, **options)()["total"].numpy()

    totals = {
        "batch": lambda: batch.sample((150,)).sum((1, 2, 3)).numpy(),
        "samples": lambda: sum(one.sample((150,)).sum((1, 2)) for one in singles).numpy(),
        "plate": lambda: predicted(plate),
        "sites": lambda: predicted(sites),
        "parallel": lambda: predicted(sites, parallel=True),
        "plain": lambda: np.array([sites() for _ in range(150)]),
    }[way]()
    measured = field.measure(images, label=1)
    spread = measured.total().draws.std()
    assert spread > 1.6 * np.sqrt(measured.draws.var(1).sum())
    assert totals.std() == pytest.approx(spread, rel=0.22)
    assert abs(totals.mean() - measured.total().mean) < spread / 2


def test_the_report_gives_bias_and_width_and_sees_a_bias_in_five_images(field):
    report = field.evaluate(IMAGES, MASKS)
    measured, truth = field.measure(IMAGES, label=1, num_samples=39), MASKS.sum((1, 2))
    assert report.bias[1] == pytest.approx(measured.mean.sum() / truth.sum() - 1)
    widths = (measured.high - measured.low)[truth > 0] / truth[truth > 0]
    assert report.width[1] == pytest.approx(np.median(widths))
    assert "can show a cover of whole images under" in repr(report)
    alarms = {
        lean: [bool(field.evaluate(*wells(5, seed, lean)).failure()) for seed in range(1, 21)]
        for lean in (0, 0.6)
    }
    assert np.mean(alarms[0]) <= 0.15
    assert np.mean(alarms[0.6]) >= 0.85


@UNCHECKED
def test_the_heavy_tails_of_two_groups_do_not_swamp_a_mean():
    groups = np.arange(24) % 2
    images = wells(24)[0]
    masks = images > np.where(groups, 1.7, 1.3)[:, None, None]  # a rare class has room to explode
    total = wrapped(images, masks, groups=groups).measure(IMAGES[:40], label=1).total()
    middle = np.median(total.draws)
    assert abs(total.mean - middle) < min(total.draws.mean() - middle, middle) / 2


def test_one_huge_ratio_does_not_swamp_the_mean_of_a_total():
    counts = Measured(np.full(19, 3), np.array(3.0), 0.5, False, np.append(np.full(18, 2), 1e4))
    total = measurement_of([counts] * 5, 0.9, is_single=False).total()
    assert (total.mean, total.low, total.high) == (30, 30, 150_000)


def test_dates_are_the_same_names_from_numpy_as_from_pandas(field):
    days = pd.Series(pd.to_datetime(["2024-01-02", "2024-01-01"])).astype("datetime64[ns]")
    measured = field.measure(IMAGES[:2])
    assert measured.total(by=days.to_numpy()).names == measured.total(by=days).names == sorted(days)


def test_annotators_are_no_groups():
    with pytest.raises(ValueError, match="not its annotator"):
        DiscoField().fit(IMAGES[:9].repeat(2, 0), MASKS[:9].repeat(2, 0), groups=["a", "b"] * 9)


def test_an_objects_noise_draws_no_rim_without_the_object():
    rows, columns = np.indices((40, 80))
    radii = np.hypot(rows - 20, columns % 40 - 20)
    chances = expit(2 - radii / 2)
    noise = SmoothNoise(USUAL_NOISE.shares, of_objects=1)
    probabilities = np.stack([1 - chances, chances], -1)
    draws = list(Drawing(noise).draws(probabilities, np.zeros((200, 2)), np.random.default_rng(0)))
    assert max(label(draw)[1] for draw in draws) == 2
    assert max(label(draw == 0)[1] for draw in draws) == 1
