"""The demo and its baselines. Only the command line imports this package."""
