"""Read the scopes and tables of a UAI file in bulk. Only a faulty one is read alone, to name it."""

import math
from array import array
from typing import NamedTuple, NoReturn

import numpy as np

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.uai.block import NO_INTEGER
from pyro_disco.fields.uai.text import holds_logarithms
from pyro_disco.fields.uai.tokens import Tokens
from pyro_disco.runtime.memory import check_fits

_Output = np.ndarray | None

_MAX_ARITY = 32
_BYTES_PER_FACTOR = 100  # the indices that sort and place it


class Group(NamedTuple):
    """The factors whose tables have one shape."""

    shape: tuple[int, ...]
    numbers: np.ndarray  # (E,): their places among the file's factors, ascending
    scopes: np.ndarray  # (E, arity)


def read_scopes(tokens: Tokens, counts: np.ndarray) -> list[Group]:
    """The groups, in the order of their first factors."""
    num_factors = tokens.integer("the number of factors")
    num_bytes = _BYTES_PER_FACTOR * min(num_factors, tokens.remaining)
    check_fits(num_bytes, f"The factors of {tokens.path}", "Use a larger machine.")
    integers, bounds = _find_scopes(tokens, num_factors)
    arities = np.diff(bounds) - 1
    first_fault = len(arities)
    groups = []
    for arity in np.flatnonzero(np.bincount(arities)).tolist():
        numbers = np.flatnonzero(arities == arity)
        windows = np.lib.stride_tricks.sliding_window_view(integers, 1 + arity)
        scopes = windows[bounds[numbers], 1:]
        is_faulty = np.zeros(len(numbers), bool)
        for position, variables in enumerate(scopes.T):
            is_faulty |= variables >= len(counts)
            is_faulty |= (scopes[:, :position] == variables[:, None]).any(1)
        if is_faulty.any():
            first_fault = min(first_fault, int(numbers[is_faulty][0]))
        else:
            groups += _split_by_shape(numbers, scopes.astype(np.int32), counts)
    tokens.position += int(bounds[first_fault])
    if first_fault < num_factors:
        _refuse_scope(tokens, first_fault, len(counts))
    return sorted(groups, key=lambda group: group.numbers[0])


def _find_scopes(tokens: Tokens, num_factors: int) -> tuple[np.ndarray, np.ndarray]:
    """The integers ahead, and the bounds of the scopes in them, up to a wrong length."""
    integers = array("I")
    bounds = array("i", [0])
    for block, part in tokens.ahead(tokens.remaining):
        integers.frombytes(block.integers(part).tobytes())
        available = len(integers)
        num_missing = num_factors + 1 - len(bounds)
        run = _run_of_one_arity(integers[bounds[-1] :])[:num_missing]
        bounds.frombytes((bounds[-1] + run).tobytes())
        end = bounds[-1]
        for _ in range(num_factors + 1 - len(bounds)):
            arity = integers[end] if end < available else NO_INTEGER
            if arity > _MAX_ARITY or end + arity >= available:
                break
            end += 1 + arity
            bounds.append(end)
        if len(bounds) > num_factors or available - end > _MAX_ARITY:
            break
    return np.asarray(integers), np.asarray(bounds)


def _run_of_one_arity(integers: array) -> np.ndarray:
    """The ends of the leading scopes that are as long as the first. Most files have long runs."""
    length = 1 + min(integers[0], _MAX_ARITY)
    ends = np.arange(length, len(integers) + 1, length, dtype=np.int32)
    has_that_length = np.asarray(integers)[ends - length] == length - 1
    return ends[np.logical_and.accumulate(has_that_length)]


def _split_by_shape(numbers: np.ndarray, scopes: np.ndarray, counts: np.ndarray) -> list[Group]:
    shapes = counts.astype(np.int32)[scopes]
    if (shapes == shapes[0]).all():
        return [Group(tuple(shapes[0].tolist()), numbers, scopes)]
    order = np.lexsort(shapes.T)
    changes = np.diff(shapes[order], axis=0).any(1)
    runs = np.split(order, 1 + np.flatnonzero(changes))
    return [Group(tuple(shapes[run[0]].tolist()), numbers[run], scopes[run]) for run in runs]


