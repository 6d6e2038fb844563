"""The numba loops of the trees. They check nothing."""
