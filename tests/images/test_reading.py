import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pyro_disco import CategoryTests, DecisionTreeField, FactorType, IntensityTests
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(8)
GREY = blocks(8, channels=1)[0]


def with_alpha(images, alpha=255):
    return np.concatenate([images, np.full_like(images[..., :1], alpha)], -1)


@pytest.fixture(scope="module")
def colour_field():
    return quick_field().fit(IMAGES, LABELS)


@pytest.fixture(scope="module")
def grey_field():
    return quick_field().fit(GREY, LABELS)


COLOUR_FORMS = {
    "list": list,
    "torch": torch.from_numpy,
    "PIL": lambda images: [Image.fromarray(image) for image in images],
    "float": lambda images: images.astype(np.float32),
    "non-contiguous": lambda images: np.asfortranarray(images[:, ::-1])[:, ::-1],
    "channels first": lambda images: torch.from_numpy(images).permute(0, 3, 1, 2),
    "RGBA": with_alpha,
    "RGB and RGBA": lambda images: [with_alpha(images[0]), *images[1:]],
}
GREY_FORMS = {
    "one channel": lambda images: images[..., None],
    "one channel first": lambda images: images[:, None],
    "stored as RGB": lambda images: images[..., None].repeat(3, -1),
    "nested lists": lambda images: images.tolist(),
}


@pytest.mark.parametrize("name", [*COLOUR_FORMS, *GREY_FORMS])
def test_every_form_of_image_gives_the_same_field(name, colour_field, grey_field):
    clean, images = (colour_field, IMAGES) if name in COLOUR_FORMS else (grey_field, GREY)
    other = (COLOUR_FORMS | GREY_FORMS)[name](images)
    expected = clean.predict_proba(images)
    assert_array_equal(np.stack(list(clean.predict_proba(other))), expected)
    assert_array_equal(quick_field().fit(other, LABELS).predict_proba(images), expected)


@pytest.mark.parametrize("scaled", [IMAGES / 255, IMAGES.astype(np.uint16) * 257])
def test_the_scale_of_the_values_does_not_matter(scaled, colour_field):
    energies = quick_field().fit(scaled, LABELS)(scaled).energy(LABELS)
    assert_allclose(energies.detach(), colour_field(IMAGES).energy(LABELS).detach(), rtol=1e-3)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([0, 255], np.uint8),
        np.array([False, True]),
        np.array([3, 12]),
        np.array([-5.0, 7.0]),
    ],
)
def test_label_values_come_back_as_they_came(classes, colour_field):
    dtf = quick_field().fit(IMAGES, classes[LABELS])
    assert dtf.predict(IMAGES).dtype == classes.dtype
    assert_array_equal(dtf.predict(IMAGES), classes[colour_field.predict(IMAGES)])
    assert_array_equal(dtf.encode(classes[LABELS]), LABELS)
    assert dtf.decode([1, -1, 0]).tolist() == [classes[1], -1, classes[0]]


def test_label_images_from_files(colour_field):
    paletted = [Image.fromarray(labels.astype(np.uint8)).convert("P") for labels in LABELS]
    for labels in (paletted, torch.from_numpy(LABELS)[:, None], LABELS[..., None].repeat(3, -1)):
        assert torch.equal(quick_field().fit(IMAGES, labels).weights[1], colour_field.weights[1])


def test_the_form_of_the_input_decides_the_form_of_the_output():
    images, labels = (
        [entry[: 8 + n, n:] for n, entry in enumerate(part)] for part in (IMAGES, LABELS)
    )
    dtf = quick_field().fit(images, labels)
    assert [predicted.shape for predicted in dtf.predict(images)] == [
        truth.shape for truth in labels
    ]
    assert dtf.predict(IMAGES).shape == (8, 16, 16)
    assert dtf.predict(Image.fromarray(images[3])).shape == dtf(images[3]).event_shape == (11, 13)
    assert dtf.predict_proba(IMAGES[0].transpose(2, 0, 1)).shape == (16, 16, 2)
    assert dtf.predict(IMAGES[0, :1, :1]).shape == (1, 1)


