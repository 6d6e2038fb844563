"""Read the numbers of a UAI file a block at a time, keeping track of where they are."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from typing import NoReturn

import numpy as np

from pyro_disco.fields.uai.block import Block
from pyro_disco.fields.uai.text import read_text
from pyro_disco.runtime.files import FilePath

_BLOCK_LENGTH = 2**16  # characters; short enough to stay in the processor's cache
_COMMENT = re.compile(r"\n[^\S\n]*[cC]\b.*")
_SPACE = re.compile(r"\s|\Z")
_WORD = re.compile(r"\S+")


class Tokens:
    def __init__(self, path: FilePath) -> None:
        self.path = path
        self.position = 0
        # With a line end before each line, comments are found fast and lines are easy to count.
        self._text = "\n" + read_text(path)
        if "c" in self._text or "C" in self._text:
            self._text = _COMMENT.sub("\n", self._text)
        # The header has a block of its own, so that the others hold only numbers.
        header = _WORD.search(self._text)
        self._cuts = [0, header.end() if header else 0]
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
        parts = [block.integers(part) for block, part in self.ahead(count)]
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
            problem = f"{self.remaining:,} values are left over"
            self.fail(f"{problem}, so the declared counts are too low.", self.position)

    def refuse_word(self, what: str, expected: str) -> NoReturn:
        self.fail(f"{what} has {self.word(what)[:30]!r} where {expected} belongs.")

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self.position - 1 if position is None else position
        raise ValueError(f"{self.path}, line {self.line_of(max(position, 0))}: {problem}")
