"""The network from data to a distribution of the latents, and the limits of what it knows."""
