"""Hand a run to ArviZ, with what its model says at each draw."""
