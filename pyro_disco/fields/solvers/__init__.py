"""The algorithms behind a graph's marginals, draws, minima and partition function."""
