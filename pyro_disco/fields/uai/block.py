"""Turn a piece of a UAI file's text into arrays, with one entry for each word."""

from functools import cached_property

import numpy as np

from pyro_disco.fields.uai.numbers import LEAST_PLAIN, MOST_PLAIN, energy_of, float_of

NO_INTEGER = 2**31  # above every count and index
_MOST_DIGITS = 19

# A digit's code is its value. These are the codes of the other characters.
_OTHER = 10
_SPACE = 11


def _code(character: str) -> int:
    if character in "0123456789":
        return int(character)
    return _SPACE if character.isspace() else _OTHER


_CODES = bytes(_code(chr(byte)) for byte in range(256))


class Block:
    """Some whole words. Each form of them is made when it is first asked for."""

    def __init__(self, text: str) -> None:
        self._text = text if text.isascii() else " ".join(text.split())
        characters = f" {self._text} ".encode("ascii", "replace")
        self._codes = np.frombuffer(characters.translate(_CODES), np.uint8)
        in_word = self._codes != _SPACE
        self._precedes_word = in_word[1:] > in_word[:-1]

    def __len__(self) -> int:
        return int(np.count_nonzero(self._precedes_word))

    @cached_property
    def words(self) -> list[str]:
        return self._text.split()

    def integers(self, which: slice | np.ndarray) -> np.ndarray:
        """Of some words. NO_INTEGER for what is not all digits, or too large."""
        starts = self._starts[which]
        codes = self._codes.take(starts)
        values = codes.astype(np.int64)
        is_open = codes < _OTHER
        is_wrong = ~is_open
        for place in range(1, _MOST_DIGITS + 1):
            codes = self._codes[min(place, len(self._codes) - 1) :].take(starts, mode="clip")
            is_wrong |= is_open & (codes == _OTHER)
            is_open &= codes < _OTHER
            if not is_open.any():
                break
            values = np.where(is_open, np.minimum(10 * values + codes, NO_INTEGER), values)
        values[is_wrong | is_open] = NO_INTEGER
        return values.astype(np.uint32)

    @cached_property
    def floats(self) -> np.ndarray:
        """NaN for what is no number."""
        if self._is_all_digits:  # as tables of constraints are, where words are short and many
            integers = self.integers(slice(None))
            if integers.max() < NO_INTEGER:
                return integers.astype(float)
        try:
            return np.loadtxt([self._text.replace("\n", " ")], comments=None, ndmin=1)
        except ValueError:
            return np.array([float_of(word) for word in self.words])

    @cached_property
    def energies(self) -> np.ndarray:
        """−ln of each number. NaN for what is negative or no number."""
        floats = self.floats
        is_zero = floats == 0
        is_rare = (floats >= MOST_PLAIN) | (np.abs(floats) <= LEAST_PLAIN)
        if is_zero.any():
            is_rare &= self._may_be_positive()  # 1e-400 is not 0.00
        with np.errstate(invalid="ignore"):
            energies = -np.log(floats + is_zero)  # the logarithm of 0 is slow
        energies[np.flatnonzero(is_zero)] = np.inf
        for place in np.flatnonzero(is_rare).tolist():
            energies[place] = energy_of(self.words[place])
        return energies

    def _may_be_positive(self) -> np.ndarray:
        if self._is_all_digits:
            return self.floats > 0
        is_significant = (self._codes > 0) & (self._codes < _OTHER)
        return np.logical_or.reduceat(is_significant, self._starts)

    @cached_property
    def _is_all_digits(self) -> bool:
        return not (self._codes == _OTHER).any()

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(self._precedes_word) + 1
