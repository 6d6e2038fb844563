"""Fit the parts of a regressor, and calibrate them on held-out rows."""
