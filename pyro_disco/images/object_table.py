"""A row for each object that a model finds in an image."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.ndimage import binary_erosion

from pyro_disco.images.measures.objects import Sightings
from pyro_disco.images.prediction import Prediction


def columns_of_objects(num_axes: int, channels: Sequence[Any]) -> list[str]:
    """Channels go by their numbers unless their names tell them apart."""
    are_named = all(channels) and len(set(channels)) == len(channels)
    return [
        *("object", "chance", "area", "area_low", "area_high"),
        *("size", "size_low", "size_high", "unit"),
        *(f"centre_{axis}" for axis in range(num_axes)),
        *(f"intensity_{name}" for name in (channels if are_named else range(len(channels)))),
        "touches_border",
    ]


def describe_objects(
    prediction: Prediction, draws: Iterable[np.ndarray], level: float, unit: str
) -> list[np.ndarray]:
    """The columns. What is not known, or is withheld, is NaN."""
    from skimage.measure import regionprops  # it takes a while, and classes need none of it

    assert prediction.drawing.parting is not None
    doubt, original = prediction.drawing.parting.doubt, prediction.original
    objects = prediction.indices
    sightings = Sightings.of(objects, draws)
    chances, low, high = doubt.chances(sightings), *doubt.intervals(sightings, level)
    if prediction.is_withheld():
        chances = low = high = np.full(len(chances), np.nan)
    areas = [sightings.areas, low, high]
    spacing = original.spacing and original.spacing.in_unit(unit)
    sizes = [(spacing.pixel_size if spacing else np.nan) * column for column in areas]
    regions = regionprops(objects.clip(0))
    centres = np.reshape([region.centroid for region in regions], (-1, objects.ndim))
    intensities = [original.pixels[region.slice][region.image].mean(0, float) for region in regions]
    # Where the data end, an object may be cut off too.
    at_border = objects[~binary_erosion(objects >= 0)]
    return [
        prediction.code.decode(sightings.numbers),
        chances,
        *areas,
        *sizes,
        np.full(len(regions), spacing.unit_of_size if spacing else ""),
        *centres.T,
        *np.reshape(intensities, (-1, original.pixels.shape[-1])).T,
        np.isin(sightings.numbers, at_border),
    ]
