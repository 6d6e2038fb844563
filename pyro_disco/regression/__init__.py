"""DiscoRegressor: an ensemble of noise-fed networks for tables."""
