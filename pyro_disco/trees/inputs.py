"""Read images and label images."""

from typing import Any

import numpy as np

from pyro_disco.checks import as_integers, as_tensor, check_finite


def read_image(name: str, image: Any) -> np.ndarray:
    """(H, W, C)"""
    tensor = as_tensor(name, image).detach().cpu()
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. An image is (H, W) or (H, W, channels).")
    check_finite(name, tensor, "Fill those pixels, or give them a value of their own.")
    return np.atleast_3d(tensor.numpy())


def read_label_images(name: str, labels: Any, images: list[np.ndarray]) -> list[np.ndarray]:
    if len(labels) != len(images):
        raise ValueError(f"{name} has {len(labels)} entries for {len(images)} images. Pass one for each.")
    arrays = [as_integers(f"{name}[{number}]", entry).cpu().numpy() for number, entry in enumerate(labels)]
    for number, (array, image) in enumerate(zip(arrays, images, strict=True)):
        if array.shape != image.shape[:2]:
            raise ValueError(
                f"{name}[{number}] has shape {array.shape}, but its image is {image.shape[:2]}. Pass one label "
                "for each pixel."
            )
    return arrays


def encode_labels(name: str, labels: np.ndarray, classes: np.ndarray, ignore_label: int) -> np.ndarray:
    """Places in ``classes``, and −1 for ``ignore_label``."""
    indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    strangers = (classes[indices] != labels) & (labels != ignore_label)
    if strangers.any():
        raise ValueError(
            f"{name} holds {labels[strangers][0]}, which is not among the classes {classes.tolist()}. Use those, "
            f"or {ignore_label} for an unknown label."
        )
    return np.where(labels == ignore_label, -1, indices)
