"""Pictures. Each function draws on the matplotlib axes ``ax``, or on new ones, and returns them."""

from pyro_disco.plots.trees import plot_leaf_patches, plot_tree_tables

__all__ = ["plot_leaf_patches", "plot_tree_tables"]
