"""Structured prediction with honest uncertainty in Pyro: DISCO Nets and Decision Tree Fields."""

import lazy_loader

from pyro_disco import moved_classes

# The public names are in __init__.pyi. Each is imported on first use, so that nobody waits for
# numba, ArviZ or scikit-learn in vain.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

moved_classes.register()
