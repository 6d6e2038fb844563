"""Kernels for Pyro's MCMC over models that hold a factor graph."""
