"""Read the numbers of a UAI file, keeping track of where they are."""

import codecs
import gzip
import io
import math
import re
import zlib
from decimal import Decimal
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NoReturn

MAX_FILE_BYTES = 2**28  # after decompression


class Tokens:
    def __init__(self, path: str | PathLike[str]) -> None:
        self._path, self._text = path, _read_text(Path(path))
        self._tokens, self.position = self._text.split(), 0

    @property
    def remaining(self) -> int:
        return len(self._tokens) - self.position

    def words(self, count: int, what: str) -> list[str]:
        """A declared count is checked against the file before anything of that size is made."""
        if count > self.remaining:
            needed = f"{count:,} value{'s' * (count > 1)}"
            self.fail(
                f"the file ends in {what}, which needs {needed} and has {self.remaining:,}. Is it cut off?",
                len(self._tokens) - 1,
            )
        self.position += count
        return self._tokens[self.position - count : self.position]

    def integers(self, count: int, what: str, lowest: int = 0, highest: int = 2**31 - 1) -> list[int]:
        words = self.words(count, what)
        for place, word in enumerate(words, self.position - count):
            if not (word.isascii() and word.isdigit() and len(word) < 20 and lowest <= int(word) <= highest):
                self.fail(f"{what} has {word[:30]!r} where an integer from {lowest} to {highest} belongs.", place)
        return [int(word) for word in words]

    def integer(self, what: str, lowest: int = 0, highest: int = 2**31 - 1) -> int:
        return self.integers(1, what, lowest, highest)[0]

    def energies(self, count: int, what: str) -> list[float]:
        """−ln of the next values."""
        energies = [_energy(word) for word in self.words(count, what)]
        for place, energy in enumerate(energies, self.position - count):
            if not energy > -math.inf:
                self.fail(
                    f"{what} has {self._tokens[place][:30]!r} where a finite, non-negative number belongs.", place
                )
        return energies

    def starts_with_a_line_of_one(self) -> bool:
        return len(self._text.lstrip().partition("\n")[0].split()) == 1

    def finish(self) -> None:
        if self.remaining:
            self.fail(f"{self.remaining:,} values are left over, so the declared counts are too low.", self.position)

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self.position - 1 if position is None else position
        token = next(islice(re.finditer(r"\S+", self._text), max(position, 0), None), None)
        line = 1 + self._text.count("\n", 0, token.start() if token else 0)
        raise ValueError(f"{self._path}, line {line}: {problem}")


def _energy(word: str) -> float:
    """NaN for what is no table value. Decimal takes over where a float would overflow or lose digits."""
    try:
        value = float(word)
        if 1e-300 < value < 1e300:
            return -math.log(value)
        return -float(Decimal(word).ln())
    except (ValueError, ArithmeticError):
        return math.nan


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, "rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged or cut-off gzip file ({error}). Fetch it again.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} holds more than {MAX_FILE_BYTES:,} bytes of text. Build so large a graph from arrays."
        )
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()
