"""The kernels that users pass to a runner: their settings, and their moves on a field alone."""
