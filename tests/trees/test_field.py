import copy
import pickle
import warnings

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import uniform_filter

import pyro_disco
from pyro_disco import (
    CategoryTests,
    DecisionTreeField,
    DepthTests,
    FactorGraph,
    FactorType,
    IntensityTests,
)
from tests.trees.toys import ACROSS, BLOCKS_FILL_WINDOWS, DOWN, UNARY, blocks, discs, quick_field


def brier(probabilities, labels):
    return ((probabilities - np.eye(probabilities.shape[-1])[labels]) ** 2).sum(-1).mean()


@pytest.fixture(scope="module")
def default_field():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", BLOCKS_FILL_WINDOWS)
        return DecisionTreeField(random_state=0, progress=False).fit(*blocks(40, 3, noise=80))


@pytest.mark.long
@pytest.mark.full_training
@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
def test_the_default_field_is_accurate_and_calibrated():
    default_field = DecisionTreeField(random_state=0).fit(*blocks(150, 3, noise=80))
    images, labels = blocks(200, 3, noise=80, seed=1)
    smoothed = [uniform_filter(images.mean(3), size, axes=(1, 2)) for size in range(1, 6)]
    filtered = max(
        (abs(means[..., None] - [70, 127.5, 185]).argmin(3) == labels).mean() for means in smoothed
    )
    probabilities = default_field.predict_proba(images)
    accuracy = (probabilities.argmax(3) == labels).mean()
    assert accuracy > filtered + 0.05
    # Another CPU's rounding acts like another seed. Over five seeds, these two figures have
    # means of 0.012 and 0.081, and sds of 0.006.
    assert abs(probabilities.max(3).mean() - accuracy) < 0.03
    assert brier(probabilities, labels) < 0.1
    assert probabilities.min() > 0
    assert_allclose(probabilities.sum(3), 1, atol=1e-5)
    assert_array_equal(default_field.predict(images), probabilities.argmax(3))


def test_what_was_chosen_is_shown(default_field):
    assert (default_field.features_.max_offset, default_field.features_.radii) == (16, (0, 1))
    assert all(kind.prior_scale > 0 for kind in default_field.factor_types_)
    assert "IntensityTests(max_offset=16" in repr(default_field)
    assert default_field.features is None


def test_predictions_agree_with_exact_inference_on_the_graph(default_field):
    image = blocks(1, 3, noise=80, seed=2)[0][0]
    given = np.ones((16, 16), int)
    given[5:8, 2:5] = -1
    graph = default_field(image, given)
    assert isinstance(graph, FactorGraph)
    assert_array_equal(default_field.predict(image, given, "map"), graph.map("exact").labels)
    estimate = default_field.predict_proba(image, given, num_chains=64, num_sweeps=2000)
    assert_allclose(estimate, graph.marginals("exact").detach(), atol=0.02)


def test_a_batch_gives_each_image_its_own_graph(default_field):
    images, labels = blocks(3, 3, seed=3)
    expected = [
        default_field(image).energy(truth).item()
        for image, truth in zip(images, labels, strict=True)
    ]
    assert_allclose(default_field(images).energy(labels).detach(), expected, rtol=1e-5)


def test_copies_and_other_thread_counts_predict_the_same(default_field):
    images = blocks(3, 3, seed=3)[0]
    expected = default_field.predict_proba(images)
    torch.set_num_threads(3 - min(torch.get_num_threads(), 2))
    for other in (copy.deepcopy(default_field), pickle.loads(pickle.dumps(default_field))):
        assert_array_equal(other.predict_proba(images), expected)


def test_fitting_follows_pyros_seed():
    fits = []
    for seed in (1, 1, 2):
        pyro.set_rng_seed(seed)
        fits.append(
            quick_field(random_state=None, objective="contrastive").fit(*blocks(6)).weights[0]
        )
    assert torch.equal(fits[0], fits[1])
    assert not torch.equal(fits[0], fits[2])


def test_depth_one_pair_trees_recover_an_ising_model():
    table = torch.tensor([[0.0, 0.6], [0.6, 0.0]])
    truth = FactorGraph.grid(
        energies=torch.zeros(40, 40, 2),
        pair_energies={(0, 1): table, (1, 0): 0 * table},
        num_sweeps=50,
    )
    labels = truth.sample((20,))
    types = [FactorType(offsets, 1, 1, 10.0) for offsets in (ACROSS, DOWN)]
    dtf = DecisionTreeField(types, objective="pseudolikelihood", subsample=0.5).fit(
        torch.zeros(20, 40, 40), labels
    )
    across, down = (float(t[0, 1] + t[1, 0] - t.trace()) / 2 for t in dtf.weights[0].detach())
    assert (across, down) == pytest.approx((0.6, 0), abs=0.06)


