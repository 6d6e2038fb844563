"""The Decision Tree Field."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.checks import as_integers, as_tensor, draw_seed
from pyro_disco.fields.factors import Factors
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.compiled.routing import find_leaves, list_factors
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.factor_types import FactorType, default_factor_types
from pyro_disco.trees.features import CategoryTests, FeatureTests
from pyro_disco.trees.forest import arity_of, factor_type_of_nodes, grow_forests, path_sums
from pyro_disco.trees.inputs import encode_labels, read_image, read_label_images
from pyro_disco.trees.pseudolikelihood import Terms, fit_pseudolikelihood
from pyro_disco.trees.refinement import refine
from pyro_disco.trees.unrolled import unroll

_NUM_SWEEPS = 50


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
        rng = np.random.default_rng(draw_seed() if self.random_state is None else self.random_state)
        images = [read_image(f"images[{number}]", image) for number, image in enumerate(images)]
        labels = read_label_images("labels", labels, images)
        given = (
            [np.full_like(image, self.ignore_label) for image in labels]
            if given is None
            else read_label_images("given", given, images)
        )
        self.classes_ = np.setdiff1d(
            np.concatenate([np.unique(image) for image in labels]), self.ignore_label
        )
        labels, given = (
            [encode_labels(name, image, self.classes_, self.ignore_label) for image in part]
            for name, part in (("labels", labels), ("given", given))
        )
        self.features_ = (self.features or CategoryTests()).calibrate(images)
        self.factor_types_ = list(self.factor_types or default_factor_types())
        data = Dataset.build(self.features_, images, labels, given, len(self.classes_))
        self._forests = grow_forests(data, self.factor_types_, self.features_, rng)
        graphs = thread_map(lambda image: unroll(self._forests, data, image), range(len(images)))
        scales = torch.tensor(
            [kind.prior_scale or (0.05 if kind.arity == 1 else 0.03) for kind in self.factor_types_]
        )
        precisions = [
            scales[factor_type_of_nodes(f)].reshape(-1, *[1] * arity_of(f)) ** -2 for f in self._forests
        ]
        weights = fit_pseudolikelihood(
            Terms(self._forests, graphs, data.num_labels, 1.0, rng), precisions, 50
        )
        self.weights = nn.ParameterList(refine(self._forests, graphs, weights, precisions, rng))
        return self

    def forward(self, image: Any, given: Any = None) -> FactorGraph:
        """The distribution over the label indices of an image (H, W), or of a stack of them."""
        stack = as_tensor("image", image)
        shape, num_labels = stack.shape[-2:], len(self.classes_)
        known = torch.full(stack.shape, -1) if given is None else self.encode(given)
        is_free = (known < 0).reshape(-1, *shape).any(0).numpy()
        planes = [self.features_.planes(read_image("image", entry)) for entry in stack.reshape(-1, *shape)]
        groups = []
        for forest, weights in zip(self._forests, self.weights, strict=True):
            members, starts = list_factors(forest.offsets, is_free)
            rows, columns = np.divmod(members[:, 0], shape[1])
            leaves = np.stack(
                [
                    find_leaves(
                        forest,
                        Planes(entry.reshape(shape.numel(), -1), False),
                        (0, *shape),
                        rows,
                        columns,
                        starts,
                    )
                    for entry in planes
                ]
            )
            index = torch.from_numpy(leaves.view(np.int32)).reshape(*stack.shape[:-2], -1)
            groups.append(Factors.trusted(torch.from_numpy(members), path_sums(forest, weights), index))
        return FactorGraph._from_checked(
            torch.zeros(shape.numel(), num_labels), groups, shape, _NUM_SWEEPS
        ).clamp(known)

    def encode(self, labels: Any) -> Tensor:
        """Label values as indices into ``classes_``, with −1 for ``ignore_label``."""
        values = as_integers("labels", labels).cpu().numpy()
        return torch.from_numpy(encode_labels("labels", values, self.classes_, self.ignore_label))

    def decode(self, indices: Any) -> np.ndarray:
        """The reverse of :meth:`encode`."""
        return np.append(self.classes_, self.ignore_label)[as_integers("indices", indices).cpu().numpy()]
