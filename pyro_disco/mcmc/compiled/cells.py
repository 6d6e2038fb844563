"""Choose cells of pixels that share no term and no factor, and propose new labels in each."""

from typing import Any, NamedTuple

import numpy as np

from pyro_disco.fields.compiled.layout import HigherOrder, Pairwise, weight_of
from pyro_disco.fields.compiled.multilabel import higher_order_energies
from pyro_disco.runtime.jit import compiled, inlined

IMPOSSIBLE = 1e29


class Lists(NamedTuple):
    """List i is ``items[starts[i]:starts[i + 1]]``, in order."""

    starts: np.ndarray
    items: np.ndarray


class Links(NamedTuple):
    """Among the free pixels."""

    footprints: Lists  # of each pixel
    pixels: Lists  # of each footprint
    neighbours: Lists  # of each pixel, in the field's own factors


@inlined
def _pick(lists: Lists, number: int, uniform: float) -> int:
    first, end = lists.starts[number], lists.starts[number + 1]
    return lists.items[first + np.uint32(uniform * (end - first))]


@inlined
def _partner(links: Links, seed: int, footprint: int, uniform: float) -> int:
    """Mostly a neighbour, and else any pixel of the footprint."""
    choice = uniform * 4 / 3
    if choice < 1 and links.neighbours.starts[seed] < links.neighbours.starts[seed + 1]:
        return _pick(links.neighbours, seed, choice)
    return _pick(links.pixels, footprint, choice * 3 % 1)


@compiled
def choose_partners(links: Links, seeds: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    partners = np.empty_like(seeds)
    for number, seed in enumerate(seeds):
        footprint = _pick(links.footprints, seed, uniforms[number, 0])
        partners[number] = _partner(links, seed, footprint, uniforms[number, 1])
    return partners


@compiled
def choose_cells(
    links: Links, seeds: np.ndarray, uniforms: np.ndarray, size: int, is_pair: bool
) -> tuple[Lists, np.ndarray]:
    """The cells, and each footprint's cell or −1. The labels have no say, so moves are reversible.

    A cell is a run of up to ``size`` pixels in one of its seed's footprints; or a pair of the seed
    and a neighbour, or another pixel of that footprint. ``uniforms`` is (seed, 3).
    """
    footprints, pixels, neighbours = links
    cell_of_footprint = np.full(len(pixels.starts) - 1, -1)
    is_blocked = np.zeros(len(footprints.starts) - 1, np.bool_)  # in a cell, or beside one
    members = np.empty(len(is_blocked) + size, np.uint32)
    starts = np.zeros(len(seeds) + 1, np.uint32)
    count = 0
    for number in range(len(seeds)):
        seed, first = seeds[number], starts[count]
        footprint = _pick(footprints, seed, uniforms[number, 0])
        if is_blocked[seed] or cell_of_footprint[footprint] >= 0:
            continue
        begin, end = pixels.starts[footprint], pixels.starts[footprint + 1]
        room: Any = np.int64(end - begin)
        length = 2 if is_pair else min(size, room)
        members[first] = seed
        if is_pair:
            members[first + 1] = _partner(links, seed, footprint, uniforms[number, 1])
        elif length > 1:
            place = begin + np.searchsorted(pixels.items[begin:end], seed)
            for step in range(1, length):
                place = place + 1 if place + 1 < end else begin
                members[first + step] = pixels.items[place]

        fits = length == 1 or members[first + 1] != seed
        for place in range(first, first + length):
            pixel = members[place]
            fits &= not is_blocked[pixel]
            for link in range(footprints.starts[pixel], footprints.starts[pixel + 1]):
                fits &= cell_of_footprint[footprints.items[link]] < 0
            if not fits:
                break
        if not fits:
            continue
        if uniforms[number, 2] < 0.5:  # either order undoes the other
            for step in range(length // 2):
                one, other = first + step, first + length - 1 - step
                members[one], members[other] = members[other], members[one]
        for place in range(first, first + length):
            pixel = members[place]
            is_blocked[pixel] = True
            for link in range(footprints.starts[pixel], footprints.starts[pixel + 1]):
                cell_of_footprint[footprints.items[link]] = count
            for link in range(neighbours.starts[pixel], neighbours.starts[pixel + 1]):
                is_blocked[neighbours.items[link]] = True
        count += 1
        starts[count] = first + length
    return Lists(starts[: count + 1], members[: starts[count]]), cell_of_footprint


@compiled
def sum_losses(
    before: np.ndarray, after: np.ndarray, cell_of_footprint: np.ndarray, num_cells: int
) -> np.ndarray:
    losses = np.zeros(num_cells + 1)  # the last is for footprints without a cell
    for footprint, cell in enumerate(cell_of_footprint):
        losses[cell] += before[footprint] - after[footprint]
    return losses[:-1]


@inlined
def conditional(
    graph: Pairwise, higher: HigherOrder | None, state: np.ndarray, v: int, energies: np.ndarray
) -> None:
    energies[:] = 0
    if higher is not None:
        higher_order_energies(higher, state, v, energies)
    for label in range(len(energies)):
        energies[label] += graph.unary[v, label]
    for slot in range(graph.starts[v], graph.starts[v + 1]):
        row, beside = graph.rows[slot], state[graph.neighbours[slot]]
        for label in range(len(energies)):
            energies[label] += weight_of(graph.weights, slot) * graph.tables[row, beside, label]


@inlined
def draw(energies: np.ndarray, temperature: float, uniform: float) -> int:
    """It overwrites the energies."""
    lowest = np.inf
    for energy in energies:
        lowest = min(lowest, energy)
    total = 0.0
    for label in range(len(energies)):
        total += (
            1.0 if energies[label] == lowest else np.exp((lowest - energies[label]) / temperature)
        )
        energies[label] = total
    label = 0
    while energies[label] <= uniform * total and label + 1 < len(energies):
        label += 1
    return label


@compiled
def relabel_cells(
    graph: Pairwise, higher: HigherOrder | None, state: np.ndarray, cells: Lists, wanted: np.ndarray
) -> np.ndarray:
    """Give the cells' pixels these labels. Returns each cell's change in energy.

    A cell that would pass through a forbidden labelling stays as it was, and gets +inf.
    """
    energies = np.empty(graph.tables.shape[1])
    changes = np.zeros(len(cells.starts) - 1)
    before = np.empty_like(wanted)
    for cell in range(len(changes)):
        for place in range(cells.starts[cell], cells.starts[cell + 1]):
            v = cells.items[place]
            conditional(graph, higher, state, v, energies)
            if energies[wanted[place]] > IMPOSSIBLE:
                for done in range(cells.starts[cell], place):
                    state[cells.items[done]] = before[done]
                changes[cell] = np.inf
                break
            changes[cell] += energies[wanted[place]] - energies[state[v]]
            before[place], state[v] = state[v], wanted[place]
    return changes


@compiled
def sweep_cells(
    graph: Pairwise,
    higher: HigherOrder | None,
    state: np.ndarray,
    pixels: np.ndarray,
    stand_in: np.ndarray,
    weight: float,
    temperature: float,
    uniforms: np.ndarray,
) -> None:
    """Draw the pixels in turn, under the field's energy plus ``weight`` times the stand-in's."""
    energies = np.empty(graph.tables.shape[1])
    for place in range(len(pixels)):
        v = pixels[place]
        conditional(graph, higher, state, v, energies)
        for label in range(len(energies)):
            energies[label] += weight * stand_in[v, label]
        state[v] = draw(energies, temperature, uniforms[place])
