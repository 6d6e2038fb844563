"""The training set, what is held out of it, and the profile that new images are compared with."""
