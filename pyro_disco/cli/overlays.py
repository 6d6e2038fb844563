"""Draw an image with its predicted outlines, and the band in which the labels are in doubt."""

import numpy as np

from pyro_disco.images.data.exposure import levels_of, normalized
from pyro_disco.images.prediction import Prediction

_SURE = 0.95
_OUTLINE = (255, 230, 0)
_BAND = np.array([255, 0, 255])
_OPACITY = 0.4


def overlay_of(prediction: Prediction) -> np.ndarray:
    """(*shape, 3) uint8. A volume is outlined within its slices."""
    image, chances, labels = (
        prediction.original.pixels,
        prediction.probabilities,
        prediction.indices,
    )
    if (
        prediction.original.header.nifti and labels.ndim == 3
    ):  # whose slices lie along its last axis
        image, chances, labels = (one.swapaxes(0, 2) for one in (image, chances, labels))
    if image.shape[-1] != 3:
        image = normalized(image, levels_of(image)).mean(-1, keepdims=True)
    picture = np.nan_to_num(normalized(image, levels_of(image.reshape(-1, 1))))
    picture = np.broadcast_to(255 * picture.clip(0, 1), (*image.shape[:-1], 3)).astype(np.uint8)

    in_band = (labels >= 0) & (chances.max(-1) < _SURE)
    picture[in_band] = (1 - _OPACITY) * picture[in_band] + _OPACITY * _BAND
    labels = np.where(labels >= 0, labels, labels.max() + 1)
    for axis in (-2, -1):  # the outline lies on the side of the higher class or number
        along, colours = labels.swapaxes(axis, 0), picture.swapaxes(axis - 1, 0)
        colours[1:][along[1:] > along[:-1]] = _OUTLINE
        colours[:-1][along[:-1] > along[1:]] = _OUTLINE
    return picture