def test_the_convex_fit_is_stationary_under_autograd():
    images, labels = blocks(6)
    dtf = quick_field().fit(images, labels)
    penalty = sum(
        (weights**2).sum() / (2 * scale**2)
        for weights, scale in zip(dtf.weights, (1.0, 0.1), strict=True)
    )
    (penalty - dtf(images).pseudolikelihood().log_prob(labels).sum()).backward()
    assert max(weights.grad.abs().max() for weights in dtf.weights) < 0.05


def test_factors_of_three_pixels_learn_a_parity_that_pairs_cannot_see():
    labels = np.random.default_rng(0).integers(2, size=(60, 3, 12))
    labels[:, 2] = labels[:, 0] ^ labels[:, 1]
    images = np.zeros_like(labels)
    given = np.where(np.arange(3)[:, None] < 2, labels, -1)
    types = [FactorType([(0, 0), (1, 0), (2, 0)], 1, 1)]
    dtf = DecisionTreeField(types, CategoryTests(), progress=False).fit(
        images[:50], labels[:50], given[:50]
    )
    for method in ("mpm", "map"):
        assert_array_equal(dtf.predict(images[50:], given[50:], method), labels[50:])
    with pytest.raises(ValueError, match="fitted with given="):
        dtf.predict(images[50:])


@pytest.mark.full_training
@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
def test_refinement_improves_on_pseudolikelihood():
    train = blocks(60, channels=1, noise=120)
    images, labels = blocks(30, channels=1, noise=120, seed=1)
    features = IntensityTests(max_offset=0, radii=[0], position=False, num_tests=10)
    scores = [
        brier(quick_field(features, objective=o).fit(*train).predict_proba(images), labels)
        for o in ("contrastive", "pseudolikelihood")
    ]
    assert scores[0] < scores[1]


def test_svi_trains_the_weights():
    images, labels = blocks(6)
    dtf = quick_field().fit(images, labels)

    def model(image, flipped):
        pyro.module("dtf", dtf)
        pyro.sample("y", dtf(image).pseudolikelihood(), obs=dtf.encode(flipped))

    svi = pyro.infer.SVI(
        model, lambda *data: None, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO()
    )
    for step in range(90):
        svi.step(images[step % 6], 1 - labels[step % 6])
    assert (dtf.predict(images) == 1 - labels).mean() > 0.9


def test_scribbles_are_kept_and_spread():
    dtf = quick_field().fit(*blocks(30, channels=1, noise=120))
    image = blocks(1, channels=1, noise=120, seed=1)[0][0]
    given = np.full((16, 16), -1)
    beside = []
    for label in (0, 1):
        given[:, 8] = label
        probabilities = dtf.predict_proba(image, given)
        assert (probabilities[:, 8, label] == 1).all()
        beside.append(probabilities[:, 9, 1].mean())
    assert beside[1] > beside[0] + 0.1


def test_sparse_annotation_is_enough():
    images, labels = blocks(120)
    new_images, new_labels = blocks(10, seed=1)
    sparse = np.where(np.random.default_rng(0).random(labels.shape) < 0.15, labels, 255).astype(
        np.uint8
    )
    dtf = quick_field(ignore_label=255, objective="contrastive", boosted_stages=1)
    dtf.fit(images, sparse)
    assert dtf.classes_.tolist() == [0, 1]
    assert (dtf.predict(new_images) == new_labels).mean() > 0.97


def test_a_class_that_one_image_alone_has_is_learned(monkeypatch):
    monkeypatch.setattr("pyro_disco.trees.training.boosting.MAX_ROUNDS", 50)
    images, labels = blocks(12, noise=10)
    for holder in (3, 5):  # the first is in the held-out group
        own_images = images.copy()
        own_labels = labels.copy()
        own_images[holder, :8, :8] = (250, 0, 0)
        own_labels[holder, :8, :8] = 2
        dtf = DecisionTreeField(random_state=0, progress=False).fit(own_images, own_labels)
        new_image = images[0].copy()
        new_image[:8, :8] = (250, 0, 0)
        assert (dtf.predict(new_image)[:8, :8] == 2).mean() > 0.8


