"""Count things in label images. All are (depth, height, width) here, and −1 is no label."""

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined


@compiled
def tally(labels: np.ndarray, windows: np.ndarray, areas: np.ndarray, pieces: np.ndarray) -> int:
    """Add to ``areas`` (window, label) and ``pieces`` (label,), and return the number of edges.

    ``windows`` numbers each pixel's window. An edge is a pair of neighbours with different labels,
    and a piece is a connected set of one label.
    """
    depth, height, width = labels.shape
    flat = labels.reshape(-1)
    flat_windows = windows.reshape(-1)
    parents = np.empty(len(flat), np.int32)
    num_edges = 0
    for line in range(depth * height):
        for pixel in range(line * width, (line + 1) * width):
            label = flat[pixel]
            if label < 0:
                continue
            areas[flat_windows[pixel], label] += 1
            left = flat[pixel - 1] if pixel > line * width else -1
            continues = left == label
            parents[pixel] = parents[pixel - 1] if continues else pixel
            pieces[label] += not continues
            num_edges += left >= 0 and not continues
            for step, exists in ((width, line % height > 0), (height * width, line >= height)):
                if not exists or flat[pixel - step] < 0:
                    continue
                if flat[pixel - step] != label:
                    num_edges += 1
                elif not (continues and flat[pixel - step - 1] == label):  # joined already
                    pieces[label] -= _join(parents, pixel, pixel - step)
    return num_edges


@inlined
def _join(parents: np.ndarray, first: int, second: int) -> bool:
    """Whether the two pixels were in different pieces."""
    first_root = _root(parents, first)
    second_root = _root(parents, second)
    parents[max(first_root, second_root)] = min(first_root, second_root)
    return first_root != second_root


@inlined
def _root(parents: np.ndarray, pixel: int) -> int:
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel
