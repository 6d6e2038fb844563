"""Small U-Nets for images and volumes, shaped to learn much in little CPU time."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, avg_pool3d, interpolate, pad

FEATURE_STRIDE = 4  # a head takes features for blocks of this many pixels along each axis

# Saved models hold weights of these shapes.
_WIDTHS = {2: (32, 48, 64, 96), 3: (16, 32, 48)}  # by the number of axes
_PIXEL_WIDTHS = {2: 16, 3: 8}
_FEW_LABELS = 4
_LAYERS: dict[int, tuple[type[nn.Conv2d | nn.Conv3d], type[nn.BatchNorm2d | nn.BatchNorm3d]]] = {
    2: (nn.Conv2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.BatchNorm3d),
}


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The least that every level can halve."""
    multiple = 2 ** len(_WIDTHS[len(shape)])
    return tuple(size + -size % multiple for size in shape)


class _Trunk(nn.Module):
    """Layers at full resolution would take most of the time, so the first layer halves it."""

    def __init__(self, num_channels: int, num_axes: int) -> None:
        super().__init__()
        self.num_axes = num_axes
        widths = _WIDTHS[num_axes]
        convolution, _ = _LAYERS[num_axes]
        self.stem = self._layer(num_channels, widths[0], size=4, stride=2)
        self.downs = nn.ModuleList(
            self._layer(*pair, size=2, stride=2) for pair in pairwise(widths)
        )
        self.encoders = nn.ModuleList(self._layer(width, width) for width in widths)
        self.ups = nn.ModuleList(
            convolution(coarse, fine, 1, bias=False) for fine, coarse in pairwise(widths)
        )
        self.decoders = nn.ModuleList(self._layer(width, width) for width in widths[:-1])

    @property
    def layout(self) -> torch.memory_format:
        """In which the CPU's convolutions are fastest."""
        return torch.channels_last if self.num_axes == 2 else torch.channels_last_3d

    def hidden_weights(self) -> list[Tensor]:
        """The kernels that neither read the image nor give the logits."""
        parts = nn.ModuleList([self.downs, self.encoders, self.ups, self.decoders])
        return [weight for weight in parts.parameters() if weight.dim() > 1]

    def _hidden(self, hidden: Tensor, additions: dict[int, Tensor]) -> Tensor:
        """At half the resolution. ``additions`` join the levels that number them."""
        skips = []
        for level, down in enumerate([self.stem, *self.downs]):
            hidden = down(hidden)
            if level in additions:
                hidden = hidden + additions[level]
            hidden = hidden + self.encoders[level](hidden)
            skips.append(hidden)
        for level in reversed(range(len(self.ups))):
            coarse = interpolate(self.ups[level](hidden), scale_factor=2)
            hidden = self.decoders[level](coarse.add_(skips.pop(level)))
        return hidden

    def _layer(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
        convolution, normalisation = _LAYERS[self.num_axes]
        padding = (size - stride + 1) // 2
        return nn.Sequential(
            convolution(inputs, outputs, size, stride, padding, bias=False),
            normalisation(outputs),
            nn.ReLU(inplace=True),
        )


class Head(_Trunk):
    """From (N, C, *shape), and perhaps an encoder's features, to logits (N, L, *shape).

    The shape must be a :func:`padded_shape`. One thin layer at full resolution places the edges.
    """

    def __init__(
        self, num_channels: int, num_labels: int, num_axes: int, num_features: int
    ) -> None:
        super().__init__(num_channels, num_axes)
        convolution, _ = _LAYERS[num_axes]
        widths = _WIDTHS[num_axes]
        width = _PIXEL_WIDTHS[num_axes]
        self.reader: nn.Module | None = (
            convolution(num_features, sum(widths[1:3]), 1, bias=False) if num_features else None
        )
        self.blocks = convolution(widths[0], width * 2**num_axes, 1, bias=False)
        self.pixels = convolution(num_channels, width, 3, padding=1)
        size = 3 if num_labels <= _FEW_LABELS else 1
        self.last = convolution(width, num_labels, size, padding=size // 2)
        nn.init.zeros_(self.last.weight)

    def forward(self, images: Tensor, features: Tensor | None = None) -> Tensor:
        images = images.contiguous(memory_format=self.layout)
        additions = {}
        if features is not None and self.reader is not None:
            read = self.reader(features.contiguous(memory_format=self.layout))
            fine, coarse = read.split(_WIDTHS[self.num_axes][1:3], 1)
            additions = {1: fine, 2: (avg_pool2d if self.num_axes == 2 else avg_pool3d)(coarse, 2)}
        blocks = self.blocks(self._hidden(images, additions))
        return self.last(self.pixels(images).add_(spread_blocks(blocks)).relu_())


def spread_blocks(blocks: Tensor) -> Tensor:
    """From (N, 2·2·C, H, W) to (N, C, 2H, 2W), with the channels last in memory. Or of volumes."""
    count, _, *shape = blocks.shape
    num_axes = len(shape)
    split = blocks.movedim(1, -1).reshape(count, *shape, *[2] * num_axes, -1)
    order = [place for axis in range(1, 1 + num_axes) for place in (axis, axis + num_axes)]
    pixels = split.permute(0, *order, -1).reshape(count, *(2 * size for size in shape), -1)
    return pixels.movedim(-1, 1)


class UNet(_Trunk):
    """The network in format 3, for any shape. It gives the logits of a block of pixels at once."""

    def __init__(self, num_channels: int, num_labels: int, num_axes: int) -> None:
        super().__init__(num_channels, num_axes)
        convolution, _ = _LAYERS[num_axes]
        size = 3 if num_labels <= _FEW_LABELS else 1
        outputs = num_labels * 2**num_axes
        self.head = convolution(_WIDTHS[num_axes][0], outputs, size, padding="same")

    def forward(self, images: Tensor) -> Tensor:
        shape = images.shape[2:]
        margins = zip(padded_shape(shape)[::-1], shape[::-1], strict=True)
        padded = pad(images, [n for full, size in margins for n in (0, full - size)], "replicate")
        blocks = self.head(self._hidden(padded.contiguous(memory_format=self.layout), {}))
        labels_last = blocks.unflatten(1, (-1, 2**self.num_axes)).transpose(1, 2).flatten(1, 2)
        return spread_blocks(labels_last)[:, :, *map(slice, shape)]