def test_one_small_image_is_enough_to_fit():
    images, labels = blocks(1, noise=10, side=12)
    assert (
        DecisionTreeField(random_state=0, progress=False)
        .fit(images[0], labels[0])
        .predict(images[0])
        == labels[0]
    ).mean() > 0.95


def test_depth_tests_carry_over_to_new_distances():
    types = [FactorType(UNARY, 3, 8), FactorType(DOWN, 1, 2)]
    dtf = DecisionTreeField(types, DepthTests(max_offset=20), objective="pseudolikelihood").fit(
        *discs([2000] * 10)
    )
    images, labels = discs([1100, 3500], seed=1)
    predicted = dtf.predict(images)
    assert (predicted[images == 0] == 0).all()
    assert all(
        (found == truth)[truth > 0].mean() > 0.9
        for found, truth in zip(predicted, labels, strict=True)
    )
    assert_array_equal(dtf.predict(np.where(images == 0, np.nan, images)), predicted)
    with pytest.raises(ValueError, match="same unit"):
        dtf.predict(images / 1000)


def test_an_unlabelled_background_has_no_factors_and_no_prediction():
    images, labels = discs([4000, 9000], side=16)
    dtf = quick_field(DepthTests(), ignore_label=0).fit(images, labels)
    assert_array_equal(dtf.predict(images) == 0, images == 0)
    estimate = dtf.predict_proba(images, num_chains=64, num_sweeps=500)
    assert_allclose(
        estimate[images > 0], dtf(images).marginals("exact").detach()[images > 0], atol=0.02
    )


def test_one_scribble_per_class_is_enough():
    labels = np.zeros((64, 64), int)
    scribbles = np.full((64, 64), -1)
    labels[:, 32:] = 1
    scribbles[18:30, 2:14] = 0
    scribbles[34:46, 50:62] = 1
    image = np.random.default_rng(0).normal(4 * labels)
    dtf = DecisionTreeField(
        features=IntensityTests(position=False, max_offset=2), random_state=0
    ).fit(image, scribbles)
    assert (
        dtf.predict(image) == labels
    ).mean() > 0.9  # holding out a whole class leaves it at chance


def test_long_factors_are_trained_on_few_images_or_else_named():
    labels = np.tile(np.random.default_rng(0).integers(2, size=(4, 32, 16)), 2)
    types = [FactorType([(0, 0), (0, 16)], max_depth=1), FactorType([(0, 0), (40, 0)], max_depth=1)]
    with pytest.warns(
        UserWarning, match=r"offsets \[\[\(0, 0\), \(40, 0\)\]\], so those learn nothing"
    ):
        dtf = DecisionTreeField(types, objective="pseudolikelihood").fit(0 * labels, labels)
    assert dtf.weights[0][0, 0, 1] > dtf.weights[0][0, 0, 0] + 1


def test_a_labelled_hole_in_a_depth_image():
    images, labels = discs([3000, 4000], side=16)
    images[:, 9, 8] = 0
    given = np.full_like(labels, -1)
    given[:, 9, 8] = 2
    dtf = quick_field(DepthTests()).fit(images, labels)
    assert dtf(images).pseudolikelihood().log_prob(labels).isfinite().all()
    assert (
        dtf.predict(images, given)[:, 9, 8].tolist()
        == dtf(images, given).map().labels[:, 9, 8].tolist()
        == [2, 2]
    )


def test_a_state_dict_loads_only_onto_its_own_trees(tmp_path):
    images, labels = blocks(3)
    dtf = quick_field().fit(images, labels)
    pyro_disco.save(dtf, tmp_path / "field")
    same = pyro_disco.load(tmp_path / "field")
    state = {
        name: tensor if "fingerprint" in name else 2 * tensor
        for name, tensor in dtf.state_dict().items()
    }
    same.load_state_dict(state)
    assert torch.equal(same.weights[0], 2 * dtf.weights[0])
    for other in (quick_field(random_state=1).fit(images, labels), quick_field()):
        with pytest.raises(ValueError, match="other trees"):
            other.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"which trees.*strict=False"):
        same.load_state_dict(dict(dtf.named_parameters()))
    same.load_state_dict(dict(dtf.named_parameters()), strict=False)
    assert torch.equal(same.weights[0], dtf.weights[0])


def test_no_images_give_no_predictions():
    images, labels = blocks(3)
    dtf = quick_field().fit(images, labels)
    assert dtf.predict(images[:0]).shape == dtf(images[:0]).sample().shape == (0, 16, 16)
    assert dtf.predict_proba(images[:0]).shape == (0, 16, 16, 2)
    assert dtf.predict([]) == []
