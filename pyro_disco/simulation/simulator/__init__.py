"""Run a Pyro model forwards, for pairs of latents and data."""
