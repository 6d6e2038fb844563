"""Logarithms and exponentials of vectors, which LLVM would otherwise compute a lane at a time."""

import math

import numpy as np

from pyro_disco.runtime.jit import inlined
from pyro_disco.runtime.simd import Vector, from_bits, to_bits, to_float, to_integer, where

MANTISSA_BITS = 23
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.uint32))


@inlined
def log(x: Vector) -> Vector:
    """ln x to float32 precision: write x = 2ᵉ·m with m near 1, and sum ln m = 2·artanh((m − 1)/(m +
    1)).
    """
    shifted = to_bits(x) - _SQRT_HALF_BITS
    exponent = to_float((shifted + (127 << MANTISSA_BITS)) >> MANTISSA_BITS) - 127
    mantissa = from_bits((shifted & (2**MANTISSA_BITS - 1)) + _SQRT_HALF_BITS)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    return exponent * math.log(2) + ratio * (
        2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7)))
    )


@inlined
def exp_of_negative(x: Vector) -> Vector:
    """e⁻ˣ for x ≥ 0, and 0 from e⁻⁶⁰ down: write −x = n·ln 2 + r with r small, and sum the series
    of eʳ.
    """
    halvings = to_integer(where(x < 60, x, 0) * (1 / math.log(2)) + 0.5)
    r = to_float(halvings) * math.log(2) - x
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return where(x < 60, series * from_bits((127 - halvings) * 2**MANTISSA_BITS), 0)
