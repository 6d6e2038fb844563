"""The compiled loops of the moves that a model judges."""
