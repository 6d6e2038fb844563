import numpy as np
import pytest

from pyro_disco import CategoryTests, DecisionTreeField

IMAGES, LABELS = np.zeros((4, 6, 6)), np.eye(6, dtype=int)[None].repeat(4, 0)


@pytest.mark.parametrize(
    ("images", "labels", "given", "message"),
    [
        (IMAGES, LABELS[:3], None, "labels has 3 entries for 4 images"),
        (IMAGES, LABELS[:, :5], None, r"labels\[0\] has shape \(5, 6\)"),
        (IMAGES * np.nan, LABELS, None, r"images\[0\] holds 36 NaN"),
        (IMAGES, LABELS / 2, None, r"labels\[0\] holds NaN, infinite or fractional"),
        (IMAGES, LABELS, LABELS + 1, r"given.* holds 2, which is not among the classes \[0, 1\]"),
    ],
)
def test_bad_training_data_is_refused_with_its_cause(images, labels, given, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeField(features=CategoryTests()).fit(images, labels, given)
