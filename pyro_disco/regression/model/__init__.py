"""The parts of a fitted regressor, which turn a matrix and noise into draws."""
