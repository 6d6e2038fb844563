"""What is known of the axes of an image."""

from typing import NamedTuple

MOST_COLOURS = 4  # more channels are taken for feature maps


class Layout(NamedTuple):
    num_axes: int  # 2 for images, 3 for volumes
    channel_axis: int | None = None
    usual_shape: tuple[int, ...] | None = None  # of every training image, without its channels

    @property
    def forms(self) -> str:
        if self.num_axes == 2:
            return "an image (H, W) or (H, W, channels)"
        return "a volume (D, H, W) or (D, H, W, channels)"
