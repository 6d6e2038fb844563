"""Read the numbers of a UAI file a block at a time, keeping track of where they are."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice, pairwise
from os import PathLike
from typing import NoReturn

import numpy as np

from pyro_disco.fields.uai_numbers import LEAST_PLAIN, MOST_PLAIN, energy_of, float_of
from pyro_disco.fields.uai_text import read_text

NO_INTEGER = 2**31  # above every count and index
_BLOCK_LENGTH = 2**16  # characters; short enough to stay in the processor's cache
_COMMENT = re.compile(r"\n[^\S\n]*[cC]\b.*")
_SPACE = re.compile(r"\s|\Z")
_WORD = re.compile(r"\S+")

# What a character says about its word, as bits. White space has none.
_IN_WORD = 1
_NO_DIGIT = 2
_NOT_ZERO = 4


def _traits(character: str) -> int:
    if character.isspace():
        return 0
    return _IN_WORD | _NO_DIGIT * (not character.isdigit()) | _NOT_ZERO * (character not in "0.eE+-")


_TRAITS = bytes(_traits(chr(code)) for code in range(256))


class Block:
    """Some whole words. Each form of them is made when it is first asked for."""

    def __init__(self, text: str) -> None:
        self._text = text if text.isascii() else " ".join(text.split())
        characters = f" {self._text}".encode("ascii", "replace")
        self._traits = np.frombuffer(characters.translate(_TRAITS), np.uint8)
        in_word = self._traits > 0
        self._is_start = in_word[1:] > in_word[:-1]

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_start))

    @cached_property
    def words(self) -> list[str]:
        return self._text.split()

    @cached_property
    def floats(self) -> np.ndarray:
        """NaN for what is no number."""
        try:
            return np.loadtxt([self._text.replace("\n", " ")], comments=None, ndmin=1)
        except ValueError:
            return np.array([float_of(word) for word in self.words])

    @cached_property
    def integers(self) -> np.ndarray:
        """NO_INTEGER for what is not all digits, or too large."""
        is_digits = self._word_traits & _NO_DIGIT == 0
        integers = np.where(is_digits, self.floats, NO_INTEGER)
        return np.minimum(integers, NO_INTEGER).astype(np.uint32)

    @cached_property
    def energies(self) -> np.ndarray:
        """−ln of each number. NaN for what is negative or no number."""
        floats = self.floats
        is_zero = floats == 0
        is_rare = (floats >= MOST_PLAIN) | (np.abs(floats) <= LEAST_PLAIN)
        if is_zero.any():
            is_rare &= self._word_traits & _NOT_ZERO > 0  # 1e-400 is not 0.00
        with np.errstate(divide="ignore", invalid="ignore"):
            energies = -np.log(floats)
        for place in np.flatnonzero(is_rare).tolist():
            energies[place] = energy_of(self.words[place])
        return energies

    @cached_property
    def _word_traits(self) -> np.ndarray:
        return np.bitwise_or.reduceat(self._traits, np.flatnonzero(self._is_start))


class Tokens:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = path
        self.position = 0
        # With a line end before each line, comments are found fast and lines are easy to count.
        self._text = _COMMENT.sub("\n", "\n" + read_text(path))
        self._cuts = [0]
        while space := _SPACE.search(self._text, self._cuts[-1] + _BLOCK_LENGTH):
            self._cuts.append(space.start())
            if space.start() == len(self._text):
                break
        lengths = (len(Block(self._text[start:stop])) for start, stop in pairwise(self._cuts))
        self._firsts = list(accumulate(lengths, initial=0))
        self._latest: dict[int, Block] = {}

    @property
    def remaining(self) -> int:
        return self._firsts[-1] - self.position

    def ahead(self, count: int) -> Iterator[tuple[Block, slice]]:
        """The blocks that hold the next words, each with its part of them. The position stays."""
        place = self.position
        end = place + min(count, self.remaining)
        while place < end:
            number = bisect_right(self._firsts, place) - 1
            if number not in self._latest:
                text = self._text[self._cuts[number] : self._cuts[number + 1]]
                self._latest = {number: Block(text)}
            first = self._firsts[number]
            stop = min(end, self._firsts[number + 1])
            yield self._latest[number], slice(place - first, stop - first)
            place = stop

    def integers_ahead(self, count: int) -> np.ndarray:
        parts = [block.integers[part] for block, part in self.ahead(count)]
        return np.concatenate([np.empty(0, np.uint32), *parts])

    def require(self, count: int, what: str) -> None:
        """A declared count is checked against the file before anything of that size is made."""
        if count > self.remaining:
            needed = f"{count:,} value{'s' * (count > 1)}"
            problem = f"the file ends in {what}, which needs {needed} and has {self.remaining:,}."
            self.fail(f"{problem} Is it cut off?", self._firsts[-1] - 1)

    def word(self, what: str) -> str:
        self.require(1, what)
        block, part = next(self.ahead(1))
        self.position += 1
        return block.words[part.start]

    def integers(self, count: int, what: str, lowest: int, highest: int = 2**31 - 1) -> np.ndarray:
        self.require(count, what)
        integers = self.integers_ahead(count)
        is_wrong = (integers < lowest) | (integers > highest)
        if is_wrong.any():
            self.position += int(is_wrong.argmax())
            self.refuse_word(what, f"an integer from {lowest} to {highest}")
        self.position += count
        return integers.astype(np.int64)

    def integer(self, what: str, lowest: int = 0, highest: int = 2**31 - 1) -> int:
        return int(self.integers(1, what, lowest, highest)[0])

    def starts_with_a_line_of_one(self) -> bool:
        first, second = islice(_WORD.finditer(self._text), 2)
        return "\n" in self._text[first.end() : second.start()]

    def line_with(self, character: str) -> int | None:
        offset = self._text.find(character)
        return None if offset < 0 else self._text.count("\n", 0, offset)

    def line_of(self, position: int) -> int:
        if not self._firsts[-1]:
            return 1
        number = bisect_right(self._firsts, position) - 1
        words = _WORD.finditer(self._text, self._cuts[number])
        word = next(islice(words, position - self._firsts[number], None))
        return self._text.count("\n", 0, word.start())

    def finish(self) -> None:
        if self.remaining:
            problem = f"{self.remaining:,} values are left over, so the declared counts are too low."
            self.fail(problem, self.position)

    def refuse_word(self, what: str, expected: str) -> NoReturn:
        self.fail(f"{what} has {self.word(what)[:30]!r} where {expected} belongs.")

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self.position - 1 if position is None else position
        raise ValueError(f"{self.path}, line {self.line_of(max(position, 0))}: {problem}")
