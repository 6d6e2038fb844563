"""DiscoField: marginals from a network and boosted trees, and draws from smooth noise."""
