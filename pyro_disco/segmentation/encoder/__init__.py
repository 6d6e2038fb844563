"""A frozen, pretrained backbone, and the features that it gives an image."""
