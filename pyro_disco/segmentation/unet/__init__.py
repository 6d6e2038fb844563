"""The U-Net that a DiscoField trains: its layers, its minibatches and its training."""

from pyro_disco.moved_classes import finder_for

__getattr__ = finder_for(__name__)
