"""The flat arrays that the compiled loops read."""

from typing import NamedTuple

import numpy as np

# A *probe* is the value of one plane near one member of a factor: (member, *offset, plane).
# A *test* is (*probe A, *probe B, sign). Its response is A + sign·B, so a sign of 0 leaves A alone.
# A *site* is where a factor's first member lies: (the image's first pixel, *its shape, *the place).

MAX_OFFSET = 2**14  # keeps the arithmetic of probes within 32 bits
MAX_THRESHOLDS = 24  # of one test while growing; a whole number of vectors

NUM_LEVELS = 8  # of an oblivious tree, whose leaves a byte can number
PIXELS_IN_LANES = 32  # of a row, which are tested together

# Depth-normalised offsets are as given where the depth plane has this value.
REFERENCE_DEPTH = 4096


class Planes(NamedTuple):
    """The feature planes of several images, end to end."""

    values: np.ndarray  # (plane, pixel) int16
    depth_plane: int | None  # None is a type of its own, so the depth arithmetic is compiled away
    axes: tuple[int, ...]  # a zero for each axis of an image, so that loops over them are unrolled


class Strip(NamedTuple):
    """Some columns of one image's planes, arranged so that no probe needs clamping.

    A *row* runs along the last axis. Probes that leave the image on that axis find copies of its
    edge. On the other axes, they find an entry of ``row_starts`` that points back to its edge.
    """

    values: np.ndarray  # (plane, row, column) int16
    row_starts: np.ndarray  # over the rows with their halo, flat: the place of the first own column
    row_strides: np.ndarray  # (axis − 1,) in ``row_starts``
    halos: np.ndarray  # (axis,) an offset beyond these reads what they read
    num_columns: int  # of its own


class Forest(NamedTuple):
    """All the trees whose factors have the same number of pixels.

    A parent comes before its children.
    """

    offsets: np.ndarray  # (tree, member, axis), the first member's being zero
    roots: np.ndarray  # (tree,)
    factor_types: np.ndarray  # (tree,) its place in the field's list
    tests: np.ndarray  # (node, column) int32
    thresholds: np.ndarray  # (node,) a response above it goes right
    left_children: np.ndarray  # (node,) 0 at a leaf; the right child is the next node


class ObliviousTrees(NamedTuple):
    """Unary trees that ask one test on each level. The answers spell the leaf's number."""

    tests: np.ndarray  # (tree, level, column) int32
    thresholds: np.ndarray  # (tree, level)
    tables: np.ndarray  # (tree, leaf, lane) the labels' energies, padded with zeros to a vector
