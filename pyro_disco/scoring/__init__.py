"""Scores of samples, and point decisions from them."""
