"""Variable elimination and its gradient, for graphs whose buckets are many and small.

Variables are numbered in the order of elimination. Bucket i sums its *inputs* over variable i and
its *separator*, the later variables that they mention, and leaves a message over that separator.
The last bucket has a dummy variable of one label, and collects the constants.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined

OVER_THE_LIMIT = -1


class Buckets(NamedTuple):
    axis_starts: np.ndarray  # bucket i has the axes axis_starts[i] to axis_starts[i + 1]
    axis_sizes: np.ndarray  # its own variable comes first, and runs fastest
    input_starts: np.ndarray  # the same for its inputs
    stride_starts: np.ndarray  # its strides are a block (input, axis)
    strides: np.ndarray
    message_starts: np.ndarray  # among the messages of one graph
    largest: int  # the most entries in a bucket


@compiled
def list_axes(
    starts: np.ndarray, neighbours: np.ndarray, sizes: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each bucket's variables, its own first, with their starts; and the entries of all buckets."""
    count = len(sizes)
    axis_starts = np.zeros(count + 1, np.int64)
    axes = np.empty(4 * count, np.int64)
    listed_in = np.full(count, -1)
    last_child = np.full(count, -1)
    older_sibling = np.full(count, -1)
    cost = 0.0
    for v in range(count):
        first = axis_starts[v]
        if first + count > len(axes):
            axes = np.concatenate((axes, np.empty_like(axes)))
        axes[first] = v
        end = _list_later(neighbours[starts[v] : starts[v + 1]], v, listed_in, axes, first + 1)
        child = last_child[v]
        while child >= 0:
            end = _list_later(
                axes[axis_starts[child] : axis_starts[child + 1]], v, listed_in, axes, end
            )
            child = older_sibling[child]
        axis_starts[v + 1] = end

        num_entries = 1.0
        for u in axes[first:end]:
            num_entries *= sizes[u]
        cost += num_entries
        if cost > limit:
            return axis_starts, axes, float(OVER_THE_LIMIT)
        if end > first + 1:
            parent = axes[first + 1 : end].min()
            older_sibling[v] = last_child[parent]
            last_child[parent] = v
    return axis_starts, axes[: axis_starts[-1]], cost


@inlined
def _list_later(
    variables: np.ndarray, v: int, listed_in: np.ndarray, axes: np.ndarray, end: int
) -> int:
    for u in variables:
        if u > v and listed_in[u] != v:
            listed_in[u] = v
            axes[end] = u
            end += 1
    return end


@compiled
def fill_strides(
    buckets: Buckets, axes: np.ndarray, inputs: np.ndarray, members: np.ndarray, steps: np.ndarray
) -> None:
    """``inputs`` numbers the terms first, and then the buckets, for their messages.

    ``members`` and ``steps`` are (term, position), with the member −1 where it is not free.
    """
    axis_starts, axis_sizes, input_starts, stride_starts, strides, _, _ = buckets
    axis_of = np.empty(len(axis_starts), np.int64)
    for bucket in range(len(axis_starts) - 1):
        num_axes = axis_starts[bucket + 1] - axis_starts[bucket]
        for axis in range(num_axes):
            axis_of[axes[axis_starts[bucket] + axis]] = axis
        row = stride_starts[bucket]
        for number in inputs[input_starts[bucket] : input_starts[bucket + 1]]:
            if number < len(members):
                for position in range(members.shape[1]):
                    if members[number, position] >= 0:
                        strides[row + axis_of[members[number, position]]] = steps[number, position]
            else:
                child = number - len(members)
                step = 1
                for place in range(axis_starts[child] + 1, axis_starts[child + 1]):
                    strides[row + axis_of[axes[place]]] = step
                    step *= axis_sizes[place]
            row += num_axes


@inlined
def _locate(buckets: Buckets, bucket: int, number: int, base: int, places: np.ndarray) -> np.int64:
    """Where an input has its energy for each entry of the bucket. Returns the count of entries."""
    first_axis = buckets.axis_starts[bucket]
    num_axes = buckets.axis_starts[bucket + 1] - first_axis
    row = buckets.stride_starts[bucket] + (number - buckets.input_starts[bucket]) * num_axes
    places[0] = base
    count = np.uint64(1)
    for axis in range(num_axes):
        size = np.uint64(buckets.axis_sizes[first_axis + axis])
        stride = np.uint64(buckets.strides[row + axis])
        for entry in range(count, count * size):
            places[entry] = places[entry - count] + stride
        count *= size
    return np.int64(count)


@inlined
def _join(
    buckets: Buckets,
    bucket: int,
    bases: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    energies: np.ndarray,
) -> None:
    first_input = buckets.input_starts[bucket]
    for number in range(first_input, buckets.input_starts[bucket + 1]):
        count = _locate(buckets, bucket, number, bases[number], places)
        if number == first_input:
            energies[:count] = 0
        for entry in range(count):
            energies[entry] += values[places[entry]]


@compiled
def sum_out(
    buckets: Buckets, bases: np.ndarray, first_messages: np.ndarray, values: np.ndarray
) -> None:
    """Write each graph's messages into ``values``. Its last one is its free energy.

    ``bases`` (graph, input) says where each input starts in ``values``.
    """
    places = np.empty(buckets.largest, np.uint64)
    energies = np.empty(buckets.largest)
    for graph in range(len(bases)):
        for bucket in range(len(buckets.axis_starts) - 1):
            _join(buckets, bucket, bases[graph], values, places, energies)
            size = buckets.axis_sizes[buckets.axis_starts[bucket]]
            first = buckets.message_starts[bucket]
            for entry in range(buckets.message_starts[bucket + 1] - first):
                least = np.inf
                for place in range(entry * size, (entry + 1) * size):
                    least = min(least, energies[place])
                total = 0.0
                for place in range(entry * size, (entry + 1) * size):
                    total += np.exp(least - energies[place])
                values[first_messages[graph] + first + entry] = least - np.log(total)


@compiled
def spread_back(
    buckets: Buckets,
    bases: np.ndarray,
    first_messages: np.ndarray,
    values: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Share out the gradient at each graph's last message: to each energy, by its probability."""
    places = np.empty(buckets.largest, np.uint64)
    shares = np.empty(buckets.largest)
    for graph in range(len(bases)):
        for bucket in range(len(buckets.axis_starts) - 2, -1, -1):
            _join(buckets, bucket, bases[graph], values, places, shares)
            size = buckets.axis_sizes[buckets.axis_starts[bucket]]
            first = buckets.message_starts[bucket]
            for entry in range(buckets.message_starts[bucket + 1] - first):
                message = first_messages[graph] + first + entry
                for place in range(entry * size, (entry + 1) * size):
                    shares[place] = gradient[message] * np.exp(values[message] - shares[place])
            for number in range(buckets.input_starts[bucket], buckets.input_starts[bucket + 1]):
                count = _locate(buckets, bucket, number, bases[graph, number], places)
                for entry in range(count):
                    gradient[places[entry]] += shares[entry]
