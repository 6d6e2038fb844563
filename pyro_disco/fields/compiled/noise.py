"""Counter-based random numbers: a draw depends on its stream and position, never on which thread asks."""

import numpy as np

from pyro_disco.fields.compiled import inlined
from pyro_disco.fields.compiled.elementary import MANTISSA_BITS, log
from pyro_disco.fields.compiled.simd import Vector, Width, lane_numbers, to_float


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
def flip_allowance(stream: np.uint64, position: int, metropolis: bool, width: Width) -> Vector:
    """A flip is taken if its cost is below this times the temperature.

    Exponential noise gives the Metropolis rule, and logistic noise gives Gibbs sampling.
    """
    u = uniform(stream, position, width)
    return 0 - log(u if metropolis else u / (1 - u))


@inlined
def gumbel(stream: np.uint64, position: int, width: Width) -> Vector:
    return 0 - log(0 - log(uniform(stream, position, width)))
