import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import label
from scipy.special import expit

from pyro_disco import DiscoField, load, save
from tests.benchmarks.recalibration import covered
from tests.segmentation.toys import wells

pytestmark = pytest.mark.filterwarnings("ignore:The 90% intervals of counts")

IMAGES, MASKS = wells(160, shape=(24, 24))
CHANCES = expit(8 * IMAGES)  # too sure, and too large
FORMS = {
    "one map": CHANCES,
    "8 bits": np.round(255 * CHANCES).astype(np.uint8),
    "the foreground first": np.stack([CHANCES, 1 - CHANCES], -1),
    "channels first": np.stack([1 - CHANCES, CHANCES], 1),
    "logits": 8 * IMAGES,
    "a mask": IMAGES > 0,
    "grey as RGB": np.stack([255 * (IMAGES > 0).astype(np.uint8)] * 3, -1),
    "a mask of 1 and 2": 2 - (IMAGES > 0).astype(np.uint8),
    "numbered objects": np.array([label(one > 0)[0] * (1 + n) for n, one in enumerate(IMAGES)]),
}


def fitted(maps, masks=MASKS):
    return DiscoField("probabilities", random_state=0).fit(maps[:60], masks[:60])


@pytest.mark.parametrize("form", FORMS)
def test_maps_and_masks_get_intervals_that_hold(form, tmp_path):
    maps = FORMS[form]
    field = fitted(maps)
    save(field, tmp_path / "model")
    twin = load(tmp_path / "model")
    measured = twin.measure(maps[60:], label=1)
    assert_array_equal(measured.draws[0], field.measure(maps[60], label=1).draws)
    truth = MASKS[60:].sum((1, 2))
    assert covered(measured.draws.T, truth).mean() == pytest.approx(0.9, abs=0.09)
    assert np.median((measured.high - measured.low) / truth) < 1
    assert (IMAGES[60:] > 0).sum() > 1.2 * truth.sum()
    assert measured.total().mean == pytest.approx(truth.sum(), rel=0.08)
    assert twin.network == "probabilities"


def test_a_mask_may_have_other_values_than_the_labels():
    truth = np.digitize(IMAGES + np.random.default_rng(0).normal(0, 0.1, (160, 1, 1)), [-0.5, 0.5])
    maps = np.array([7, 0, 3])[np.digitize(IMAGES, [-0.5, 0.5])]
    field = fitted(maps, truth)
    assert (field.predict(maps) == truth).mean() > 0.9
    with pytest.raises(ValueError, match="not a mask with a value for each class"):
        field.predict(maps[0] + 1)
    with pytest.raises(ValueError, match="some of the 3 classes"):
        fitted(CHANCES, truth)


def test_a_map_may_come_in_another_type_but_not_in_another_form():
    field = fitted(CHANCES)
    in_16_bits = np.round(65535 * CHANCES[:3].astype(float)).astype(np.uint16)
    assert_allclose(field.predict_proba(in_16_bits), field.predict_proba(CHANCES[:3]), atol=0.01)
    with pytest.raises(ValueError, match="not a map of probabilities"):
        field.predict(FORMS["logits"][0])
    holed = CHANCES[0].copy()
    holed[:3] = np.nan
    assert_array_equal(field.predict(holed) < 0, np.isnan(holed))


def test_blank_masks_of_different_images_err_apart():
    maps = IMAGES > 0.3
    maps[::3] = False
    field = fitted(maps)
    blanks = np.zeros((20, 24, 24), bool)
    first, second = (field.measure(blanks, label=1) for _ in range(2))
    assert len(np.unique(np.vstack([first.draws, second.draws]), axis=0)) == 40
    difference = first.total() - second.total()
    assert difference.low < 0 < difference.high
    assert_array_equal(fitted(maps).measure(blanks, label=1).draws, first.draws)


@pytest.mark.parametrize("form", ["a mask", "numbered objects"])
def test_a_model_of_masks_refuses_a_map_of_probabilities(form):
    with pytest.raises(ValueError, match="Export it from the tool alike"):
        fitted(FORMS[form]).measure(FORMS["8 bits"][60])
