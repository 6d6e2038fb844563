"""Smooth noise, which turns probabilities into whole label images, and its calibration."""
