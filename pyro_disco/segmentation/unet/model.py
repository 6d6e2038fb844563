"""A small U-Net for images and volumes, shaped to learn much in little CPU time."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

# Saved models hold weights of these shapes.
_WIDTHS = {2: (32, 48, 64, 96), 3: (16, 32, 48)}  # by the number of axes
_FEW_LABELS = 4
_LAYERS: dict[int, tuple[type[nn.Conv2d | nn.Conv3d], type[nn.BatchNorm2d | nn.BatchNorm3d]]] = {
    2: (nn.Conv2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.BatchNorm3d),
}


class UNet(nn.Module):
    """From (N, C, *shape) to logits (N, L, *shape), for any shape.

    Layers at full resolution would take most of the time, so the first layer halves it, and the
    last gives the logits of a block of pixels at once.
    """

    def __init__(self, num_channels: int, num_labels: int, num_axes: int) -> None:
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
        head_size = 3 if num_labels <= _FEW_LABELS else 1
        self.head = convolution(widths[0], num_labels * 2**num_axes, head_size, padding="same")
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        shape = images.shape[2:]
        hidden = self._padded(images)
        skips = []
        for down, encoder in zip([self.stem, *self.downs], self.encoders, strict=True):
            hidden = down(hidden)
            hidden = hidden + encoder(hidden)
            skips.append(hidden)
        for level in reversed(range(len(self.ups))):
            coarse = interpolate(self.ups[level](hidden), scale_factor=2)
            hidden = self.decoders[level](skips[level] + coarse)
        logits = self._blocks_to_pixels(self.head(hidden))
        unpadded = [slice(size) for size in shape]
        return logits[:, :, *unpadded]

    @property
    def layout(self) -> torch.memory_format:
        """In which the CPU's convolutions are fastest."""
        return torch.channels_last if self.num_axes == 2 else torch.channels_last_3d

    def hidden_weights(self) -> list[Tensor]:
        """The kernels that neither read the image nor give the logits."""
        parts = nn.ModuleList([self.downs, self.encoders, self.ups, self.decoders])
        return [weight for weight in parts.parameters() if weight.dim() > 1]

    def _layer(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
        convolution, normalisation = _LAYERS[self.num_axes]
        padding = (size - stride + 1) // 2
        return nn.Sequential(
            convolution(inputs, outputs, size, stride, padding, bias=False),
            normalisation(outputs),
            nn.ReLU(inplace=True),
        )

    def _padded(self, images: Tensor) -> Tensor:
        multiple = 2 ** len(self.encoders)
        amounts = [
            margin for size in reversed(images.shape[2:]) for margin in (0, -size % multiple)
        ]
        return pad(images, amounts, "replicate").contiguous(memory_format=self.layout)

    def _blocks_to_pixels(self, blocks: Tensor) -> Tensor:
        count, _, *shape = blocks.shape
        split = blocks.reshape(count, -1, *[2] * self.num_axes, *shape)
        order = [
            place for axis in range(2, 2 + self.num_axes) for place in (axis + self.num_axes, axis)
        ]
        return split.permute(0, 1, *order).reshape(count, -1, *(2 * size for size in shape))
