"""The DiscoField."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from pyro_disco.images.base import Query, Unlikeness
from pyro_disco.images.data.keys import key_of, key_of_arguments, key_of_image
from pyro_disco.images.data.patches import USUAL_REACH
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.images.draws.calibration import Calibration
from pyro_disco.images.draws.correction import fit_correction
from pyro_disco.images.draws.distribution import Marginal, label_images
from pyro_disco.images.draws.held_out import HeldOut
from pyro_disco.images.draws.shared import ImageErrors
from pyro_disco.images.estimator import ImageEstimator, Plan
from pyro_disco.images.io.labelled import Reading
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.no_data import filled
from pyro_disco.images.io.spacing import Spacings
from pyro_disco.images.io.stacks import Images
from pyro_disco.images.prediction import Prediction
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.implicit.scopes import memo_of_this_inference
from pyro_disco.runtime.checks import check_count
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.encoder.checkpoints import AUTO, EncoderName, backbone_for_all_ranks
from pyro_disco.segmentation.marginals import Marginals
from pyro_disco.segmentation.parts.base import Task
from pyro_disco.segmentation.parts.heads import Heads
from pyro_disco.segmentation.parts.other_tool import OtherTool
from pyro_disco.segmentation.parts.users_network import UsersNetwork
from pyro_disco.segmentation.scene import LARGEST_WHOLE_IMAGE
from pyro_disco.trees.features.filters import FilterTests
from pyro_disco.trees.features.intensity import IntensityTests

PROBABILITIES: Literal["probabilities"] = "probabilities"

_MOST_REMEMBERED = 256  # distributions. Images that follow a latent would fill the memory


class DiscoField(ImageEstimator):
    """Labels images, with joint draws whose intervals for areas and counts are checked.

    Each pixel's probabilities come from four small networks, the heads, which read the image and
    a pretrained encoder's features. Each leaves a quarter of the images out. Smooth noise, fitted
    there by an energy score, decides which pixels err together. After ``fit``, ``classes_`` lists
    the labels, ``validation_`` reports on the held-out images, ``encoder_`` names the encoder if it
    was kept, and ``parts_`` has the weights of the logits.

    :param network: your own trained module, from images (N, C, H, W) to logits (N, L, H, W). It
        gets the images' values as you pass them, as floats. ``fit`` then only calibrates a copy of
        it and fits the noise, and needs images that the module was not trained on. Or
        ``"probabilities"``, if the images are another tool's probability maps or masks.
    :param ignore_label: the value that marks an unknown label.
    :param random_state: a seed for fits and draws. None follows ``pyro.set_rng_seed``.
    :param num_steps: of training each head; by default 200 to 1,500, by the amount of data.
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
    :param encoder: a backbone's name on the Hugging Face hub, a folder that holds one, or None.
        The default, ``"auto"``, is ``facebook/dinov2-small``, which the first fit downloads.
    :param objects: whether the masks give each object its own number, with 0 for the background.
        The model then parts objects that touch, and its predictions and draws number them.
    """

    marginals: Marginals
    _num_blanks = 0

    def __init__(
        self,
        network: nn.Module | Literal["probabilities"] | None = None,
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
        encoder: EncoderName = AUTO,
        objects: bool = False,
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
        self.encoder = encoder
        self.objects = objects
        self._features: IntensityTests | None = None
        self._check_options()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"encoder": AUTO} | state)  # a pickle of 0.1 lacks it

    @property
    def encoder_(self) -> str | None:
        """The name or folder of the encoder that the fitted field holds; or None."""
        self._expectations()
        return self.marginals.encoder.backbone.name if self.marginals.encoder else None

    def forward(
        self, image: Images, given: Images | None = None, *, spacing: Spacings = None
    ) -> Implicit:
        """The distribution over label indices, with event shape (H, W). It has no gradients.

        With ``objects``, an index is an object's number.

        :param image: one image, or a batch of N of one size, which gives the batch shape (N,).
        :param given: (H, W) for each image: labels to keep, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        memo = memo_of_this_inference()
        if memo is None:
            return self._label_images(image, given, spacing)
        # A chain runs its model thousands of times, and the network need run only once.
        key = id(self), key_of_arguments([image, given, spacing])
        if key not in memo:
            if len(memo) >= _MOST_REMEMBERED:
                memo.clear()
            memo[key] = self, self._label_images(image, given, spacing)
        return memo[key][1]

    def _label_images(self, image: Images, given: Images | None, spacing: Spacings) -> Implicit:
        empty = self._shape_if_empty(image)
        if empty and len(empty) > 1:
            return label_images([], self._drawing(), (0,), empty[1:])
        query = self._read_batch(image, given, spacing, warns=False)
        images = [
            Marginal(
                one.marginals, one.errors_to_draw(), key_of_image(one.image), one.original.labels
            )
            for one in self._predict(query)
        ]
        batch_shape = () if query.entries.is_single else (len(images),)
        return label_images(images, self._drawing(), batch_shape, query.originals[0].given.shape)

    def __repr__(self) -> str:
        if self._features is None:
            return "DiscoField(not fitted)"
        return f"DiscoField(classes: {self.classes_.tolist()}; encoder: {self.encoder_})"

    def _check_options(self) -> None:
        is_tool = isinstance(self.network, str) and self.network == PROBABILITIES
        if not is_tool and not isinstance(self.network, nn.Module | None):
            raise TypeError(
                f"network is a {type(self.network).__name__}. Pass a trained torch.nn.Module or "
                f'"{PROBABILITIES}", or leave it out to train one.'
            )
        if is_tool and self.normalize:
            raise ValueError("Probabilities have no exposure. Leave out normalize=.")
        if not isinstance(self.encoder, str | os.PathLike | None) or self.encoder == "":
            raise TypeError(
                f"encoder is {self.encoder!r:.60}. Pass a backbone's name on the Hugging Face hub, "
                'a folder, "auto" or None.'
            )
        if self.network is not None and self.encoder not in (AUTO, None):
            raise ValueError("Your own network takes no encoder. Leave out encoder= or network=.")
        if self.num_steps is not None:
            check_count("num_steps", self.num_steps)
        super()._check_options()

    def _plan(self, num_axes: int) -> Plan:
        is_wrapper = self.network is not None
        settings = (
            is_wrapper,
            isinstance(self.network, str),
            self.num_steps,
            self.memory_gb,
            self.encoder is None,
        )
        reading = Reading(
            IntensityTests(),
            self.ignore_label,
            self.objects,
            keeps_channels=isinstance(self.network, nn.Module),
            interpolates=not isinstance(self.network, str),
            turns_slices_first=not is_wrapper,
        )
        budget = partial(self._pixel_budget, num_axes)
        return Plan(reading, USUAL_REACH, budget, settings, not is_wrapper)

    def _train(
        self, examples: TrainingSet, rng: np.random.Generator
    ) -> tuple[InputProfile, Calibration]:
        # Prediction has no need of these.
        from pyro_disco.segmentation.fit import calibrate_only, fit_heads
        from pyro_disco.segmentation.strokes import fit_to_strokes
        from pyro_disco.trees.training.preparation import prepare

        is_wrapper = self.network is not None
        backbone = None if is_wrapper else backbone_for_all_ranks(self.encoder)
        normalize = bool(self.normalize) if is_wrapper else self.normalize
        examples, features, profile, are_strokes = prepare(
            IntensityTests(), normalize, examples, not is_wrapper, rng, tries_position=False
        )
        tool = None
        if isinstance(self.network, str):
            tool = current_team().gather(OtherTool.fit(examples.shared, examples.code))[0]
            read = partial(tool.read, "images")
            examples = examples.map(lambda example: example._replace(image=read(example.image)))
            profile = replace(profile, likeness=None)
        examples = examples.map(lambda example: example._replace(image=filled(example.image)))
        features = FilterTests.like(features) if are_strokes else features
        module = self.network if isinstance(self.network, nn.Module) else None
        task = Task(features, len(examples.code.classes), examples.has_given(), module)
        task = task._replace(
            parts_objects=self.objects, by_slices=examples.grid.has_thick_slices and not are_strokes
        )
        if tool is not None:
            marginals, calibration = calibrate_only(tool, examples, rng)
        elif module is not None:
            marginals, calibration = calibrate_only(UsersNetwork(task), examples, rng)
        elif are_strokes:
            marginals, calibration = fit_to_strokes(task, examples, backbone, rng)
        else:
            with progress_bar(show=self.progress and current_team().rank == 0, leave=False) as bar:
                marginals, calibration = fit_heads(
                    task, examples, backbone, self.num_steps, rng, bar
                )
        self._adopt(examples.code, task, marginals)
        return replace(profile, spreads_corrections=not task.has_given), calibration

    def _learn_more(
        self, examples: Sequence[Example], probabilities: list[np.ndarray], rng: np.random.Generator
    ) -> list[np.ndarray]:
        from pyro_disco.segmentation.adaptation import tune_heads

        def brier(chances: list[np.ndarray]) -> float:
            pairs = zip(chances, examples, strict=True)
            return fit_correction([HeldOut(one, example.labels) for one, example in pairs])[1]

        if not isinstance(self.marginals.parts.get("network"), Heads):
            return probabilities
        with progress_bar(show=self.progress, leave=False) as bar, torch.enable_grad():
            marginals, tuned = tune_heads(self.marginals, examples, rng, bar)
        self.marginals.encoder = marginals.encoder  # which knows the new images
        if brier(tuned) >= brier(probabilities):
            return probabilities
        self.marginals = marginals
        self.parts_ = dict(marginals.blend.weights)
        learnt_from = (*self._profile.learnt_from, *(example.group for example in examples))
        self._profile = replace(self._profile, learnt_from=learnt_from)
        return tuned

    def _other_tool(self) -> OtherTool | None:
        network = self.marginals.parts.get("network")
        return network if isinstance(network, OtherTool) else None

    def _reads_pictures(self) -> bool:
        return self._other_tool() is None

    def _key_of(self, name: str, image: np.ndarray) -> int:
        """A tool's blank maps of different images are equal, but must not get equal noise."""
        if (
            self._other_tool() is None
            or np.ptp(image.reshape(-1, image.shape[-1]).astype(np.float32), 0).any()
        ):
            return key_of_image(image)
        self._num_blanks += 1
        return key_of(name, str(self._num_blanks))

    def _prepared(self, name: str, image: np.ndarray) -> np.ndarray:
        tool = self._other_tool()
        return tool.read(name, image) if tool else super()._prepared(name, image)

    def _pixel_budget(self, num_axes: int, num_channels: int, num_labels: int) -> int:
        """By a rough count of what training keeps for each pixel."""
        num_planes = 4 * (num_channels + num_axes**2 + 1)
        bytes_per_pixel = 2 * num_planes + 4 * (num_labels + num_channels) + 32
        return int(self.memory_gb * 1e9 / bytes_per_pixel)

    def _adopt(self, code: LabelCode, task: Task, marginals: Marginals) -> None:
        self._code = code
        self._features = task.features
        self._has_given = task.has_given
        self.marginals = marginals
        self.classes_ = code.values
        self.parts_ = dict(marginals.blend.weights)

    def _expectations(self) -> IntensityTests:
        if self._features is None:
            raise ValueError("This DiscoField is not fitted. Call fit(images, labels) first.")
        return self._features

    def _users_network(self) -> nn.Module | None:
        network = self.marginals.parts.get("network")
        return network.module if isinstance(network, UsersNetwork) else None

    def _expects_given(self) -> bool:
        return self._has_given

    def _working_bytes(self, num_pixels: int) -> int:
        encoder = self.marginals.encoder
        per_pixel = 6 * encoder.num_features / encoder.cell**2 if encoder else 0
        return 500 * min(num_pixels, LARGEST_WHOLE_IMAGE) + int(per_pixel * num_pixels)

    def _errors_of(self, group: int, unlikeness: Unlikeness, prediction: Prediction) -> ImageErrors:
        prediction.marginals  # noqa: B018 (the encoder then says how unlike the image is)
        return super()._errors_of(group, unlikeness, prediction)

    def _clamped_marginals(self, query: Query) -> Iterator[np.ndarray]:
        notes = [unlikeness.note for unlikeness in query.unlikeness]
        marginals = map(self.marginals, query.images, query.given, notes)
        yield from self._with_progress(marginals, "Predicting", len(query.images))
