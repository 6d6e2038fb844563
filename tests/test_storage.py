import os
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import SafetensorError

from pyro_disco import CategoryTests, DepthTests, load, save
from pyro_disco.storage import read_model_file, write_model_file
from tests.trees.toys import blocks, discs, quick_field

IMAGES, LABELS = blocks(4)
TASKS = {
    "intensity": (lambda: quick_field(boosted_stages=2), IMAGES, (255 * LABELS).astype(np.uint8)),
    "category": (lambda: quick_field(CategoryTests()), IMAGES[..., 0] // 100, LABELS.astype(bool)),
    "depth": (lambda: quick_field(DepthTests(far=8000)), *discs([3000, 4000], side=16)),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "field.safetensors"
    save(TASKS["intensity"][0]().fit(IMAGES, LABELS), path)
    return path


@pytest.mark.parametrize("name", TASKS)
def test_a_loaded_field_is_the_saved_one(name, tmp_path):
    make, images, labels = TASKS[name]
    dtf = make().fit(images, labels)
    save(dtf, tmp_path / "field")
    loaded = load(str(tmp_path / "field"))
    assert repr(loaded) == repr(dtf)
    assert_array_equal(loaded.predict_proba(images), dtf.predict_proba(images))
    assert loaded.predict(images).dtype == labels.dtype
    assert torch.equal(loaded.fit(images, labels).weights[0], dtf.weights[0])


@pytest.mark.parametrize("name", TASKS)
def test_files_of_format_1_keep_their_energies(name):
    folder = Path(__file__).parent / "format_1"
    dtf = load(folder / f"{name}.safetensors")
    case = np.load(folder / f"{name}.npz")
    assert_allclose(
        dtf(case["images"]).energy(dtf.encode(case["labels"])).detach(), case["energies"], rtol=1e-3
    )


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_cut_or_a_flipped_bit_is_refused(saved, tmp_path, where, cut):
    data = bytearray(saved.read_bytes())
    place = int(where**4 * len(data))  # often in the header
    data[place] ^= 1
    (tmp_path / "damaged").write_bytes(data[:place] if cut else data)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "damaged")


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("forest.1.left_children", 0, 10**6),
        ("forest.0.left_children", 2, 1),
        ("forest.0.roots", 0, -1),
        ("stage.0.level_thresholds", 0, np.nan),
        ("stage.1.level_tests", (0, 7, 3), 10**4),
        ("stage.1.level_tests", (0, 0, 4), 1),
        ("forest.1.tests", (0, 4), 2),
        ("forest.1.tests", (0, 1), 2**31 - 1),
        ("forest.1.offsets", (0, 0, 0), 5),
        ("forest.1.factor_types", 0, 9),
        ("forest.0.tables", 0, np.nan),
        ("classes", 0, 1),
    ],
)
def test_inconsistent_arrays_are_refused_despite_a_valid_checksum(
    saved, tmp_path, name, place, value
):
    header, arrays = read_model_file(saved)
    arrays[name][place] = value
    write_model_file(tmp_path / "crafted", header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "crafted")


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("intensity", ("features", "values", "value_range"), [0.0, {}]),
        ("intensity", ("features", "values", "value_range"), []),
        ("intensity", ("features", "values", "scales"), [[1.0]]),
        ("regressor", ("columns", "categories", 0), [[1]]),
        ("regressor", ("feature_names",), "x"),
    ],
)
def test_settings_of_the_wrong_type_are_refused_despite_a_valid_checksum(
    tmp_path, name, keys, value
):
    header, arrays = read_model_file(Path(__file__).with_name("format_1") / f"{name}.safetensors")
    reduce(getitem, keys[:-1], header["settings"])[keys[-1]] = value
    write_model_file(tmp_path / "crafted", header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "crafted")


@settings(max_examples=40)
@given(st.data())
def test_a_missing_or_reshaped_array_is_refused(saved, tmp_path, data):
    header, arrays = read_model_file(saved)
    name = data.draw(st.sampled_from(sorted(arrays)))
    array = arrays.pop(name)
    arrays |= data.draw(st.sampled_from([{}, {name: array[:-1]}, {name: array[None]}]))
    write_model_file(tmp_path / "crafted", header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "crafted")


def test_a_newer_format_asks_for_an_upgrade(saved, tmp_path):
    header, arrays = read_model_file(saved)
    write_model_file(tmp_path / "newer", header | {"version": 99}, arrays)
    with pytest.raises(ValueError, match=r"format 99\. Upgrade"):
        load(tmp_path / "newer")


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "field").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(load(saved), tmp_path / "field")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class Mine(CategoryTests):
        pass

    with pytest.raises(TypeError, match="Mine could not be loaded"):
        save(quick_field(Mine()).fit(LABELS, LABELS), tmp_path / "field")


def fail_to_map(*arguments):
    raise SafetensorError("Cannot allocate memory (os error 12)")


def panic(*arguments):
    raise type("PanicException", (BaseException,), {})("PyObject pointer is null")


def blame_the_file(*arguments):
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError:
        raise ValueError("its network is inconsistent") from None


@pytest.mark.parametrize(
    "allocate",
    [
        lambda *arguments: torch.empty(2**60, dtype=torch.uint8),
        lambda *arguments: np.empty(2**60, np.uint8),
        fail_to_map,
        panic,
        blame_the_file,
    ],
)
def test_a_lack_of_memory_is_not_called_damage(allocate, saved, monkeypatch):
    monkeypatch.setattr("pyro_disco.storage.from_stored_form", allocate)
    with pytest.raises(MemoryError, match="ran out of memory"):
        load(saved)
