import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.special import ndtr

from pyro_disco import DecisionTreeField, DiscoField, Implicit, load, save, scored
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.storage import read_model_file, write_model_file
from tests.oracles import assert_counts_follow
from tests.segmentation.toys import cells, overconfident_network, seams_of
from tests.short import shorten_training
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = cells(48)
NEW_IMAGES, NEW_LABELS = cells(100, seed=1)
VALUES = np.array([3, 200], np.uint8)


def fit_briefly(model, *arguments):
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_training(monkeypatch)
        monkeypatch.setattr("pyro_disco.trees.training.oblivious.MAX_ROUNDS", 60)
        monkeypatch.setattr("pyro_disco.images.draws.noise_fit._MOST_SCORINGS", 25)
        return model.fit(*arguments)


@pytest.fixture(scope="module")
def trained():
    return fit_briefly(DiscoField(random_state=0, num_steps=150), IMAGES, VALUES[LABELS])


@pytest.fixture(scope="module")
def calibrated():
    return fit_briefly(DiscoField(overconfident_network(), random_state=0), IMAGES, VALUES[LABELS])


@pytest.fixture(scope="module")
def trees():
    dtf = DecisionTreeField(random_state=0, boosted_stages=1)
    return fit_briefly(dtf, IMAGES, VALUES[LABELS])


@pytest.fixture(params=["trained", "calibrated", "trees"])
def model(request):
    return request.getfixturevalue(request.param)


def test_intervals_of_areas_hold_on_new_images(model):
    measured = model.measure(NEW_IMAGES, "area", label=200)
    truths = NEW_LABELS.sum((1, 2))
    assert 0.8 <= np.mean((measured.low <= truths) & (truths <= measured.high)) <= 0.98
    report = model.evaluate(NEW_IMAGES, VALUES[NEW_LABELS])
    assert report.coverage.value == pytest.approx(0.9, abs=0.06)
    assert report.edges == pytest.approx(1, abs=0.25)
    best_possible = 2 * np.mean((ndtr(NEW_IMAGES / 0.25) - NEW_LABELS) ** 2)
    assert report.brier < 1.2 * best_possible
    assert model.validation_.brier == pytest.approx(report.brier, rel=0.4)
    assert not model.validation_.doubt()


@pytest.mark.long
@pytest.mark.full_training
def test_a_field_trained_as_users_do_is_accurate_and_honest():
    field = DiscoField(random_state=0).fit(*cells(100))
    images, labels = cells(300, seed=1)
    report = field.evaluate(images, labels)
    assert report.brier < 1.1 * 2 * np.mean((ndtr(images / 0.25) - labels) ** 2)
    assert report.coverage.value == pytest.approx(0.9, abs=0.04)
    assert report.image_coverage.value == pytest.approx(0.9, abs=0.07)


def test_the_fields_own_draws_would_not_have_held(trees):
    areas = trees(NEW_IMAGES[:40]).sample((39,)).sum((2, 3)).sort(0).values
    truths = torch.from_numpy(NEW_LABELS[:40].sum((1, 2)))
    assert ((areas[1] <= truths) & (truths <= areas[-2])).float().mean() < 0.7


def test_draws_have_the_predicted_frequencies_and_keep_given_labels(model):
    given = np.full((24, 24), -1)
    given[0] = np.tile(VALUES, 12)
    draws = model.sample(NEW_IMAGES[0], 1000, given)
    assert (draws.shape, draws.dtype) == ((1000, 24, 24), np.uint8)
    assert (draws[:, 0] == given[0]).all()
    probabilities = model.predict_proba(NEW_IMAGES[0], given)
    assert_counts_follow((draws == 200).sum(0), 1000, probabilities[..., 1])


def test_a_loaded_or_pickled_model_is_the_same(model, tmp_path):
    save(model, tmp_path / "model")
    network = torch.nn.Conv2d(1, 2, 1) if getattr(model, "network", None) else None
    for twin in (load(tmp_path / "model", network=network), pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin.sample(NEW_IMAGES[:2], 5), model.sample(NEW_IMAGES[:2], 5))
        assert repr(twin) == repr(model)
        assert twin.validation_ == model.validation_


def test_a_pickle_keeps_what_no_file_can(trees):
    twin = copy.deepcopy(trees).double().eval()
    twin.trust.requires_grad_(False)
    twin.note = "mine"
    twin.random_state = 7
    again = pickle.loads(pickle.dumps(twin))
    assert (again.note, again.random_state, again.training) == ("mine", 7, False)
    assert (again.trust.dtype, again.trust.requires_grad) == (torch.float64, False)
    assert torch.equal(again.weights[0], twin.weights[0])
    assert again.weights[0].requires_grad


