"""The Decision Tree Field."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.checks import as_integers, as_tensor, new_rng
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.trees.factor_types import FactorType, default_factor_types
from pyro_disco.trees.features import CategoryTests, FeatureTests
from pyro_disco.trees.inputs import encode_labels, read_image, read_label_images
from pyro_disco.trees.learning import learn
from pyro_disco.trees.unrolled import Tables


class DecisionTreeField(nn.Module):
    """A conditional random field whose energies decision trees choose from the image (Nowozin et al. 2011)."""

    def __init__(
        self,
        factor_types: Sequence[FactorType] | None = None,
        features: FeatureTests | None = None,
        ignore_label: int = -1,
        random_state: int | None = None,
    ) -> None:
        super().__init__()
        self.factor_types, self.features = factor_types, features
        self.ignore_label, self.random_state = ignore_label, random_state

    def fit(self, images: Any, labels: Any, given: Any = None) -> Self:
        """Grow the trees, fit their tables by pseudolikelihood, and refine them."""
        rng = new_rng(self.random_state)
        images = [read_image(f"images[{number}]", image) for number, image in enumerate(images)]
        labels = read_label_images("labels", labels, images)
        self.classes_ = np.setdiff1d(np.concatenate([np.unique(image) for image in labels]), self.ignore_label)
        labels = [encode_labels("labels", image, self.classes_, self.ignore_label) for image in labels]
        self.features_ = (self.features or CategoryTests()).calibrate(images)
        self.factor_types_ = list(self.factor_types or default_factor_types())
        given = self._read_given(given, images)
        self._structure, weights = learn(
            images, labels, given, len(self.classes_), self.factor_types_, self.features_, rng
        )
        self.weights, self.trust = nn.ParameterList(weights.nodes), nn.Parameter(weights.trust)
        return self

    def forward(self, image: Any, given: Any = None) -> FactorGraph:
        """The distribution over the label indices of an image (H, W), or of a stack of them."""
        stack = as_tensor("image", image)
        images = [read_image("image", entry) for entry in stack.reshape(-1, *stack.shape[-2:])]
        given = self._read_given(given if given is None or stack.dim() > 2 else [given], images)
        return self._structure.graph(Tables(list(self.weights), self.trust), images, given, stack.shape[:-2])

    def _read_given(self, given: Any, images: list[np.ndarray]) -> list[np.ndarray]:
        if given is None:
            return [np.full(image.shape[:2], -1) for image in images]
        return [
            encode_labels("given", image, self.classes_, self.ignore_label)
            for image in read_label_images("given", given, images)
        ]

    def encode(self, labels: Any) -> Tensor:
        """Label values as indices into ``classes_``, with −1 for ``ignore_label``."""
        values = as_integers("labels", labels).cpu().numpy()
        return torch.from_numpy(encode_labels("labels", values, self.classes_, self.ignore_label))

    def decode(self, indices: Any) -> np.ndarray:
        """The reverse of :meth:`encode`."""
        return np.append(self.classes_, self.ignore_label)[as_integers("indices", indices).cpu().numpy()]
