"""The numba loops. They check nothing: their callers hand them validated, packed arrays."""