def test_measure_agrees_with_measuring_the_draws_by_hand(calibrated):
    images = [NEW_IMAGES[0], NEW_IMAGES[1, :9]]
    draws = calibrated.sample(images, 39)
    pieces = [[[ndimage.label(one == v)[1] for v in VALUES] for one in drawn] for drawn in draws]
    counts = calibrated.measure(images, "count", num_samples=39)
    assert_array_equal(counts.draws, pieces)
    assert_array_equal(counts.low, np.sort(pieces, 1)[:, 1])
    row = calibrated.measure(images[0], lambda labels: (labels[0] == 200).sum(), num_samples=39)
    assert_array_equal(row.draws, (draws[0][:, 0] == 200).sum(1))
    assert repr(row).endswith(f"({row.low} to {row.high})")
    assert calibrated.measure(NEW_IMAGES[:0]).low.shape == (0, 2)
    assert calibrated.sample(NEW_IMAGES[:0], 3).shape == (0, 3, 24, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantity": "volume"}, '"size", "count" or a function'),
        ({"level": 90}, "a share below 1"),
        ({"level": 0.99, "num_samples": 100}, "at least 199"),
        ({"label": 1}, r"not among the classes \[3, 200\]"),
        ({"quantity": lambda labels: np.nan}, "NaN on a draw"),
    ],
)
def test_a_wrong_request_is_refused(calibrated, options, message):
    with pytest.raises(ValueError, match=message):
        calibrated.measure(NEW_IMAGES[0], **options)


def test_the_field_is_an_implicit_distribution_in_a_pyro_model(calibrated):
    source = calibrated(NEW_IMAGES[:3])
    assert isinstance(source, Implicit)

    def model(labels=None):
        with pyro.plate("images", 3):
            drawn = pyro.sample("labels", source, obs=labels)
            return pyro.deterministic("area", drawn.sum((-1, -2)), 0)

    predictive = pyro.infer.Predictive(model, num_samples=300, parallel=True)()
    expected = calibrated.predict_proba(NEW_IMAGES[:3])[..., 1]
    assert_counts_follow(predictive["labels"].sum(0).numpy(), 300, expected)
    spread = calibrated.measure(NEW_IMAGES[:3], label=200, num_samples=300).draws.std(1)
    assert_allclose(predictive["area"].float().std(0).flatten(), spread, rtol=0.25)

    trace = pyro.poutine.trace(scored(model, weight=1))
    right, wrong = (torch.from_numpy(truth) for truth in (NEW_LABELS[:3], NEW_LABELS[3:6]))
    assert trace.get_trace(right).log_prob_sum() > trace.get_trace(wrong).log_prob_sum()


def test_a_users_network_is_calibrated_and_left_as_it_was(calibrated):
    assert calibrated.parts_["network"] == pytest.approx(0.2, abs=0.05)
    assert calibrated.network.training
    assert torch.equal(calibrated.network.weight, overconfident_network().weight)
    assert "trained on other images" in repr(calibrated.validation_)


@pytest.mark.parametrize("form", ["one logit", "softmax", "grey as RGB"])
def test_other_forms_of_network_give_the_same_probabilities(calibrated, form):
    network = overconfident_network(3 if form == "grey as RGB" else 1)
    images = IMAGES[..., None].repeat(network.in_channels, -1)
    if form == "one logit":
        network.register_forward_hook(lambda module, inputs, logits: logits[:, 1:])
    elif form == "softmax":
        network.register_forward_hook(lambda module, inputs, logits: logits.double().softmax(1))
    field = DiscoField(network, random_state=0).fit(images, LABELS)
    assert_allclose(field.predict_proba(images[0]), calibrated.predict_proba(IMAGES[0]), atol=0.01)


def test_a_network_that_does_not_fit_is_refused(calibrated, trained, tmp_path):
    with pytest.raises(ValueError, match="each of the 2 classes"):
        DiscoField(torch.nn.Conv2d(1, 3, 1)).fit(IMAGES, LABELS)
    with pytest.raises(TypeError, match=r"trained torch\.nn\.Module"):
        DiscoField(lambda images: images)
    save(calibrated, tmp_path / "model")
    with pytest.raises(ValueError, match=r"load\(path, network=module\)"):
        load(tmp_path / "model")
    with pytest.raises(ValueError, match="other weights"):
        load(tmp_path / "model", network=torch.nn.Conv2d(1, 2, 3))


def test_intervals_that_no_noise_can_make_hold_are_withheld():
    """The calibration is held back, so the network stays sure of pixels that it gets wrong."""
    labels = LABELS.copy()
    labels[::2, :, :8] = 1
    network = overconfident_network()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("pyro_disco.images.draws.correction._PRIOR_PIXELS", 1e9)
        with pytest.warns(UserWarning, match="too narrow"):
            field = DiscoField(network, random_state=0).fit(IMAGES, labels)
    with pytest.warns(UserWarning, match="too narrow. They are withheld"):
        area = field.measure(IMAGES[0], label=1)
    assert np.isnan([area.low, area.high]).all()
    assert area.mean > 0


