import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco import (
    CategoryTests,
    DecisionTreeField,
    DepthTests,
    FactorType,
    IntensityTests,
    load,
)
from pyro_disco.trees.model import prediction
from tests.trees.toys import blocks, cubes, discs, quick_field, volume_field


def test_the_default_field_learns_volumes(monkeypatch):
    monkeypatch.setattr("pyro_disco.trees.training.oblivious.MAX_ROUNDS", 80)
    volumes, labels = cubes(4)
    dtf = DecisionTreeField(
        features=IntensityTests(num_tests=16), spatial_dims=3, boosted_stages=1, progress=False
    )
    dtf.fit(volumes[:3], labels[:3])
    assert (
        (dtf.predict(volumes[3]) == labels[3]).mean()
        > 0.9
        > 0.8
        > ((volumes[3] > 0.5) == labels[3]).mean()
    )
    assert (
        dtf(volumes[2:]).shape() == dtf.predict(volumes[2:], method="map").shape == (2, 8, 12, 16)
    )


def test_a_volumes_tests_and_factors_reach_across_slices():
    volumes = np.random.default_rng(0).integers(2, size=(3, 6, 7, 8))
    labels = volumes[:, [1, 2, 3, 4, 5, 5]]
    tests = CategoryTests(max_offset=1, radii=[0], num_tests=100)
    assert_array_equal(
        volume_field(tests).fit(volumes[:2], labels[:2]).predict(volumes[2]), labels[2]
    )

    columns = np.broadcast_to(volumes[:, :1], volumes.shape)
    given = np.where(np.arange(6)[:, None, None] == 0, columns, -1)
    dtf = volume_field(tests, scale=1.0).fit(0 * columns[:2], columns[:2], given[:2])
    assert (dtf.predict(0 * columns[2], given[2], "map") == columns[2]).mean() > 0.95


def test_a_volumes_channels_may_come_first_or_last():
    volumes, labels = cubes(1)
    last = np.stack([volumes[0], -volumes[0]], -1)
    results = [
        volume_field().fit(volume, labels[0]).predict_proba(volume)
        for volume in (last, np.moveaxis(last, 3, 0))
    ]
    assert_array_equal(*results)


def test_thin_volumes_are_not_taken_for_channels():
    volumes, labels = (part[..., :4] for part in cubes(3))
    expected = volume_field().fit(list(volumes), list(labels)).predict(list(volumes))
    assert np.mean(expected == labels) > 0.75
    assert_array_equal(volume_field().fit(volumes, labels).predict(volumes), expected)
    assert_array_equal(
        volume_field().fit(volumes[:, None], labels[:, None]).predict(volumes[:, None]), expected
    )


def test_volumes_and_images_are_not_mistaken_for_each_other():
    volumes, labels = cubes(2)
    with pytest.raises(ValueError, match="spatial_dims=3"):
        quick_field().fit(volumes, labels)
    with pytest.raises(ValueError, match="spatial_dims=3"):
        DecisionTreeField([FactorType([(0, 0, 0)])])
    with pytest.raises(ValueError, match="no volumes"):
        volume_field(DepthTests()).fit(volumes, labels)
    with pytest.raises(ValueError, match="Pass a volume"):
        volume_field().fit(volumes, labels).predict(volumes[0, 0])


def test_a_volumes_file_of_format_2_keeps_its_energies():
    folder = Path(__file__).parents[1] / "format_2"
    dtf = load(folder / "volume.safetensors")
    case = np.load(folder / "volume.npz")
    assert_allclose(
        dtf(case["images"]).energy(dtf.encode(case["labels"])).detach(), case["energies"], rtol=1e-3
    )


class Lazy:
    """Makes each item when asked. One corner of one image has a class of its own."""

    def __init__(self, part):
        self.part = part

    def __len__(self):
        return 100

    def __getitem__(self, number):
        (image,), (labels,) = blocks(1, channels=1, noise=20, side=128, seed=number)
        if number == 77:
            image[:12, :12] = 0
            labels[:12, :12] = 5
        return (image.astype(float), labels)[self.part]


def test_a_lazy_sequence_is_learned_in_less_memory_than_it_takes():
    quick_field().fit(*blocks(2))  # so that compiling is not measured
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="learns from .* labelled patches"):
            dtf = quick_field(IntensityTests(max_offset=2), memory_gb=0.003).fit(Lazy(0), Lazy(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * 128**2 * 16 / 2
    predicted = dtf.predict(Lazy(0)[77])
    assert (predicted == Lazy(1)[77]).mean() > 0.97
    assert (predicted[:12, :12] == 5).mean() > 0.8


def test_halos_do_not_outvote_the_backgrounds_label():
    images, labels = discs([1000, 1200] * 2, side=96)
    with pytest.warns(UserWarning, match="labelled patches"):
        dtf = quick_field(DepthTests(max_offset=10, num_tests=10), memory_gb=0.002).fit(
            images, labels
        )
    assert_array_equal(dtf.predict(images) == 0, labels == 0)


def test_a_halo_covers_the_widest_box(monkeypatch):
    images, labels = blocks(2, channels=1, side=40)
    features = IntensityTests(max_offset=0, radii=[9], num_tests=10)
    dtf = DecisionTreeField([FactorType([(0, 0)])], features, objective="pseudolikelihood").fit(
        images, labels
    )
    expected = dtf.predict(images, method="map")
    monkeypatch.setattr(prediction, "LARGEST_WHOLE_IMAGE", 100)
    monkeypatch.setattr(prediction, "PATCHES", {2: (10, 1)})
    assert_array_equal(dtf.predict(images, method="map"), expected)


def test_pairs_get_a_message():
    images, labels = blocks(2)
    with pytest.raises(ValueError, match="pair, pass a sequence of each"):
        quick_field().fit(list(zip(images, labels, strict=True)), labels)


def test_memory_mapped_stacks_give_the_same_field(tmp_path):
    for name, part in zip("xy", blocks(4), strict=True):
        np.save(tmp_path / name, part)
    mapped = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy"]
    assert_array_equal(
        quick_field().fit(*mapped).predict_proba(mapped[0]),
        quick_field().fit(*blocks(4)).predict_proba(mapped[0]),
    )


@pytest.mark.parametrize("num_axes", [2, 3])
def test_patches_agree_with_the_whole_image_even_on_position_and_given_labels(
    num_axes, monkeypatch
):
    (images, labels), field = (
        (blocks(4, channels=1, side=40), quick_field())
        if num_axes == 2
        else (cubes(4), volume_field())
    )
    labels[..., :5] = 2
    given = np.where(np.random.default_rng(0).random(labels[0].shape) < 0.05, labels[0], -1)
    expected = field.fit(images, labels).predict_proba(images[0], given, num_chains=64)
    field.random_state = 1
    noise = abs(field.predict_proba(images[0], given, num_chains=64) - expected).mean()
    monkeypatch.setattr(prediction, "LARGEST_WHOLE_IMAGE", 100)
    monkeypatch.setattr(prediction, "PATCHES", {2: (12, 10), 3: (7, 4)})
    patched = field.predict_proba([images[0]], [given], num_chains=64)[0]
    assert abs(patched - expected).mean() < 1.3 * noise
    assert_array_equal(patched.argmax(-1)[given >= 0], given[given >= 0])
