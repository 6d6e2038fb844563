"""The DiscoField."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.no_data import filled
from pyro_disco.images.patches import USUAL_REACH
from pyro_disco.images.reader import Query
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.runtime.checks import check_count
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import Ranks, Team
from pyro_disco.segmentation.distribution import label_images
from pyro_disco.segmentation.marginals import LARGEST_WHOLE_IMAGE, Marginals
from pyro_disco.segmentation.parts import UsersNetwork
from pyro_disco.trees.features.intensity import IntensityTests


class DiscoField(ImageEstimator):
    """Labels images, with joint draws whose intervals for areas and counts are checked.

    Each pixel's probabilities come from a small network and from boosted trees, weighed on held-out
    images. Smooth noise, fitted there by an energy score, decides which pixels err together. After
    ``fit``, ``classes_`` lists the labels, ``parts_`` has the weights of the parts that were kept,
    and ``validation_`` reports on the held-out images.

    :param network: your own trained module, from images (N, C, H, W) to logits (N, L, H, W). It
        gets the images' values as you pass them, as floats. ``fit`` then only calibrates a copy of
        it and fits the noise, and needs images that the module was not trained on.
    :param ignore_label: the value that marks an unknown label.
    :param random_state: a seed for fits and draws. None follows ``pyro.set_rng_seed``.
    :param num_steps: of training the network; by default 200 to 3,200, by the amount of data.
    :param channel_axis: 0 or −1 within an image, for shapes that leave it open.
    :param progress: whether to show progress bars.
    :param spatial_dims: 2 for images (H, W), and 3 for volumes (D, H, W).
    :param memory_gb: about how much training may keep of the images. Past that, it learns from
        random patches.
    :param normalize: whether to scale each image by its own percentiles, against changes of
        exposure. By default only if that clearly helps on held-out images, and not for your
        own ``network``.
    :param classes: the values or RGB colours of the classes, where the masks leave them in doubt.
        Blends of them, as smoothing and JPEG leave, are then rounded.
    """

    def __init__(
        self,
        network: nn.Module | None = None,
        ignore_label: int = -1,
        random_state: int | None = None,
        *,
        num_steps: int | None = None,
        channel_axis: int | None = None,
        progress: bool = True,
        spatial_dims: int = 2,
        memory_gb: float = 4.0,
        normalize: bool | None = None,
        classes: ArrayLike | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.ignore_label = ignore_label
        self.random_state = random_state
        self.num_steps = num_steps
        self.channel_axis = channel_axis
        self.progress = progress
        self.spatial_dims = spatial_dims
        self.memory_gb = memory_gb
        self.normalize = normalize
        self.classes = classes
        self._features: IntensityTests | None = None
        self._check_options()

    def fit(
        self,
        images: Images,
        labels: Images,
        given: Images | None = None,
        *,
        distributed: Ranks = None,
    ) -> Self:
        """Train the parts, then weigh them and fit the noise on held-out images.

        :param images: each (H, W), or with channels last or first. One image, a stack, or a
            sequence of any sizes, which may be lazy.
        :param labels: (H, W) whole numbers for each image, with ``ignore_label`` where unknown.
        :param given: (H, W) for each image: the labels that will be known at prediction too, and
            ``ignore_label`` elsewhere.
        :param distributed: True, or a process group, to fit one field with the other ranks of
            ``torch.distributed``. Each passes its own images.
        """
        # Prediction has no need of these.
        from pyro_disco.segmentation.fit import calibrate_network, fit_parts, fit_to_strokes
        from pyro_disco.trees.training.preparation import prepare

        has_own_network = self.network is not None
        features = IntensityTests(position=False if has_own_network else None)
        normalize = bool(self.normalize) if has_own_network else self.normalize
        with Team.asked_for(distributed).at_work() as team, torch.enable_grad():
            with team.failing_together():
                self._check_options()
                source = self._open(images, labels, given, features, has_own_network)
            settings = has_own_network, self.num_steps, self.ignore_label, self.memory_gb, normalize
            team.require_same_settings("DiscoField", (settings, self.classes))
            rng = self._training_rng()
            examples = self._collect(source, self._pixel_budget, USUAL_REACH, rng)
            examples, features, experience, are_strokes = prepare(
                features, normalize, examples, not has_own_network, rng
            )
            examples = examples.map(lambda own: own._replace(image=filled(own.image)))
            with progress_bar(show=self.progress and team.rank == 0, leave=False) as bar:
                if self.network is not None:
                    fit = calibrate_network(self.network, examples, rng, bar)
                elif are_strokes:
                    features, fit = fit_to_strokes(features, examples, rng)
                else:
                    fit = fit_parts(features, examples, self.num_steps, rng, bar)
            has_given = examples.has_given()
        self._adopt(examples.code, features, fit.marginals, has_given)
        self._experience = replace(experience, spreads_corrections=not has_given)
        self._noise = fit.noise
        self._validation = fit.validation
        self._warn_if_dishonest()
        return self

    def forward(self, image: Images, given: Images | None = None) -> Implicit:
        """The distribution over label indices, with event shape (H, W). It has no gradients.

        :param image: one image, or a batch of N of one size, which gives the batch shape (N,).
        :param given: (H, W) for each image: labels to keep, and ``ignore_label`` elsewhere.
        """
        empty = self._shape_if_empty(image)
        if empty and len(empty) > 1:
            probabilities = self.predict_proba(image)
        else:
            query = self._read_batch(image, given)
            probabilities = np.stack(list(self._marginals(query)))
            probabilities = probabilities[0] if query.entries.is_single else probabilities
        assert self._noise is not None
        return label_images(probabilities, self._noise, self._expectations().num_axes)

    def predict(self, images: Images, given: Images | None = None) -> Results:
        """(H, W) for each image: each pixel's most probable label, in the training labels' values.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        if empty := self._shape_if_empty(images):
            return self._no_labels(empty) if len(empty) > 1 else []
        query = self._read("images", images, given)
        return self._predictions(query, self._marginals(query))

    def predict_proba(self, images: Images, given: Images | None = None) -> Results:
        """(H, W, L) for each image, in the order of ``classes_``.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        if empty := self._shape_if_empty(images):
            return np.empty((*empty, len(self.classes_)), np.float32) if len(empty) > 1 else []
        query = self._read("images", images, given)
        return self._probabilities(query, self._marginals(query))

    def __repr__(self) -> str:
        if self._features is None:
            return "DiscoField(not fitted)"
        parts = ", ".join(f"{name} {weight:.2f}" for name, weight in self.parts_.items())
        return f"DiscoField(classes: {self.classes_.tolist()}; weights of the parts: {parts})"

    def _check_options(self) -> None:
        if not isinstance(self.network, nn.Module | None):
            raise TypeError(
                f"network is a {type(self.network).__name__}. Pass a trained torch.nn.Module, or "
                "leave it out to train one."
            )
        if self.num_steps is not None:
            check_count("num_steps", self.num_steps)
        self._check_shared_options()

    def _pixel_budget(self, num_channels: int, num_labels: int) -> int:
        """By a rough count of what the trees keep for each pixel."""
        num_planes = 4 * (num_channels + self.spatial_dims**2 + 1)
        bytes_per_pixel = 2 * num_planes + 4 * (num_labels + num_channels) + 32
        return int(self.memory_gb * 1e9 / bytes_per_pixel)

    def _adopt(
        self, code: LabelCode, features: IntensityTests, marginals: Marginals, has_given: bool
    ) -> Self:
        self._code = code
        self._features = features
        self._has_given = has_given
        self.marginals = marginals
        self.classes_ = code.values
        self.parts_ = dict(marginals.blend.weights)
        return self

    def _expectations(self) -> IntensityTests:
        if self._features is None:
            raise ValueError("This DiscoField is not fitted. Call fit(images, labels) first.")
        return self._features

    def _users_network(self) -> nn.Module | None:
        network = self.marginals.network
        return network.module if isinstance(network, UsersNetwork) else None

    def _expects_given(self) -> bool:
        return self._has_given

    def _working_bytes(self, num_pixels: int) -> int:
        return 350 * min(num_pixels, LARGEST_WHOLE_IMAGE)

    def _own_marginals(self, query: Query) -> Iterator[np.ndarray]:
        marginals = map(self.marginals, query.images, query.given)
        yield from self._with_progress(marginals, "Predicting", len(query.images))
