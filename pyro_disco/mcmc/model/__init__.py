"""Read a Pyro model: its sites, its likelihood by pixel, and its conditional densities."""
