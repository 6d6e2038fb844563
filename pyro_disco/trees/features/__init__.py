"""Families of feature tests. Each turns an image into planes, and says which tests to try."""
