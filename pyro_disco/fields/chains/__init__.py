"""Markov chains over a batch of graphs: their state, their moves and their temperatures."""
