"""The regressor's compiled loops."""
