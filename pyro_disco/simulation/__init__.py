"""Inference and checks that need only draws from a model."""
