"""A fitted field: all that loading it and predicting with it need."""

from pyro_disco.moved_classes import finder_for

__getattr__ = finder_for(__name__)
