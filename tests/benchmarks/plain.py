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
                for label in range(num_labels):
                    source[label] = belief[label] / max(num_after, num_before) - message[label]
                for other in range(num_labels):
                    least = np.float32(np.inf)
                    for label in range(num_labels):
                        least = min(
                            least,
                            source[label]
                            + (table[label, other] if direction == 1 else table[other, label]),
                        )
                    message[other] = least
                bound += message.min()
                message -= message.min()
    return bound


@numba.njit
def _find(parents, v):
    while parents[v] != v:
        parents[v] = parents[parents[v]]
        v = parents[v]
    return v


@numba.njit
def swendsen_wang(side, num_labels, coupling, num_steps, seed):
    """After each step on a square Potts field: the pairs that agree, and the largest share.

    It also returns the last labels.
    """
    np.random.seed(seed)  # noqa: NPY002
    labels = np.zeros(side * side, np.int64)
    parents = np.empty(side * side, np.int64)
    chance = 1 - np.exp(-coupling)
    agreements = np.zeros(num_steps)
    shares = np.empty(num_steps)
    for step in range(-1, num_steps):
        for v in range(len(labels)):
            parents[v] = v
        for row in range(side):
            for column in range(side):
                v = row * side + column
                for u, exists in ((v + 1, column + 1 < side), (v + side, row + 1 < side)):
                    if exists and labels[u] == labels[v]:
                        agreements[step] += step >= 0
                        if np.random.random() < chance:  # noqa: NPY002
                            one, other = _find(parents, v), _find(parents, u)
                            parents[max(one, other)] = min(one, other)
        shares[step] = np.bincount(labels).max() / len(labels)
        for v in range(len(labels)):
            root = _find(parents, v)
            labels[v] = np.random.randint(num_labels) if root == v else labels[root]  # noqa: NPY002
    return agreements, shares, labels.reshape(side, side)


@numba.njit
def mean_agreement(logits, coupling, num_sweeps):
    """The pairs that agree, by Gibbs sweeps from the likeliest labels, less their first tenth."""
    height, width, num_labels = logits.shape
    labels = np.full((height + 2, width + 2), num_labels)  # the border has a label of its own
    labels[1:-1, 1:-1] = logits.argmax(2)
    scores = np.zeros(num_labels + 1)
    agreements = np.zeros(num_sweeps)
    for sweep in range(num_sweeps):
        for row in range(1, height + 1):
            for column in range(1, width + 1):
                for label in range(num_labels):
                    noise = np.random.gumbel(0, 1)  # noqa: NPY002
                    scores[label] = logits[row - 1, column - 1, label] + noise
                for down, across in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                    scores[labels[row + down, column + across]] += coupling
                label = labels[row, column] = scores[:num_labels].argmax()
                agreements[sweep] += int(label == labels[row - 1, column])
                agreements[sweep] += int(label == labels[row, column - 1])
    return agreements[num_sweeps // 10 :].mean()


@numba.njit
def single_flips(start, image, coupling, noise, num_sweeps):
    """Metropolis flips of single pixels, below a 5×5 box blur. The labels after each sweep."""
    height, width = start.shape
    labels = start.copy()
    residuals = image.astype(np.float64)
    for row, column in np.ndindex(height, width):
        near = residuals[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3]
        near -= labels[row, column] / 25
    draws = np.empty((num_sweeps, height, width), np.uint8)
    for sweep in range(num_sweeps):
        for row, column in np.ndindex(height, width):
            near = residuals[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3]
            step = (1 - 2 * labels[row, column]) / 25
            cost = (near.size * step**2 - 2 * step * near.sum()) / (2 * noise**2)
            for r, c in (
                (row + 1, column),
                (row - 1, column),
                (row, column + 1),
                (row, column - 1),
            ):
                if 0 <= r < height and 0 <= c < width:
                    cost += coupling if labels[r, c] == labels[row, column] else -coupling
            if cost < np.random.exponential():  # noqa: NPY002
                labels[row, column] ^= 1
                near -= step
        draws[sweep] = labels
    return draws


@numba.njit
def _autologistic_statistics(covariates, labels):
    statistics = np.zeros(1 + covariates.shape[2])
    for row, column in np.ndindex(labels.shape):
        label = labels[row, column]
        statistics[0] += row > 0 and label == labels[row - 1, column]
        statistics[0] += column > 0 and label == labels[row, column - 1]
        for kind in range(covariates.shape[2]):
            statistics[1 + kind] += label * covariates[row, column, kind]
    return statistics


@numba.njit
def exchange(covariates, labels, start, root, num_sweeps, num_steps):
    """The coupling, uniform up to 1.5, and the N(0, 2²) slopes of an autologistic regression."""
    height, width = labels.shape
    observed = _autologistic_statistics(covariates, labels)
    draws = np.empty((num_steps, len(start)))
    now = start
    for step in range(num_steps):
        new = now + root @ np.random.standard_normal(len(start))  # noqa: NPY002
        odds = (covariates.reshape(labels.size, -1) @ new[1:]).reshape(labels.shape)
        spins = np.zeros((height + 2, width + 2))
        spins[1:-1, 1:-1] = 2 * labels - 1
        for _ in range(num_sweeps):
            for row in range(1, height + 1):
                for column in range(1, width + 1):
                    around = spins[row - 1, column] + spins[row + 1, column]
                    around += spins[row, column - 1] + spins[row, column + 1]
                    chance = 1 / (1 + np.exp(-odds[row - 1, column - 1] - new[0] * around))
                    spins[row, column] = 2 * (np.random.random() < chance) - 1  # noqa: NPY002
        drawn = _autologistic_statistics(covariates, spins[1:-1, 1:-1] > 0)
        log_ratio = (new - now) @ (observed - drawn) + (now[1:] @ now[1:] - new[1:] @ new[1:]) / 8
        if 0 < new[0] < 1.5 and -log_ratio < np.random.exponential():  # noqa: NPY002
            now = new
        draws[step] = now
    return draws
