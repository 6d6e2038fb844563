"""The experiments of Decision Tree Fields, which label images."""
