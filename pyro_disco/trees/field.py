"""The Decision Tree Field."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.checks import as_integers, check_choice, check_count, check_range, new_rng, warn
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.progress import progress_bar
from pyro_disco.ranks import Team
from pyro_disco.trees.examples import collect
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.inputs import Entries, Layout, is_grey_as_rgb, read_new_images, shape_of_empty_stack, split
from pyro_disco.trees.labels import LabelCode, check_one_each, read_given, read_whole_numbers
from pyro_disco.trees.learning import learn
from pyro_disco.trees.model import NUM_SWEEPS, Structure
from pyro_disco.trees.prediction import Predictor, Solver, map_solver, marginal_solver
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.source import Source
from pyro_disco.trees.unrolled import Tables

_FINGERPRINT = "fingerprint_of_trees"


class DecisionTreeField(nn.Module):
    """A conditional random field whose energies decision trees choose from the image (Nowozin et al. 2011).

    ``dtf(image)`` is a :class:`FactorGraph`. After ``fit``, ``classes_``, ``features_`` and ``factor_types_``
    show what was found and chosen, and the tables are the module's parameters.

    :param factor_types: by default, a unary type and pairs at near and middle range.
    :param features: by default, :class:`IntensityTests`.
    :param ignore_label: marks an unknown label.
    :param random_state: None follows ``pyro.set_rng_seed``.
    :param objective: ``"contrastive"`` refines the pseudolikelihood fit, and picks the prior scales and the
        stopping point on held-out images. ``"pseudolikelihood"`` is the paper's convex fit alone.
    :param boosted_stages: how many stages of boosted unaries the field builds on. By default 2, or none if
        ``factor_types`` or the paper's objective is asked for.
    :param subsample: the share of pixels in the pseudolikelihood; by default, as many as fit a fixed budget.
    :param channel_axis: 0 or −1 within an image, for shapes that leave it open.
    :param progress: whether to show progress bars.
    :param spatial_dims: 3 for volumes (D, H, W).
    :param memory_gb: about how much training may keep of the images. Past that, it learns from random patches.
    """

    spatial_dims, memory_gb = 2, 4.0  # for pickles that lack them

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
    ) -> None:
        super().__init__()
        self.factor_types, self.features, self.channel_axis = factor_types, features, channel_axis
        self.ignore_label, self.random_state, self.progress = ignore_label, random_state, progress
        self.objective, self.boosted_stages, self.subsample = objective, boosted_stages, subsample
        self.spatial_dims, self.memory_gb = spatial_dims, memory_gb
        self._structure: Structure | None = None
        self._recipe()

    def fit(self, images: Any, labels: Any, given: Any = None, *, distributed: Any = None) -> Self:
        """Grow the trees and fit their tables. Each argument is a stack, or a sequence of any sizes, which may be lazy.

        :param given: the labels that will be known at prediction too, and ``ignore_label`` elsewhere.
        :param distributed: True, or a process group, to fit one field with the other ranks of ``torch.distributed``.
            Each passes its own images.
        """
        team, features = Team.asked_for(distributed), self.features or IntensityTests()
        with team.failing_together():
            recipe = self._recipe()
            source = Source(images, labels, given, features, Layout(self.spatial_dims, self.channel_axis))
        if len(set(team.gather(repr((recipe._replace(progress=False), features, self.ignore_label))))) > 1:
            raise ValueError("The ranks' fields have different settings. Build the same DecisionTreeField on each.")
        rng = team.gather(new_rng(self.random_state))[0]
        examples = collect(source, recipe, self.ignore_label, team, copy.deepcopy(rng))
        with torch.enable_grad():
            return self._adopt(examples.code, *learn(recipe, features, examples, team, rng))

    def forward(self, image: Any, given: Any = None) -> FactorGraph:
        """The distribution over label indices, for one image or a batch of one size. ``given`` is clamped."""
        if (empty := self._empty_shape(image)) and len(empty) > 1:
            unary = self.trust * self.trust.new_zeros(*empty, len(self.classes_))
            return FactorGraph._from_checked(unary.flatten(1, -2), [], empty[1:], NUM_SWEEPS)
        entries, images, given = self._read("image", image, given)
        if len({image.shape for image in images}) > 1:
            raise ValueError("image lists images of different sizes. Call the field on each, or use predict().")
        return self._fitted().graph(self._tables(), images, given, () if entries.form == "single" else (len(images),))

    def predict(self, images: Any, given: Any = None, method: str = "mpm") -> Any:
        """Label images with the training labels' values: an array for an array, and a list for a list.

        :param method: ``"mpm"`` takes each pixel's most probable label; ``"map"`` the best joint labelling found.
        """
        check_choice("method", method, ("mpm", "map"))
        if empty := self._empty_shape(images):
            return np.empty(empty, self.classes_.dtype) if len(empty) > 1 else []
        entries, solved = self._solve(
            images, given, map_solver if method == "map" else marginal_solver(None, NUM_SWEEPS)
        )
        return entries.like_input([self._code.decode(np.where(p.any(-1), p.argmax(-1), -1)) for p in solved])

    def predict_proba(
        self, images: Any, given: Any = None, *, num_chains: int | None = None, num_sweeps: int = NUM_SWEEPS
    ) -> Any:
        """(H, W, L) for each image, in the order of ``classes_``, from short Gibbs chains.

        :param num_chains: by default 64 for two classes, and 16 for more.
        """
        num_chains = None if num_chains is None else check_count("num_chains", num_chains)
        if empty := self._empty_shape(images):
            return np.empty((*empty, len(self.classes_)), np.float32) if len(empty) > 1 else []
        entries, solved = self._solve(images, given, marginal_solver(num_chains, check_count("num_sweeps", num_sweeps)))
        return entries.like_input(list(solved))

    def encode(self, labels: Any) -> Tensor:
        """Label values as int64 indices into ``classes_``, with −1 for ``ignore_label``."""
        self._fitted()
        return torch.from_numpy(self._code.encode("labels", read_whole_numbers("labels", labels))).long()

    def decode(self, indices: Any) -> np.ndarray:
        """The reverse of :meth:`encode`."""
        indices = as_integers("indices", indices)
        check_range("indices", indices, -1, self._fitted().num_labels - 1, "Pass places in classes_, or -1.")
        return self._code.decode(indices.cpu().numpy())

    def extra_repr(self) -> str:
        if self._structure is None:
            return "not fitted"
        stages = [len(stage.forest.roots) for stage in self._structure.stages]
        lines = [f"classes: {self.classes_.tolist()}", self.features_, f"trees of the boosted stages: {stages}"]
        return "\n".join(map(str, [*lines, *self.factor_types_]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._structure is not None:  # bytes as floats survive casting and averaging
            destination[prefix + _FINGERPRINT] = self.trust.new_tensor(list(self._structure.fingerprint()))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The tables mean nothing on other trees, even where their shapes agree."""
        fingerprint = state_dict.pop(prefix + _FINGERPRINT, None)  # torch hands over a copy
        if fingerprint is not None:
            own = None if self._structure is None else list(self._structure.fingerprint())
            if fingerprint.cpu().float().round().tolist() != own:
                raise ValueError(
                    "This state_dict holds the tables of a field with other trees. Move a whole field with "
                    "pyro_disco.save and load, or with pickle."
                )
        elif any(key.startswith((f"{prefix}weights.", f"{prefix}trust")) for key in state_dict):
            warn(
                "This state_dict does not say which trees its tables belong to, and they are wrong on any others. "
                "If they are this field's, save its state_dict anew."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _empty_shape(self, images: Any) -> tuple[int, ...] | None:
        features = self._fitted().features
        return shape_of_empty_stack(images, features, Layout(features.num_axes, self.channel_axis))

    def _recipe(self) -> Recipe:
        if not isinstance(self.features, FeatureTests | None):
            raise TypeError(f"features is {self.features!r}. Pass IntensityTests(), CategoryTests() or DepthTests().")
        check_count("ignore_label", self.ignore_label, minimum=-(2**31))
        if self.channel_axis not in (None, 0, -1):
            raise ValueError(
                f"channel_axis must be 0, -1 or None, not {self.channel_axis!r}. It counts within one image."
            )
        if self.random_state is not None:
            check_count("random_state", self.random_state, minimum=0)
        options = self.objective, self.boosted_stages, self.subsample, self.progress
        return Recipe.of(
            self.factor_types, *options, check_count("spatial_dims", self.spatial_dims, 2, 3), self.memory_gb
        )

    def _adopt(self, code: LabelCode, structure: Structure, weights: Tables) -> Self:
        self._code, self._structure = code, structure
        self.classes_, self.features_, self.factor_types_ = code.classes, structure.features, structure.factor_types
        self.weights, self.trust = nn.ParameterList(weights.nodes), nn.Parameter(weights.trust)
        return self

    def _fitted(self) -> Structure:
        if self._structure is None:
            raise ValueError("This DecisionTreeField is not fitted. Call fit(images, labels) first.")
        return self._structure

    def _tables(self) -> Tables:
        tables = Tables(list(self.weights), self.trust)
        if not all(tensor.isfinite().all() for tensor in tables.tensors()):
            raise ValueError("The field's weights hold NaN or infinite values. Fit again, or train at a lower rate.")
        return tables

    def _read(self, name: str, images: Any, given: Any) -> tuple[Entries, list[np.ndarray], list[np.ndarray]]:
        structure = self._fitted()
        if given is None and structure.expects_given:
            raise ValueError(
                "This field was fitted with given=, and never learned to predict those pixels. Pass given here too; "
                "it may be ignore_label everywhere."
            )
        layout = Layout(structure.features.num_axes, self.channel_axis)
        entries = split(
            name, images, layout, has_channels=structure.features.num_channels > 1 or is_grey_as_rgb(images)
        )
        arrays = read_new_images(entries, structure.features, layout)
        known = None if given is None else split("given", given, layout, entries.form == "single")
        check_one_each(known or entries, entries)
        return entries, arrays, [read_given(known, n, image.shape[:-1], self._code) for n, image in enumerate(arrays)]

    def _solve(self, images: Any, given: Any, solver: Solver) -> tuple[Entries, Iterator[np.ndarray]]:
        entries, images, given = self._read("images", images, given)
        solved = Predictor(self._fitted(), self._tables(), solver, new_rng(self.random_state))(images, given)
        bar = progress_bar(solved, "Predicting", show=self.progress, total=len(images), leave=False, delay=1)
        return entries, iter(bar)
