"""Quantities of label images with their intervals, and the report on how well those hold."""
