"""The numba loops over drawn label images. They check nothing."""
