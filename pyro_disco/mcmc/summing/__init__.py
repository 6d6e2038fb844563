"""Sum latent fields out of a model, for SVI and NUTS."""
