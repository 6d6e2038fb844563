"""Counter-based random numbers.

A draw depends on its stream and position, never on which thread asks.
"""

import numpy as np

from pyro_disco.runtime.elementary import MANTISSA_BITS, log
from pyro_disco.runtime.jit import inlined
from pyro_disco.runtime.simd import Vector, Width, lane_numbers, load, store, to_float, width_of

# Noise is made ahead, in short loops of independent steps that the processor can overlap.
BUFFER_SIZE = 1024
_WIDTH = width_of(16)


@inlined
def open_stream(seed: int, sweep: int, chain: int, block: int) -> np.uint64:
    """A key for one chain's visit to one block, by the SplitMix64 mixing function."""
    key = np.uint64(seed)
    for part in (sweep, chain, block):
        key += np.uint64(part + 1) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        key ^= key >> np.uint64(31)
    return key


@inlined
def _scramble(bits: Vector) -> Vector:
    """The 32-bit finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@inlined
def uniform(stream: np.uint64, position: int, width: Width) -> Vector:
    """The stream's draws from ``position`` on, strictly between 0 and 1."""
    bits = _scramble(_scramble(lane_numbers(width) + position + stream) ^ (stream >> np.uint64(32)))
    return (to_float(bits >> (32 - MANTISSA_BITS)) + 0.5) * 2.0**-MANTISSA_BITS


@inlined
def fill_flip_allowances(
    buffer: np.ndarray, stream: np.uint64, position: int, needed: int, metropolis: bool
) -> None:
    """A flip is taken if its cost is below its allowance times the temperature.

    Exponential noise gives the Metropolis rule, and logistic noise gives Gibbs sampling.
    """
    for first in range(0, min(needed, BUFFER_SIZE), len(_WIDTH)):
        u = uniform(stream, position + first, _WIDTH)
        store(buffer, first, u if metropolis else u / (1 - u))
    _negate_logs(buffer, needed)


@inlined
def fill_uniform(buffer: np.ndarray, stream: np.uint64, position: int, needed: int) -> None:
    for first in range(0, min(needed, BUFFER_SIZE), len(_WIDTH)):
        store(buffer, first, uniform(stream, position + first, _WIDTH))


@inlined
def fill_gumbel(buffer: np.ndarray, stream: np.uint64, position: int, needed: int) -> None:
    fill_uniform(buffer, stream, position, needed)
    _negate_logs(buffer, needed)
    _negate_logs(buffer, needed)


@inlined
def _negate_logs(buffer: np.ndarray, needed: int) -> None:
    for first in range(0, min(needed, BUFFER_SIZE), len(_WIDTH)):
        store(buffer, first, 0 - log(load(buffer, first, _WIDTH)))