def test_categories_may_be_booleans_or_colours():
    expected = quick_field(CategoryTests()).fit(GREY > 128, LABELS).predict(GREY > 128)
    coloured = np.array([[0, 9, 9], [200, 0, 0]], np.uint8)[(GREY > 128).astype(int)]
    dtf = quick_field(CategoryTests()).fit(coloured, LABELS)
    assert_array_equal(dtf.predict(coloured), expected)
    with pytest.raises(ValueError, match="fitted on the categories"):
        dtf.predict(coloured // 2)


def test_feature_maps_of_many_channels():
    maps = torch.randn(8, 12, 16, 16)
    maps[:, 7] += 4 * torch.from_numpy(LABELS)
    assert (
        quick_field(IntensityTests(num_tests=200)).fit(maps, LABELS).predict(maps) == LABELS
    ).mean() > 0.97


@pytest.mark.parametrize(
    ("images", "labels", "given", "message"),
    [
        (IMAGES, LABELS[:3], None, "labels has 3 entries for 8 images"),
        (
            IMAGES,
            LABELS[:, :5],
            None,
            r"images\[0\] has shape \(16, 16, 3\), but its labels have \(5, 16\)",
        ),
        ([], [], None, r"labels has shape \(0,\)"),
        (IMAGES * np.nan, LABELS, None, "Label pixels that are not NaN"),
        (IMAGES + np.inf, LABELS, None, r"images\[0\] holds 768 infinite"),
        ([IMAGES[0] / 255, *IMAGES[1:]], LABELS, None, "mixes value ranges"),
        (IMAGES, LABELS / 2, None, r"labels\[0\] holds NaN, infinite or fractional"),
        (IMAGES, IMAGES, None, "2,046 classes .* the images come first"),
        (IMAGES, np.eye(3)[LABELS], None, r"labels\[0\] .* is one-hot"),
        (IMAGES, 2 * LABELS - 1, None, "1 classes beside ignore_label=-1"),
        (
            IMAGES,
            LABELS,
            LABELS + 1,
            r"given\[0\] holds 2, which is not among the classes \[0, 1\]",
        ),
        (IMAGES, LABELS, LABELS, "No labelled pixel is left"),
        (IMAGES, LABELS, GREY > 128, r"given\[0\] contradicts labels\[0\].* not a mask"),
    ],
)
def test_bad_training_data_is_refused_with_its_cause(images, labels, given, message):
    with pytest.raises(ValueError, match=message):
        quick_field().fit(images, labels, given)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (
            IMAGES / 255,
            "float values from 0 to 1, but the field was fitted on uint8 values from 0 to 255",
        ),
        (IMAGES.astype(np.uint16) * 257, "uint16 values"),
        ((IMAGES - IMAGES.mean()) / IMAGES.std(), "Scale it as the training images were"),
        (GREY[0], "1 channels .* the training images have 3"),
        (GREY, "channels .* the training images have 3"),
        (with_alpha(IMAGES, 128), "4 channels"),
    ],
)
def test_images_unlike_the_training_ones_are_refused(images, message, colour_field):
    with pytest.raises(ValueError, match=message):
        colour_field.predict(images)


def test_other_likely_mistakes_get_a_message(grey_field):
    with pytest.raises(ValueError, match=r"3 channels .* have 1"):
        grey_field.predict(IMAGES[0])
    with pytest.warns(match="no interval"), pytest.warns(match="Scale it as"):
        quick_field().fit(IMAGES / 255, LABELS).predict(IMAGES[0] / 1.0)
    with pytest.raises(ValueError, match="too many for CategoryTests"):
        quick_field(CategoryTests()).fit(IMAGES, LABELS)
    with pytest.raises(ValueError, match=r"not fitted\. Call fit"):
        DecisionTreeField().predict(IMAGES)
    with pytest.raises(ValueError, match="a pair lists both pixels"):
        FactorType([(0, 1)])
    with pytest.raises(TypeError, match="Pass IntensityTests"):
        DecisionTreeField(features=CategoryTests)


def test_an_open_channel_axis_is_asked_for():
    cubes = np.random.default_rng(0).normal(size=(8, 16, 16, 16))
    with pytest.raises(ValueError, match="channel_axis"):
        quick_field().fit(cubes, LABELS)
    first = quick_field(channel_axis=0).fit(cubes, LABELS)
    last = quick_field(channel_axis=-1).fit(np.moveaxis(cubes, 1, 3), LABELS)
    assert torch.equal(first.weights[0], last.weights[0])
    assert first.predict(cubes[0, :, :12]).shape == (12, 16)


def test_what_fit_accepts_predict_accepts(grey_field):
    mixed = [IMAGES[0, ..., 0], *IMAGES[1:]]
    assert len(quick_field().fit(mixed, LABELS).predict(mixed)) == 8
    assert_array_equal(grey_field.predict(GREY[:1].repeat(3, 0)), grey_field.predict(GREY[0]))


def test_masked_labels_and_another_bit_depth_are_refused():
    with pytest.raises(ValueError, match=r"labels\[0\] has masked entries"):
        quick_field().fit(IMAGES, np.ma.array(LABELS, mask=GREY > 100))
    with pytest.raises(ValueError, match="uint8 values"):
        quick_field().fit(IMAGES.astype(np.uint16) * 16, LABELS).predict(IMAGES)


def test_labels_that_change_between_reads_are_refused():
    class Augmented:
        rng = np.random.default_rng(0)

        def __len__(self):
            return len(LABELS)

        def __getitem__(self, number):
            return np.rot90(LABELS[number], self.rng.integers(4))

    with pytest.raises(ValueError, match="changed between two reads"):
        quick_field().fit(IMAGES, Augmented())


def test_a_lack_of_memory_is_found_before_the_work_starts(grey_field, monkeypatch):
    monkeypatch.setattr("pyro_disco.runtime.memory.memory_left", lambda: 2e8)
    monkeypatch.setattr(DecisionTreeField, "_solve", lambda *_, **__: pytest.fail("it began"))
    with pytest.raises(MemoryError, match=r"Labelling images would take .* tiles"):
        grey_field.predict(np.zeros((1000, 1000), np.uint8))
