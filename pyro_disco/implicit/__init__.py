"""Distributions that can be sampled but have no density, and how to train them."""
