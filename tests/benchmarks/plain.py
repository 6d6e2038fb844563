"""The numba loops that one would write first, as baselines."""

import numba
import numpy as np


def stack(unary, pairs):
    tables, index = (np.stack([part[side].numpy() for part in pairs.values()]) for side in range(2))
    return unary.numpy(), np.array(list(pairs)), tables, index


@numba.njit
def gibbs(unary, offsets, tables, index, num_sweeps):
    height, width, num_labels = unary.shape
    labels = np.zeros((height, width), np.int64)
    energies = np.empty(num_labels)
    for _ in range(num_sweeps):
        for row in range(height):
            for column in range(width):
                for label in range(num_labels):
                    energies[label] = unary[row, column, label]
                for kind in range(len(offsets)):
                    r = row + offsets[kind, 0]
                    c = column + offsets[kind, 1]
                    if 0 <= r < height and 0 <= c < width:
                        for label in range(num_labels):
                            energies[label] += tables[
                                kind, index[kind, row, column], label, labels[r, c]
                            ]
                    r = row - offsets[kind, 0]
                    c = column - offsets[kind, 1]
                    if 0 <= r < height and 0 <= c < width:
                        for label in range(num_labels):
                            energies[label] += tables[kind, index[kind, r, c], labels[r, c], label]
                lowest = energies.min()
                total = 0.0
                for label in range(num_labels):
                    total += np.exp(lowest - energies[label])
                    energies[label] = total
                threshold = np.random.random() * total  # noqa: NPY002
                label = 0
                while energies[label] < threshold:
                    label += 1
                labels[row, column] = label
    return labels


@numba.njit
def trws(unary, offsets, tables, index, num_iterations):
    """The lower bound after these iterations. The offsets must point forwards in raster order."""
    height, width, num_labels = unary.shape
    messages = np.zeros((height, width, len(offsets), num_labels), np.float32)
    belief = np.empty(num_labels, np.float32)
    source = np.empty(num_labels, np.float32)
    for direction in [1, -1] * num_iterations:
        bound = 0.0
        for pixel in np.arange(height * width)[::direction]:
            row, column = divmod(pixel, width)
            belief[:] = unary[row, column]
            num_after = 0
            num_before = 0
            for kind in range(len(offsets)):
                if 0 <= row + offsets[kind, 0] < height and 0 <= column + offsets[kind, 1] < width:
                    belief += messages[row, column, kind]
                    num_after += 1
                if 0 <= row - offsets[kind, 0] < height and 0 <= column - offsets[kind, 1] < width:
                    belief += messages[row - offsets[kind, 0], column - offsets[kind, 1], kind]
                    num_before += 1
            bound += belief.min()
            belief -= belief.min()
            for kind in range(len(offsets)):
                r = row + direction * offsets[kind, 0]
                c = column + direction * offsets[kind, 1]
                if not (0 <= r < height and 0 <= c < width):
                    continue
                r, c = (row, column) if direction == 1 else (r, c)
                message = messages[r, c, kind]
                table = tables[kind, index[kind, r, c]]
                for own in range(num_labels):
                    source[own] = belief[own] / max(num_after, num_before) - message[own]
                for other in range(num_labels):
                    least = np.float32(np.inf)
                    for own in range(num_labels):
                        least = min(
                            least,
                            source[own]
                            + (table[own, other] if direction == 1 else table[other, own]),
                        )
                    message[other] = least
                bound += message.min()
                message -= message.min()
    return bound
