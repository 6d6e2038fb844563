"""Read tables as people have them: exactly, or not at all."""
