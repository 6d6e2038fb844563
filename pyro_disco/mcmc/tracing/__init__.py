"""Read from the form of a model which of its terms can follow which entries of a latent."""
