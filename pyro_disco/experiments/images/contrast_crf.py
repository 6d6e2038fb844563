"""The baseline for scenes: a forest's unaries under a contrast-sensitive Potts model on four
neighbours.
"""

from itertools import product

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_gradient_magnitude

from pyro_disco import FactorGraph
from pyro_disco.experiments.images.forest import PixelForest, look_around
from pyro_disco.experiments.images.labelled import Images, Labelled
from pyro_disco.runtime.threads import thread_map

WEIGHTS = list(
    product((0.0, 0.5, 1.5), (1.0, 3.0, 8.0))
)  # of any change of label, and of one where colours agree
_NUM_LEVELS = 32
_OPPONENT_COLOURS = np.array([[1, 1, 1], [3, -3, 0], [1.5, 1.5, -3]], np.float32).T / 3


def describe(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Colour and texture at several scales, here and further off, and the position."""
    colours = image.astype(np.float32) @ _OPPONENT_COLOURS
    scale = max(image.shape[0] // 72, 1)
    grey = colours[..., 0]
    planes = np.dstack(
        [colours, *map(abs, np.gradient(grey)), gaussian_gradient_magnitude(grey, scale)]
    )
    near, far = (gaussian_filter(planes, scale * width, axes=(0, 1)) for width in (1.2, 4))
    around = [
        look_around(blurred, rows, columns, (-scale * step, 0, scale * step))
        for blurred, step in ((near, 3), (far, 11))
    ]
    return np.column_stack(
        [planes[rows, columns], *around, rows / image.shape[0], columns / image.shape[1]]
    ).astype(np.float32)


def forest_probabilities(forest: PixelForest, part: Labelled) -> Images:
    return thread_map(
        lambda image: forest.probabilities(image, np.ones(image.shape[:2], bool)), part.images
    )


def smooth(images: Images, probabilities: Images, weights: tuple[float, float]) -> Images:
    graphs = (contrast_crf(*pair, weights) for pair in zip(images, probabilities, strict=True))
    return thread_map(lambda graph: graph.map("trws", num_sweeps=30).labels.numpy(), graphs)


def contrast_crf(
    image: np.ndarray, probabilities: np.ndarray, weights: tuple[float, float]
) -> FactorGraph:
    """A change of label costs a + b·exp(−‖Δcolour‖² / 2⟨‖Δcolour‖²⟩), in ``_NUM_LEVELS`` steps."""
    costs = weights[0] + weights[1] * np.linspace(0, 1, _NUM_LEVELS)
    tables = costs[:, None, None] * (1 - np.eye(probabilities.shape[2]))
    pairs = {}
    for axis, step in enumerate([(1, 0), (0, 1)]):
        squares = np.square(
            np.diff(image.astype(float), axis=axis, append=image.take([-1], axis))
        ).sum(2)
        pairs[step] = (
            tables,
            np.rint((_NUM_LEVELS - 1) * np.exp(-squares / (2 * squares.mean() or 1))),
        )
    return FactorGraph.grid(logits=np.log(probabilities + 1e-3), pair_energies=pairs)
