"""The peer that an imaging user would train: a plain U-Net on mirrored crops, for a set time."""

import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, max_pool2d

WIDTHS = (16, 32, 48, 64)
RATE = 5e-3


def two_convolutions(inputs, outputs):
    def layer(width):
        convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*layer(inputs), *layer(outputs))


class PlainUNet(nn.Module):
    """It standardises its inputs itself."""

    def __init__(self, images, num_labels):
        super().__init__()
        self.scale, self.mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
        channels = images.shape[1], *WIDTHS
        self.encoders = nn.ModuleList(two_convolutions(*pair) for pair in pairwise(channels))
        self.decoders = nn.ModuleList(
            two_convolutions(coarse + fine, fine) for coarse, fine in pairwise(reversed(WIDTHS))
        )
        self.head = nn.Conv2d(WIDTHS[0], num_labels, 1)

    def forward(self, images):
        standard = ((images - self.mean) / self.scale).contiguous(memory_format=torch.channels_last)
        levels = [self.encoders[0](standard)]
        for encoder in self.encoders[1:]:
            levels.append(encoder(max_pool2d(levels[-1], 2)))
        hidden = levels.pop()
        for decoder in self.decoders:
            finer = levels.pop()
            hidden = decoder(torch.cat([interpolate(hidden, finer.shape[2:]), finer], 1))
        return self.head(hidden)


def channels_first(images):
    return (
        torch.from_numpy(np.stack([np.atleast_3d(image) for image in images])).float().movedim(3, 1)
    )


def random_crops(images, labels, rng):
    crop = [size if size <= 96 else 64 for size in labels.shape[1:]]
    batch = []
    for number in rng.integers(len(images), size=8 if np.prod(crop) <= 64**2 else 4):
        corner = rng.integers(np.subtract(labels.shape[1:], crop) + 1)
        window = tuple(map(slice, corner, corner + crop))
        pair = images[number, :, *window], labels[number, *window]
        batch.append([tensor.flip(-1) for tensor in pair] if rng.random() < 0.5 else pair)
    return map(torch.stack, zip(*batch, strict=True))


def train_unet(images, labels, seconds, seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    images = channels_first(images)
    labels = torch.from_numpy(np.stack(labels)).long()
    network = PlainUNet(images, int(labels.max()) + 1).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.01)
    start = time.process_time()
    while (progress := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * min(0.05 + 20 * progress, 1 - progress)
        inputs, truths = random_crops(images, labels, rng)
        optimizer.zero_grad()
        cross_entropy(network(inputs), truths, ignore_index=-1).backward()
        optimizer.step()
    return network.eval()


@torch.no_grad()
def unet_probabilities(network, images):
    return [
        network(channels_first([image]))[0].softmax(0).movedim(0, -1).numpy() for image in images
    ]
