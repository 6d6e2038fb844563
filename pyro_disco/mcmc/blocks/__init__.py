"""The moves that a chain over several latents is made of, one a file."""