def test_five_images_are_enough_to_fit_and_too_few_to_check():
    field = DiscoField(random_state=0).fit(IMAGES[:5], LABELS[:5])
    assert (field.predict(NEW_IMAGES[:20]) == NEW_LABELS[:20]).mean() > 0.85
    assert "too few to know" in repr(field.validation_)
    with pytest.warns(UserWarning, match="too few to know"):
        field.measure(NEW_IMAGES[0])


def test_a_field_that_held_nothing_out_draws_by_its_sweeps_and_says_so():
    images, labels = blocks(4)
    dtf = quick_field().fit(images, labels)
    with pytest.warns(UserWarning, match="unchecked"):
        draws = dtf.sample(images[0], 400)
    assert_allclose(draws.mean(0), dtf.predict_proba(images[0])[..., 1], atol=0.1)


def test_a_hard_rule_keeps_the_sweeps():
    """Every column is all 0 or all 1, and the image says nothing."""
    labels = np.random.default_rng(0).integers(2, size=(120, 1, 8)).repeat(2, 1)
    dtf = quick_field(objective="contrastive").fit(0 * labels, labels)
    draws = dtf.sample(0 * labels[0], 200)
    assert (draws[:, 0] == draws[:, 1]).mean() > 0.9
    assert (draws[:, 0, 1:] == draws[:, 0, :-1]).mean() == pytest.approx(0.5, abs=0.1)


def test_ragged_sparse_images_with_given_labels_follow_pyros_seed():
    images = [image[: 20 + n % 5, n % 3 :] for n, image in enumerate(IMAGES[:16])]
    labels = [(image > 0).astype(np.uint8) for image in images]
    given = [np.where(np.arange(mask.shape[1]) < 4, mask, 9) for mask in labels]
    for mask in labels:
        mask[::3] = 9
    fits = []
    for _ in range(2):
        pyro.set_rng_seed(1)
        fits.append(DiscoField(ignore_label=9, num_steps=30).fit(images, labels, given))
    first, second = (field.predict_proba(images[1], given[1]) for field in fits)
    assert_array_equal(first, second)
    assert (first.argmax(-1) == (images[1] > 0)).mean() > 0.95
    with pytest.raises(ValueError, match="fitted with given="):
        fits[0].predict(images[1])


def test_volumes():
    volumes, labels = cells(9, (8, 12, 10))
    field = DiscoField(random_state=0, spatial_dims=3, num_steps=20).fit(volumes[:8], labels[:8])
    draws = field.sample(volumes[8], 5)
    assert draws.shape == (5, 8, 12, 10)
    assert (draws == labels[8]).mean() > 0.75


def test_patches_give_the_whole_images_probabilities(trained, monkeypatch):
    assert seams_of(trained, monkeypatch) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        "format_3/disco",
        "format_3/trees",
        "format_3/strokes",
        "format_4/disco",
        "format_4/trees",
        "format_4/encoder",
        "format_4/probe",
        "format_4/adapted",
    ],
)
def test_released_files_keep_their_probabilities_and_noise(name):
    folder = Path(__file__).parents[1]
    model = load(folder / f"{name}.safetensors")
    case = np.load(folder / f"{name}.npz")
    assert_allclose(model.predict_proba(case["image"]), case["probabilities"], atol=0.05)
    stored = read_model_file(folder / f"{name}.safetensors")[0]["settings"]["draws"]
    assert model._noise == SmoothNoise(tuple(stored["shares"]), stored.get("of_objects", 0))
    assert_array_equal(model.validation_.coverage.value, case["coverage"])
    if "total" in case:
        with warnings.catch_warnings(action="ignore"):  # these fits are poor
            measured = model.measure(cells(20, seed=4)[0], label=1)
        assert_allclose([measured.total().low, measured.total().high], case["total"], rtol=0.03)
        assert_allclose(measured.unlikeness, case["unlikeness"], rtol=1e-3)


@pytest.mark.parametrize(
    ("key", "value"),
    [("weights", {"other": 1}), ("biases", [0]), ("moves", [7]), ("expects_given", True)],
)
def test_inconsistent_settings_are_refused(key, value, tmp_path):
    header, arrays = read_model_file(Path(__file__).parents[1] / "format_3/disco.safetensors")
    header["settings"][key] = value
    write_model_file(tmp_path / "crafted", header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "crafted")


def test_a_network_that_runs_out_of_memory_raises_memory_error():
    field = DiscoField(overconfident_network()).fit(*cells(8))
    field.marginals.network.module.register_forward_hook(lambda *_: torch.empty(2**60))
    with pytest.raises(MemoryError, match="tiles"):
        field.predict(cells(1)[0])
