"""From an image of any size and channels to a backbone's features, reduced to a few."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.data.patches import Window
from pyro_disco.runtime.checks import require
from pyro_disco.runtime.ranks import current_team
from pyro_disco.runtime.threads import stop_if_cancelled
from pyro_disco.segmentation.encoder.backbone import Backbone
from pyro_disco.segmentation.encoder.content import Content
from pyro_disco.segmentation.encoder.feature_map import FeatureMap
from pyro_disco.trees.features.base import sample_pixels

_NUM_FEATURES = 160
_WINDOW = 18  # cells across, about as in pretraining. Attention makes a larger one dearer.
_OVERLAP = 2  # cells
_FINEST_CELL = 6.0  # pixels
_AFFORDABLE_CELLS = 80_000  # in all the training images
_WINDOWS_TO_SURVEY = 24
_SLICES_IN_A_CELL = 2
_FARTHEST_COLOUR = 4  # standard deviations
_MEMORY = 2**28  # bytes
_ARRAYS = ("colours", "centre", "components")
_BLOCKS = "encoder.blocks"
_WEIGHTS = "backbone."


@dataclass(frozen=True, eq=False)
class Encoder:
    backbone: Backbone
    standardize: Standardization
    cell: float  # how many of the image's pixels a patch spans
    colours: np.ndarray  # (channel, 3)
    centre: np.ndarray  # (backbone's feature,)
    components: np.ndarray  # (backbone's feature, feature)
    memory: dict[bytes, FeatureMap] | None = None  # of the first images that it sees
    content: Content | None = None  # of the training images
    depth: int = _SLICES_IN_A_CELL

    @classmethod
    def fit(
        cls,
        backbone: Backbone,
        standardize: Standardization,
        images: Sequence[np.ndarray],
        cells_across: float = _WINDOW,
        finest_cell: float = _FINEST_CELL,
        by_slices: bool = False,
    ) -> Self:
        """It sees no label. Small images are enlarged to so many cells, if that is affordable."""
        side = np.median([math.sqrt(math.prod(image.shape[-3:-1])) for image in images])
        affordable = math.sqrt(sum(image[..., 0].size for image in images) / _AFFORDABLE_CELLS)
        cell = float(min(max(side / cells_across, affordable, finest_cell), backbone.patch))
        colours = _three_colours(standardize(sample_pixels(images)))
        depth = 1 if by_slices else _SLICES_IN_A_CELL
        bare = cls(backbone, standardize, cell, colours, np.empty(0), np.empty(0), depth=depth)
        windows = [(image, window) for image in images for window in bare._windows(image)]
        some = np.unique(np.linspace(0, len(windows) - 1, _WINDOWS_TO_SURVEY).astype(int))
        sample = torch.cat([bare._encode(*windows[place]).flatten(0, -2) for place in some])
        centre, components = _principal_components(sample, backbone.widths)
        return replace(bare, centre=centre.numpy(), components=components.numpy())

    def of_first_rank(self) -> Self:
        """Rounding may turn another rank's components."""
        team = current_team()
        first = team.gather({name: getattr(self, name) for name in _ARRAYS})[0]
        return replace(self, memory=None, **first) if team.rank else self

    def remembering(self) -> Self:
        return replace(self, memory={})

    @property
    def num_features(self) -> int:
        return self.components.shape[1]

    def __call__(self, image: np.ndarray) -> FeatureMap:
        """From (*shape, channel)."""
        if self.memory is None:
            return self._features(image)
        key = digest_of(image)
        features = self.memory.get(key) or self._features(image)
        if sum(one.values.nbytes for one in (self.memory | {key: features}).values()) <= _MEMORY:
            self.memory[key] = features
        return features

    def _features(self, image: np.ndarray) -> FeatureMap:
        """Windows overlap and fade into each other, to leave no seam."""
        grid = self._grid(image)
        centre, components = torch.from_numpy(self.centre), torch.from_numpy(self.components)
        sums = centre.new_zeros((*grid, self.num_features))
        totals = centre.new_zeros((*grid, 1))
        for window in self._windows(image):
            stop_if_cancelled()
            rows, columns = (_fading(part.stop - part.start) for part in window[-2:])
            weights = torch.from_numpy(np.outer(rows, columns)[..., None])
            sums[window] += weights * ((self._encode(image, window) - centre) @ components)
            totals[window] += weights
        steps = np.divide(image.shape[:-1], grid)
        return FeatureMap(sums.div_(totals).half(), steps, np.zeros(len(grid)))

    def save(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "name": self.backbone.name,
            "config": self.backbone.config,
            "cell": self.cell,
            "depth": self.depth,
        }
        arrays = {f"encoder.{name}": getattr(self, name) for name in _ARRAYS}
        if self.content:
            arrays[_BLOCKS], *settings["content"] = self.content
        return settings, arrays | {_WEIGHTS + k: v for k, v in self.backbone.weights.items()}

    @classmethod
    def load(
        cls, standardize: Standardization, settings: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> Self:
        weights = {k.removeprefix(_WEIGHTS): v for k, v in arrays.items() if k.startswith(_WEIGHTS)}
        backbone = Backbone(str(settings["name"]), settings["config"], weights)
        own = colours, centre, components = [arrays[f"encoder.{name}"] for name in _ARRAYS]
        require(all(one.dtype == np.float32 and np.isfinite(one).all() for one in own), "encoder")
        require(colours.shape == (len(standardize.means), 3) and components.ndim == 2, "encoder")
        require(centre.shape == components.shape[:1] == (sum(backbone.widths),), "encoder")
        require(1 <= settings["cell"] <= backbone.patch, "encoder")
        content = None
        if _BLOCKS in arrays:
            blocks, (usual, side) = arrays[_BLOCKS], settings["content"]
            content = Content(blocks, float(usual), int(side))
            require(blocks.size and blocks.shape[1:] == components.shape[1:], "encoder")
            require(np.isfinite(blocks).all() and 0 < usual < math.inf and side >= 1, "encoder")
        cell, depth = float(settings["cell"]), int(settings.get("depth", _SLICES_IN_A_CELL))
        require(depth >= 1, "encoder")
        return cls(backbone, standardize, cell, colours, centre, components, None, content, depth)

    def _grid(self, image: np.ndarray) -> tuple[int, ...]:
        steps = (self.depth, self.cell, self.cell)[1 - image.ndim :]
        counts = (round(size / step) for size, step in zip(image.shape, steps, strict=False))
        return tuple(max(count, 1) for count in counts)

    def _windows(self, image: np.ndarray) -> Iterator[Window]:
        """Of cells. In a volume, each is one cell deep."""
        *depth, height, width = self._grid(image)
        slices = [[slice(place, place + 1) for place in range(size)] for size in depth]
        return product(*slices, _overlapping(height), _overlapping(width))

    def _encode(self, image: np.ndarray, window: Window) -> Tensor:
        """(rows, columns, backbone's feature)"""
        steps = np.divide(image.shape[:-1], self._grid(image))
        pixels = tuple(
            slice(round(part.start * step), max(round(part.stop * step), 1))
            for part, step in zip(window, steps, strict=True)
        )
        standard = self.standardize(image[pixels])
        plane = standard.mean(0) if image.ndim == 4 else standard
        colours = (plane @ self.colours).clip(-_FARTHEST_COLOUR, _FARTHEST_COLOUR)
        grid = tuple(part.stop - part.start for part in window[-2:])
        return self.backbone(torch.from_numpy(colours).movedim(-1, 0), grid)


def digest_of(image: np.ndarray) -> bytes:
    return hashlib.sha256(f"{image.shape} {image.dtype}".encode() + image.tobytes()).digest()


def _three_colours(pixels: np.ndarray) -> np.ndarray:
    """(channel, 3), from standardised (pixel, channel). Many become their principal components."""
    few = {1: np.ones((1, 3)), 2: np.array([[1, 0, 0.5], [0, 1, 0.5]]), 3: np.eye(3)}
    if (count := pixels.shape[1]) in few:
        return few[count].astype(np.float32)
    pixels = pixels.clip(-_FARTHEST_COLOUR, _FARTHEST_COLOUR)
    variances, axes = np.linalg.eigh(np.cov(pixels.T))
    axes = axes[:, :-4:-1] / np.sqrt(np.maximum(variances[:-4:-1], 0.1))
    return (axes * np.where(axes.sum(0) < 0, -1, 1)).astype(np.float32)


def _principal_components(sample: Tensor, widths: list[int]) -> tuple[Tensor, Tensor]:
    """Each stage counts the same. Half whitened, so that the weak directions are learnt too."""
    centre = sample.mean(0)
    stages = (sample - centre).split(widths, 1)
    spreads = torch.cat([stage.square().mean().sqrt().expand(stage.shape[1]) for stage in stages])
    scaled = (sample - centre) / (spreads := spreads.clamp(min=1e-6))
    variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    variances = variances[-_NUM_FEATURES:].clamp(min=1e-2)
    scales = variances**-0.25 / variances.sqrt().mean().sqrt()
    return centre, (axes[:, -_NUM_FEATURES:] * scales / spreads[:, None]).contiguous()


def _overlapping(size: int) -> list[slice]:
    count = max(math.ceil((size - _OVERLAP) / (_WINDOW - _OVERLAP)), 1)
    length = math.ceil((size + _OVERLAP * (count - 1)) / count)
    starts = np.linspace(0, size - length, count).round().astype(int).tolist()
    return [slice(start, start + length) for start in starts]


def _fading(length: int) -> np.ndarray:
    centres = np.arange(length, dtype=np.float32) + 0.5
    return np.minimum(centres, length - centres)
