"""List the factors of a grid."""

import numpy as np

from pyro_disco.runtime.jit import compiled


@compiled
def fill_factors(
    offsets: np.ndarray,
    shape: tuple[int, ...],
    is_free: np.ndarray,
    members: np.ndarray,
    places: np.ndarray,
) -> int:
    """Fill in the factors that fit and have a free member, and count them. ``is_free`` is flat."""
    arity = len(offsets)
    here = np.zeros(len(shape), np.int64)
    count = 0
    for is_free_here in is_free:
        # A factor is listed by its first free member, and so just once.
        for first_free in range(arity if is_free_here else 0):
            for axis in range(len(shape)):
                places[count, axis] = here[axis] - offsets[first_free, axis]
            for member in range(arity):
                pixel = 0
                is_inside = True
                for axis in range(len(shape)):
                    place = places[count, axis] + offsets[member, axis]
                    pixel = pixel * shape[axis] + place
                    is_inside &= 0 <= place < shape[axis]
                if not is_inside or (member < first_free and is_free[pixel]):
                    break
                members[count, member] = pixel
            else:
                count += 1
        for axis in range(len(shape) - 1, -1, -1):  # on to the next pixel
            here[axis] += 1
            if here[axis] < shape[axis]:
                break
            here[axis] = 0
    return count
