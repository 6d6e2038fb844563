"""The numba loops that one would write first, as baselines."""

import numba
import numpy as np


def stack(unary, pairs):
    tables, index = (np.stack([part[side].numpy() for part in pairs.values()]) for side in range(2))
    return unary.numpy(), np.array(list(pairs)), tables, index


@numba.njit
def gibbs(unary, offsets, tables, index, num_sweeps):
    height, width, num_labels = unary.shape
    labels, energies = np.zeros((height, width), np.int64), np.empty(num_labels)
    for _ in range(num_sweeps):
        for row in range(height):
            for column in range(width):
                for label in range(num_labels):
                    energies[label] = unary[row, column, label]
                for kind in range(len(offsets)):
                    r, c = row + offsets[kind, 0], column + offsets[kind, 1]
                    if 0 <= r < height and 0 <= c < width:
                        for label in range(num_labels):
                            energies[label] += tables[kind, index[kind, row, column], label, labels[r, c]]
                    r, c = row - offsets[kind, 0], column - offsets[kind, 1]
                    if 0 <= r < height and 0 <= c < width:
                        for label in range(num_labels):
                            energies[label] += tables[kind, index[kind, r, c], labels[r, c], label]
                lowest, total = energies.min(), 0.0
                for label in range(num_labels):
                    total += np.exp(lowest - energies[label])
                    energies[label] = total
                threshold, label = np.random.random() * total, 0  # noqa: NPY002
                while energies[label] < threshold:
                    label += 1
                labels[row, column] = label
    return labels
