"""Structured prediction with honest uncertainty in Pyro: DISCO Nets and Decision Tree Fields."""

import lazy_loader

from pyro_disco import old_paths

# The public names are in __init__.pyi. Each is imported on first use, so that nobody waits for
# numba, ArviZ or scikit-learn in vain.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

old_paths.register()