def _refuse_scope(tokens: Tokens, number: int, num_variables: int) -> NoReturn:
    what = f"the scope of factor {number}"
    arity = tokens.integer(what, 0, _MAX_ARITY)
    tokens.integers(arity, what, 0, num_variables - 1)
    tokens.fail(f"{what} lists a variable twice.")


def read_tables(tokens: Tokens, groups: list[Group]) -> list[np.ndarray]:
    """Each group's energies, (E, *shape). They are written straight to where they stay."""
    sizes = np.empty(sum(len(group.numbers) for group in groups), np.int64)
    homes = np.empty_like(sizes)
    ends = [0]
    for group in groups:
        size = min(math.prod(group.shape), NO_INTEGER + 1)  # no file can declare so many
        sizes[group.numbers] = size
        homes[group.numbers] = ends[-1] + size * np.arange(len(group.numbers))
        ends.append(ends[-1] + size * len(group.numbers))
    bounds = np.concatenate([[0], np.cumsum(1 + sizes)])
    energies = None
    if bounds[-1] <= tokens.remaining:
        check_fits(8 * ends[-1], f"The tables of {tokens.path}", "Use a larger machine.")
        energies = np.empty(ends[-1] + 1)
    fault = _fill(tokens, bounds, homes, energies)
    if fault is not None:
        number = int(bounds.searchsorted(fault, "right")) - 1
        shape = next(group.shape for group in groups if number in group.numbers)
        tokens.position += int(bounds[number])
        _refuse_table(tokens, number, shape, fault - int(bounds[number]) - 1)
    assert energies is not None
    tokens.position += int(bounds[-1])
    parts = np.split(energies, ends[1:])
    return [part.reshape(-1, *group.shape) for part, group in zip(parts, groups, strict=False)]


def _fill(tokens: Tokens, bounds: np.ndarray, homes: np.ndarray, out: _Output) -> int | None:
    """Copy each table to its home. Returns the place of the first wrong or missing word, if any.

    A file that is too short has no array to fill, and is only searched for an earlier fault.
    """
    is_logarithmic = holds_logarithms(tokens.path)
    start = 0
    for block, part in tokens.ahead(int(bounds[-1])):
        values = -block.floats[part] if is_logarithmic else block.energies[part]
        stop = start + len(values)
        first = int(bounds.searchsorted(start, "right")) - 1
        last = int(bounds.searchsorted(stop))
        edges = bounds[first : last + 1]
        # A table's first word declares its size. The first table may have begun earlier.
        part_edges = edges[int(edges[0] < start) :]
        heads = part_edges[:-1] - start
        is_wrong = ~(values > -FORBIDDEN)
        if len(heads):
            is_wrong[heads] = block.integers(part.start + heads) != np.diff(part_edges) - 1
        if is_wrong.any():
            return start + int(is_wrong.argmax())
        if out is not None:
            shifts = homes[first:last] - edges[:-1] - 1
            words_per_table = np.diff(edges.clip(start, stop))
            places = np.arange(start, stop) + shifts.repeat(words_per_table)
            places[heads] = -1  # the spare entry
            out[places] = values
        start = stop
    return start if start < bounds[-1] else None


def _refuse_table(tokens: Tokens, number: int, shape: tuple[int, ...], entry: int) -> NoReturn:
    what = f"the table of factor {number}"
    size = tokens.integer(what)
    if size != math.prod(shape):
        expected = f"its variables' label counts {shape} make {math.prod(shape)}"
        tokens.fail(f"{what} declares {size} entries, but {expected}.")
    tokens.require(size, what)
    tokens.position += entry
    if holds_logarithms(tokens.path):
        tokens.refuse_word(what, f"-inf or a logarithm below {FORBIDDEN:g}")
    tokens.refuse_word(what, "a finite, non-negative number")
