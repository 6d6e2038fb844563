"""Count the modes of draws."""
