"""The hand pose experiment of DISCO Nets."""
