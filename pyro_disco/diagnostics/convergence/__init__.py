"""Measure whether chains have burnt in, have mixed, and meet the usual standards."""
