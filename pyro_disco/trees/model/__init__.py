"""A fitted field: all that loading it and predicting with it need."""

from pyro_disco.old_paths import finder_for

__getattr__ = finder_for(__name__)
