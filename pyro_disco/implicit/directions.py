"""Move each entry of the latents a little, on the same noise, and see where the draws go."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.implicit.probe import Probe, Run

_MOST_DIRECTIONS = 48
_MOVE = 0.03  # of the draws, in units of their spread
_FIRST_STEP = 0.01


class Direction(NamedTuple):
    """Several entries move at once where each has data of its own. All is by site."""

    owners: dict[str, np.ndarray]  # (datum,): the entry that moves it, or −1
    below: dict[str, Tensor]  # the draws
    above: dict[str, Tensor]


class TooManyError(Exception):
    pass


def directions_of_latents(probe: Probe, base: Run) -> tuple[list[Direction], np.ndarray]:
    """With each entry's step. The entries are those of ``base.shifts``, flat and in order."""
    directions: list[Direction] = []
    steps = [np.empty(0)]
    for name, shift in base.shifts.items():
        mover = _Mover(probe, base, name)
        first = sum(map(len, steps))
        for entries, owners in mover.sets_of_entries():
            if len(directions) == _MOST_DIRECTIONS:
                raise TooManyError
            below, above = mover.both_ways(entries, owners)
            numbers = {site: np.where(own < 0, -1, first + own) for site, own in owners.items()}
            directions.append(Direction(numbers, below, above))
        steps.append(mover.steps[: shift.numel()])
    return directions, np.concatenate(steps)


class _Mover:
    def __init__(self, probe: Probe, base: Run, name: str) -> None:
        self._probe, self._base, self._name = probe, base, name
        self._longest = base.spreads[name].flatten().double().numpy(force=True) / 2
        self.steps = np.minimum(_FIRST_STEP, self._longest)

    def sets_of_entries(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Those that move any datum, with each datum's owner among them."""
        everything = np.arange(len(self.steps))
        if not any(moves.any() for moves in self._moves(everything, self._longest).values()):
            return
        for entries in everything.reshape(self._base.plate_sizes[self._name], -1).T:
            if owners := self._owners(entries):
                yield entries, owners
                continue
            for entry in entries[:, None]:
                yield entry, self._owners(entry) or {}

    def _owners(self, entries: np.ndarray) -> dict[str, np.ndarray] | None:
        """The entries' places are spelled out bit by bit. None if two move one datum."""
        is_moved = {site: moves > 0 for site, moves in self._moves(entries, self._longest).items()}
        places = {site: np.zeros(len(moved), int) for site, moved in is_moved.items()}
        for bit in range((len(entries) - 1).bit_length()):
            is_set = np.arange(len(entries)) >> bit & 1 > 0
            ones, zeros = (self._moves(entries[half], self._longest) for half in (is_set, ~is_set))
            for site in places:
                if ((ones[site] > 0) & (zeros[site] > 0)).any():
                    return None
                places[site] |= (ones[site] > 0) << bit
        return {site: np.where(is_moved[site], entries[places[site]], -1) for site in places}

    def both_ways(
        self, entries: np.ndarray, owners: dict[str, np.ndarray]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """By steps that are long enough to pass the score's kinks, and yet nearly linear."""
        bins = 1 + np.concatenate(list(owners.values()))
        size = 1 + len(self.steps)
        for _ in range(4):
            moves = np.concatenate(list(self._moves(entries, self.steps).values()))
            means = np.bincount(bins, moves, size) / np.bincount(bins, minlength=size).clip(min=1)
            factors = _MOVE / means[1 + entries].clip(min=_MOVE / 100)
            self.steps[entries] = np.minimum(self.steps[entries] * factors, self._longest[entries])
            if abs(np.log(factors)).max() < 0.5:
                break
        return self._draws(entries, -self.steps), self._draws(entries, self.steps)

    def _draws(self, entries: np.ndarray, steps: np.ndarray) -> dict[str, Tensor]:
        like = self._base.shifts[self._name]
        shift = np.zeros(len(steps))
        shift[entries] = steps[entries]
        moved = torch.from_numpy(shift).to(like.dtype).to(like.device).view(like.shape)
        run = self._probe.run({self._name: moved}, with_gradients=False) or self._base
        return {site: seen.samples for site, seen in run.seen.items()}

    def _moves(self, entries: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
        """(datum,) by site: the mean move of its draws, over their spread."""
        moves = {}
        for site, draws in self._draws(entries, steps).items():
            before = self._base.seen[site].samples
            size = self._base.draws[site].shape[-1]
            move, spread = (
                part.abs().mean(0).reshape(-1, size).sum(1)
                for part in (draws - before, before - before.mean(0))
            )
            moves[site] = (move / spread.clamp(min=1e-30)).clamp(max=1e3).numpy(force=True)
        return moves
