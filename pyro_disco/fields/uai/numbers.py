"""Table values as words, and back, also far beyond the range of floats."""

import math
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal

from pyro_disco.fields.factors import FORBIDDEN

# Between these, a float holds a table value with all its digits.
LEAST_PLAIN = 1e-300
MOST_PLAIN = 1e300

# Room for an exponent of 30 digits beside a mantissa of 17.
_EXACT = Context(prec=50, Emax=MAX_EMAX, Emin=MIN_EMIN)
_LN_10 = _EXACT.ln(10)


def float_of(word: str) -> float:
    """NaN for what is no number."""
    try:
        return float(word)
    except ValueError:
        return math.nan


def energy_of(word: str) -> float:
    """−ln of a number, or NaN. The exponent is taken apart, as it may be too long for Decimal."""
    mantissa, _, exponent = word.lower().partition("e")
    try:
        logarithm = _EXACT.ln(Decimal(mantissa))
        return -float(_EXACT.fma(Decimal(exponent or 0), _LN_10, logarithm))
    except ArithmeticError:
        return math.nan


def value_word(energy: float) -> str:
    if energy >= FORBIDDEN:
        return "0"
    if abs(energy) < 700:
        return repr(math.exp(-energy))
    logarithm = Decimal.from_float(-energy)
    exponent = math.floor(_EXACT.divide(logarithm, _LN_10))
    rest = _EXACT.fma(-exponent, _LN_10, logarithm)
    return f"{math.exp(rest):.16f}e{exponent}"


def logarithm_word(energy: float) -> str:
    return "-inf" if energy >= FORBIDDEN else repr(0.0 - energy)
