"""Count things in label images, by their runs of equal pixels along each row. −1 is no label."""

from typing import NamedTuple

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined

_SKIP = 16  # pixels that are compared at once


class Runs(NamedTuple):
    firsts: np.ndarray  # (row + 1,): each row's first run
    ends: np.ndarray  # (run,): the column after its last
    values: np.ndarray  # (run,)
    pieces: np.ndarray  # (run,): the first run of its connected set of one value
    num_edges: int  # pairs of neighbours with different values

    @classmethod
    def of(cls, labels: np.ndarray) -> "Runs":
        volume = np.ascontiguousarray(labels).reshape(as_volume(labels.shape))
        firsts, ends, values = _find_runs(volume.reshape(-1, volume.shape[2]))
        return cls(firsts, ends, values, *_join_runs(firsts, ends, values, volume.shape[1]))


def as_volume(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (3 - len(shape)) + shape


@compiled
def add_up(
    firsts: np.ndarray,
    ends: np.ndarray,
    values: np.ndarray,
    pieces: np.ndarray,
    windows: np.ndarray,
    bounds: np.ndarray,
    areas: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add to ``areas`` (window, label) and ``counts`` (label,). Higher values are the last label.

    ``windows`` has each row's first window, and ``bounds`` the columns at which those of a row end.
    """
    for row in range(len(windows)):
        start = cut = 0
        for run in range(firsts[row], firsts[row + 1]):
            label = min(values[run], len(counts) - 1)
            if label >= 0:
                counts[label] += pieces[run] == run
            while start < ends[run]:
                end = min(ends[run], bounds[cut])
                if label >= 0:
                    areas[windows[row] + cut, label] += end - start
                cut += end == bounds[cut]
                start = end


@compiled
def _find_runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    num_rows, width = rows.shape
    firsts = np.zeros(num_rows + 1, np.int64)
    ends = np.empty(rows.size + 1, np.int32)  # most of which is never touched
    count = np.uint64(0)
    one, skip = np.uint64(1), np.uint64(_SKIP)
    for number in range(num_rows):
        row = rows[number]
        for start in range(one, np.uint64(width), skip):
            if start + skip <= np.uint64(width):
                changes = 0
                for step in range(skip):
                    changes |= row[start + step] ^ row[start + step - one]
                if not changes:
                    continue
            for x in range(np.uint64(start), min(start + skip, np.uint64(width))):
                ends[count] = x
                count += np.uint64(row[x] != row[x - one])
        ends[count] = width
        count += one
        firsts[number + 1] = count
    values = np.empty(count, np.int32)
    for number in range(num_rows):
        for run in range(firsts[number], firsts[number + 1]):
            values[run] = rows[number, ends[run] - 1]
    return firsts, ends[:count].copy(), values


@compiled
def _join_runs(
    firsts: np.ndarray, ends: np.ndarray, values: np.ndarray, height: int
) -> tuple[np.ndarray, int]:
    parents = np.arange(len(ends))
    num_edges = 0
    for row in range(len(firsts) - 1):
        for run in range(firsts[row] + 1, firsts[row + 1]):
            num_edges += values[run] >= 0 and values[run - 1] >= 0
        for step, exists in ((1, row % height > 0), (height, row >= height)):
            if not exists:
                continue
            run, other, start = firsts[row], firsts[row - step], 0
            while run < firsts[row + 1]:
                end = min(ends[run], ends[other])
                if values[run] == values[other]:
                    first, second = _root(parents, run), _root(parents, other)
                    parents[max(first, second)] = min(first, second)
                elif values[run] >= 0 and values[other] >= 0:
                    num_edges += end - start
                run, other, start = run + (ends[run] == end), other + (ends[other] == end), end
    for run in range(len(parents)):
        parents[run] = parents[parents[run]]
    return parents, num_edges


@inlined
def _root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run
