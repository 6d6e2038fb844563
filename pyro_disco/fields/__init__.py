"""Discrete factor graphs and their inference. Nothing here knows of trees."""
