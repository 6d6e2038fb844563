"""The Decision Tree Field."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.images.base import Query
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.data.training_set import TrainingSet
from pyro_disco.images.draws.calibration import Calibration
from pyro_disco.images.estimator import ImageEstimator, Plan
from pyro_disco.images.io.labelled import Reading
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.spacing import Spacings
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.measures.scores import UNLIKE
from pyro_disco.images.prediction import Prediction, Sampler
from pyro_disco.runtime.checks import check_choice, check_count, new_rng
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.graphs import NUM_SWEEPS, graph_of_no_images, to_factor_graph
from pyro_disco.trees.model.prediction import (
    LARGEST_WHOLE_IMAGE,
    PATCHES,
    Predictor,
    Solver,
    draw_solver,
    map_solver,
    marginal_solver,
    mean_field_solver,
)
from pyro_disco.trees.model.stages import count_trees
from pyro_disco.trees.model.structure import Structure
from pyro_disco.trees.recipe import Recipe

_FINGERPRINT = "fingerprint_of_trees"


class DecisionTreeField(ImageEstimator):
    """A conditional random field whose energies decision trees choose from the image.

    It follows Nowozin et al. (2011). ``dtf(image)`` is the paper's :class:`FactorGraph`. For areas
    and counts use ``sample`` and ``measure``, whose draws are checked on held-out images. After
    ``fit``, ``classes_``, ``features_`` and ``factor_types_`` show what was found and chosen, and
    the tables are the module's parameters.

    :param factor_types: by default, a unary type and pairs at near and middle range.
    :param features: the tests that the trees ask; by default, :class:`IntensityTests`.
    :param ignore_label: the value that marks an unknown label.
    :param random_state: a seed. None follows ``pyro.set_rng_seed``.
    :param objective: ``"contrastive"`` refines the pseudolikelihood fit, and picks the prior scales
        and the stopping point on held-out images. ``"pseudolikelihood"`` is the paper's convex fit
        alone.
    :param boosted_stages: how many stages of boosted unaries the field builds on. By default 2, or
        none if ``factor_types`` or the paper's objective is asked for.
    :param subsample: the share of pixels in the pseudolikelihood; by default, as many as fit a
        fixed budget.
    :param channel_axis: 0 or −1 within an image, for shapes that leave it open.
    :param progress: whether to show progress bars.
    :param spatial_dims: 2 for images (H, W), and 3 for volumes (D, H, W).
    :param memory_gb: about how much training may keep of the images. Past that, it learns from
        random patches.
    :param normalize: whether to scale each image by its own percentiles, against changes of
        exposure. By default only if that clearly helps on held-out images.
    :param classes: the values or RGB colours of the classes, where the masks leave them in doubt.
        Blends of them, as smoothing and JPEG leave, are then rounded.
    :param objects: whether the masks give each object its own number, with 0 for the background.
        The model then parts objects that touch, and its predictions and draws number them.
    """

    def __init__(
        self,
        factor_types: Sequence[FactorType] | None = None,
        features: FeatureTests | None = None,
        ignore_label: int = -1,
        random_state: int | None = None,
        *,
        objective: str = "contrastive",
        boosted_stages: int | None = None,
        subsample: float | None = None,
        channel_axis: int | None = None,
        progress: bool = True,
        spatial_dims: int = 2,
        memory_gb: float = 4.0,
        normalize: bool | None = None,
        classes: ArrayLike | None = None,
        objects: bool = False,
    ) -> None:
        super().__init__()
        self.factor_types = factor_types
        self.features = features
        self.ignore_label = ignore_label
        self.random_state = random_state
        self.objective = objective
        self.boosted_stages = boosted_stages
        self.subsample = subsample
        self.channel_axis = channel_axis
        self.progress = progress
        self.spatial_dims = spatial_dims
        self.memory_gb = memory_gb
        self.normalize = normalize
        self.classes = classes
        self.objects = objects
        self._structure: Structure | None = None
        self._check_options()  # so that a wrong option is refused at once

    def forward(self, image: Images, given: Images | None = None) -> FactorGraph:
        """The distribution over label indices, with event shape (H, W).

        With ``objects``, they are 0 for the background, 1 inside an object and 2 where two touch.

        :param image: one image, or a batch of N of one size, which gives the batch shape (N,).
        :param given: (H, W) for each image: labels to clamp, and ``ignore_label`` elsewhere.
        """
        structure = self._fitted()
        empty = self._shape_if_empty(image)
        if empty and len(empty) > 1:
            return graph_of_no_images(self._tables(), empty, structure.num_labels)
        query = self._read_batch(image, given, None)
        for original in query.originals:
            if not original.regridding.changes_nothing:
                raise ValueError(
                    f"{original.name} has another spacing or orientation than the field, whose "
                    "graph holds only on its own grid. Resample it, or use predict() or sample()."
                )
        batch_shape = () if query.entries.is_single else (len(query.images),)
        return to_factor_graph(structure, self._tables(), query.images, query.given, batch_shape)

    def predict(
        self,
        images: Images,
        given: Images | None = None,
        method: str = "mpm",
        *,
        spacing: Spacings = None,
    ) -> Results:
        """(H, W) for each image, in the training labels' values. A list gives a list.

        :param images: one image, a stack, or a sequence of any sizes.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param method: ``"mpm"`` takes each pixel's most probable label, and ``"map"`` the best
            joint labelling that it finds.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        check_choice("method", method, ("mpm", "map"))
        solve = partial(self._solve, solver=map_solver(self._fitted().num_labels))
        return self._labels(images, given, spacing, solve if method == "map" else None)

    def predict_proba(
        self,
        images: Images,
        given: Images | None = None,
        *,
        num_chains: int | None = None,
        num_sweeps: int = NUM_SWEEPS,
        spacing: Spacings = None,
    ) -> Results:
        """(H, W, L) for each image, in the order of ``classes_``.

        They come from mean field if that did as well on held-out images, and else from short Gibbs
        chains. Setting either of the last two arguments asks for the chains.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param num_chains: by default 64 for two classes, and 16 for more.
        :param num_sweeps: of each chain, burn-in included.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        if num_chains is not None:
            num_chains = check_count("num_chains", num_chains)
        num_sweeps = check_count("num_sweeps", num_sweeps)
        solve = None
        if num_chains or num_sweeps != NUM_SWEEPS:
            solver = marginal_solver(self._fitted().num_labels, num_chains, num_sweeps)
            solve = partial(self._solve, solver=solver)
        return self._probabilities(images, given, spacing, solve)

    def extra_repr(self) -> str:
        """What ``print`` shows: the classes, and all that ``fit`` chose."""
        if self._structure is None:
            return "not fitted"
        stages = [count_trees(stage) for stage in self._structure.stages]
        lines = [
            f"classes: {self.classes_.tolist()}",
            self.features_,
            f"trees of the boosted stages: {stages}",
            *self.factor_types_,
        ]
        return "\n".join(map(str, lines))

    def _check_options(self) -> None:
        if not isinstance(self.features, FeatureTests | None):
            raise TypeError(
                f"features is {self.features!r}. Pass IntensityTests(), CategoryTests() or "
                "DepthTests()."
            )
        super()._check_options()
        if self.normalize and not isinstance(self.features, IntensityTests | None):
            raise ValueError("normalize is for IntensityTests. Leave it out with other features.")
        self._recipe(self.spatial_dims)

    def _plan(self, num_axes: int) -> Plan:
        features = self.features or IntensityTests()
        recipe = self._recipe(num_axes)
        settings = recipe._replace(progress=False), features
        are_pictures = isinstance(features, IntensityTests)
        reading = Reading(features, self.ignore_label, self.objects, interpolates=are_pictures)
        return Plan(reading, features.reach, recipe.pixel_budget, settings)

    def _train(
        self, examples: TrainingSet, rng: np.random.Generator
    ) -> tuple[InputProfile, Calibration]:
        # Prediction has no need of these.
        from pyro_disco.trees.training.fit import fit_field, fit_to_strokes
        from pyro_disco.trees.training.preparation import prepare

        recipe = self._recipe(examples.num_axes)
        is_boosted = self.factor_types is None and recipe.refines and recipe.num_stages > 0
        # This lets go of the images as they were before normalising.
        examples, features, profile, are_strokes = prepare(
            self.features or IntensityTests(), self.normalize, examples, is_boosted, rng
        )
        if are_strokes and isinstance(features, IntensityTests):
            fit = fit_to_strokes(features, examples, rng)
        else:
            fit = fit_field(recipe, features, examples, rng)
        self._adopt(examples.code, fit.structure, fit.weights)
        return profile, fit.calibration

    def _recipe(self, num_axes: int) -> Recipe:
        return Recipe.of(
            factor_types=self.factor_types,
            objective=self.objective,
            num_stages=self.boosted_stages,
            subsample=self.subsample,
            progress=self.progress,
            num_axes=num_axes,
            memory_gb=self.memory_gb,
        )

    def _adopt(self, code: LabelCode, structure: Structure, weights: Tables) -> Self:
        self._code = code
        self._structure = structure
        self.classes_ = code.values
        self.features_ = structure.features
        self.factor_types_ = structure.factor_types
        self.weights = nn.ParameterList(weights.nodes)
        self.trust = nn.Parameter(weights.trust)
        return self

    def _fitted(self) -> Structure:
        if self._structure is None:
            raise ValueError(
                "This DecisionTreeField is not fitted. Call fit(images, labels) first."
            )
        return self._structure

    def _expectations(self) -> FeatureTests:
        return self._fitted().features

    def _expects_given(self) -> bool:
        return self._fitted().expects_given

    def _working_bytes(self, num_pixels: int) -> int:
        side, halo = PATCHES[self._expectations().num_axes]
        in_a_patch = (side + 2 * halo) ** self._expectations().num_axes
        return 450 * (num_pixels if num_pixels <= LARGEST_WHOLE_IMAGE else in_a_patch)

    def _tables(self) -> Tables:
        tables = Tables(list(self.weights), self.trust)
        if not tables.are_finite():
            raise ValueError(
                "The field's weights hold NaN or infinite values. Fit again, or train at a lower "
                "rate."
            )
        return tables

    def _clamped_marginals(self, query: Query) -> Iterator[np.ndarray]:
        structure = self._fitted()
        sweeps = marginal_solver(structure.num_labels, None, NUM_SWEEPS)
        mean_field = mean_field_solver(structure.num_labels, structure.mean_field_share or 1.0)
        # Where most labels are given, the pairs decide the rest, and sweeps cost little.
        return query.solve_either(
            bool(structure.mean_field_share) & (query.shares_given < 0.5),
            partial(self._solve, solver=mean_field),
            partial(self._solve, solver=sweeps),
        )

    def _samplers(self, query: Query) -> list[Sampler]:
        """Where the noise is not needed, the field's own sweeps draw."""

        def by_sweeps(prediction: Prediction, count: int, rng: np.random.Generator) -> np.ndarray:
            solver = draw_solver(max(count, 1), "auto")
            predictor = Predictor(self._fitted(), self._tables(), solver, rng)
            (draws,) = predictor([prediction.image], [prediction.given])
            return np.moveaxis(draws, -1, 0)[:count]

        # Only the noise can widen.
        is_unlike = np.array([one.value > UNLIKE for one in query.unlikeness], bool)
        has_noise = self._noise is not None or self._code.are_objects
        takes_noise = has_noise | self._spreads(query) | is_unlike
        choices = zip(takes_noise, super()._samplers(query), strict=True)
        return [by_noise if is_noisy else by_sweeps for is_noisy, by_noise in choices]

    def _reads_pictures(self) -> bool:
        return isinstance(self._expectations(), IntensityTests)

    def _solve(self, query: Query, solver: Solver) -> Iterable[np.ndarray]:
        predictor = Predictor(self._fitted(), self._tables(), solver, new_rng(self.random_state))
        solved = predictor(query.images, query.given)
        return self._with_progress(solved, "Predicting", len(query.images))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._structure is not None:  # bytes as floats survive casting and averaging
            fingerprint = list(self._structure.fingerprint())
            destination[prefix + _FINGERPRINT] = self.trust.new_tensor(fingerprint)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        """The tables mean nothing on other trees, even where their shapes agree."""
        fingerprint = state_dict.pop(prefix + _FINGERPRINT, None)  # torch hands over a copy
        if fingerprint is not None:
            expected = None if self._structure is None else list(self._structure.fingerprint())
            if fingerprint.cpu().float().round().tolist() != expected:
                raise ValueError(
                    "This state_dict holds the tables of a field with other trees. Move a whole "
                    "field with pyro_disco.save and load, or with pickle."
                )
        elif any(key.startswith((f"{prefix}weights.", f"{prefix}trust")) for key in state_dict):
            # torch shows this in its error, unless the caller passed strict=False.
            missing_keys.append(
                f"{prefix}{_FINGERPRINT}, which says which trees the tables belong to. If they "
                "are this field's, pass strict=False"
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing_keys, *args)
