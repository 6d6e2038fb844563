"""Feature tests for depth images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from pyro_disco.runtime.checks import check_positive, warn
from pyro_disco.trees.compiled.layout import REFERENCE_DEPTH
from pyro_disco.trees.features.base import FeatureTests, sample_pixels
from pyro_disco.trees.features.planes import UNIT, Bank

_DEPTH_RANGE = 8  # the planes hold depths up to this many times the typical one
_CLIPPED_SHARE = 0.001


@dataclass(frozen=True, kw_only=True)
class DepthTests(FeatureTests):
    """The paper's test d(x₁ + u/d(x₁)) − d(x₂ + v/d(x₂)), whose offsets shrink with distance.

    Pixels without a positive, finite depth are background: they read as very far, and get no
    factors.

    :param max_offset: how far from its factor a test may look, in pixels at the median training
        depth.
    :param radii: of the boxes that a test may average over; 0 is a single pixel.
    :param position: whether tests may ask where in the image a pixel is.
    :param num_tests: the candidates tried at each node, each at up to 20 thresholds.
    :param far: depths from this on are background too.
    """

    position: bool | None = False
    far: float | None = None
    typical_depth: float = field(default=0.0, init=False)

    depth_plane: ClassVar[int | None] = 0
    takes_nan: ClassVar[bool] = True
    takes_infinity: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        far = None if self.far is None else check_positive("far", self.far)
        radii = sorted({0, *(self.radii or ())})  # plane 0 is the depth itself
        vars(self).update(far=far, radii=tuple(radii))

    @property
    def num_channels(self) -> int:
        return 1

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy that knows the typical depth.

        :param images: the training images, each (*shape, channel).
        """
        if images[0].ndim != 3:
            raise ValueError("DepthTests reads depth images, and no volumes. Use IntensityTests.")
        if images[0].shape[2] != 1:
            raise ValueError(
                f"images has {images[0].shape[2]} channels, but DepthTests takes one, the depth."
            )
        foreground = [image[~self.background_of(image)][None] for image in images]
        if not any(part.size for part in foreground):
            raise ValueError(
                "images has no foreground. DepthTests needs positive, finite depths, below far "
                "if it is set."
            )
        typical_depth = float(np.median(sample_pixels(foreground)))
        calibrated = self._with_scales(images, (0,)).with_measurements(typical_depth=typical_depth)
        if fault := calibrated._clipping("images", sample_pixels(foreground)):
            raise ValueError(fault)
        return calibrated

    def check(self, name: str, image: np.ndarray) -> None:
        """Refuse depths that seem to be in another unit.

        :param name: of the image, for the message.
        :param image: (*shape, channel).
        """
        depths = image[np.isfinite(image) & (image > 0)]
        if not len(depths):
            return
        near = depths[depths < (self.far or np.inf)]
        depth = float(np.median(near if len(near) else depths))
        highest_ratio = _DEPTH_RANGE if len(near) else _DEPTH_RANGE**2
        if not 1 / _DEPTH_RANGE**2 < depth / self.typical_depth < highest_ratio:
            raise ValueError(
                f"{name} has a median depth of {depth:.4g}, but the field was fitted near "
                f"{self.typical_depth:.4g}. Use the same unit as in training."
            )
        if fault := self._clipping(name, near):
            warn(fault)

    def background_of(self, image: np.ndarray) -> np.ndarray:
        """(H, W): the pixels without a positive depth below ``far``.

        :param image: (H, W, 1).
        """
        return ~((image[..., 0] > 0) & (image[..., 0] < (self.far or np.inf)))

    def _clipping(self, name: str, depths: np.ndarray) -> str:
        farthest = _DEPTH_RANGE * self.typical_depth
        if (share := np.count_nonzero(depths > farthest) / max(depths.size, 1)) <= _CLIPPED_SHARE:
            return ""
        return (
            f"{name} has {share:.1%} of its depths beyond {farthest:.4g}, {_DEPTH_RANGE} times "
            "the median of training, and DepthTests cannot tell those apart. Set far= if they "
            "are background, or else use IntensityTests on the depths' logarithms."
        )

    def _channels(self, image: np.ndarray) -> np.ndarray:
        depth = np.where(
            self.background_of(image)[..., None], _DEPTH_RANGE, image / self.typical_depth
        )
        return depth * (REFERENCE_DEPTH / UNIT)

    def _bank(self) -> Bank:
        return Bank(0, 1, self.radii or (), self.max_offset or 0, signs=(-1,))
