"""The scikit-learn estimator."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from threadpoolctl import threadpool_limits
from torch import Tensor

from pyro_disco.implicit.distribution import Implicit
from pyro_disco.regression.migration import upgrade_pickle
from pyro_disco.regression.model.predictor import VALUES_AT_ONCE
from pyro_disco.regression.reading.frames import split_columns
from pyro_disco.regression.reading.missing_codes import MissingValues, codes_by_column
from pyro_disco.regression.reading.training_set import (
    output_names,
    read_targets,
    read_training_set,
    read_weights,
    split_outputs,
)
from pyro_disco.regression.summaries import (
    DRAWS_FOR_MEAN,
    draws_to_resolve,
    exact_mean,
    has_exact_mean,
    plain_mean,
    quantiles,
    weighted_mean,
)
from pyro_disco.regression.support import Support, Wanted
from pyro_disco.regression.training.fit import fit_predictor
from pyro_disco.runtime.checks import as_array, check_count, new_rng
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.pickling import PicklesAsStored
from pyro_disco.runtime.precision import float64_device

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
_COST_OF_A_ROW = 32  # in draws: what the networks take to read it


class DiscoRegressor(PicklesAsStored, RegressorMixin, BaseEstimator):
    """The whole distribution of one or many targets, from DISCO Nets that need no tuning.

    :param random_state: an integer, with which equal calls give equal results; a NumPy generator;
        or None, which follows ``pyro.set_rng_seed``.
    :param num_steps: of training. By default 1,700, and up to 6,800 on large tables.
    :param support: the values that y can take: ``"auto"``, ``"real"``, ``"positive"``, ``"whole"``,
        ``"count"``, a pair ``(low, high)``, or a ``range`` of whole numbers. For several outputs,
        also a list of those, or a dict by column. :attr:`support_` tells what was inferred.
    :param missing_values: all the codes that mean missing in X and y, such as ``[-9999, "n.d."]``,
        or a dict of such lists by column. Rows whose target is one are left out. ``[]`` says that
        every value is real. By default, a value that looks like a code is refused.

    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> regressor = DiscoRegressor(random_state=0, num_steps=50).fit(x, 3 * x[:, 0])
    >>> regressor.sample(x[:7], 200).shape, regressor.predict_quantiles(x[:7], [0.05, 0.95]).shape
    ((200, 7), (2, 7))
    """

    def __init__(
        self,
        random_state: Seed = None,
        *,
        num_steps: int | None = None,
        support: Wanted = "auto",
        missing_values: MissingValues = None,
    ) -> None:
        self.random_state = random_state
        self.num_steps = num_steps
        self.support = support
        self.missing_values = missing_values

    @property
    def support_(self) -> Support | list[Support]:
        """What the draws keep to, with ``low``, ``high`` and ``is_whole``. A list if y is 2-D."""
        check_is_fitted(self)
        supports = self._predictor.outcomes.supports
        return supports if self.output_shape_ else supports[0]

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike | Tensor,
        sample_weight: ArrayLike | Tensor | None = None,
        *,
        groups: ArrayLike | Tensor | None = None,
    ) -> Self:
        """Learn the distribution of y given X. A fit that fails leaves an earlier one as it was.

        :param X: (row, column). It may hold missing values, and in a DataFrame or an object array,
            text, categories and dates.
        :param y: (row,) or (row, output), finite. Durations and dates are learnt in seconds.
        :param sample_weight: (row,), none negative. Training draws rows in proportion to it.
        :param groups: (row,) labels, such as a patient or a month. Whole groups are then held out,
            so that the intervals hold for new ones.
        """
        num_steps = None if self.num_steps is None else check_count("num_steps", self.num_steps)
        training_set = read_training_set(
            X, y, sample_weight, groups, self.support, self.missing_values
        )
        generator = _new_generator(self.random_state)
        with (
            # Its operations are small, and threads that share busy cores slow them tenfold.
            # OpenMP's limit holds for this thread alone, where torch's holds for the process.
            threadpool_limits(1, "openmp"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            predictor = fit_predictor(training_set, num_steps, generator)

        self._match_features(X, training_set.matrix.shape[1], reset=True)
        self._columns = training_set.columns
        self._num_rows = len(training_set.matrix)
        self._predictor = predictor
        self.output_shape_ = training_set.output_shape
        return self

    def sample(
        self, X: ArrayLike | Tensor, num_samples: int, *, random_state: Seed = None
    ) -> np.ndarray:
        """Draws ``(num_samples, row, *y.shape[1:])``, independent between rows.

        :param X: (row, column), with the columns of training.
        :param num_samples: the number of draws for each row.
        :param random_state: a seed or a NumPy generator; by default the regressor's own.
        """
        matrix = self._read(X)
        num_samples = check_count("num_samples", num_samples)
        predictor = self._predictor
        num_bytes = 8 * num_samples * len(matrix) * predictor.num_outputs
        check_fits(num_bytes, "The draws", "Pass fewer rows at a time, or lower num_samples.")

        seed = self.random_state if random_state is None else random_state
        salt = zlib.crc32(matrix.numpy().data)  # other rows get other noise, even under one seed
        generator = _new_generator(seed, salt)

        results = np.empty((num_samples, len(matrix), predictor.num_outputs))
        for rows in self._row_blocks(len(matrix), num_samples):
            for draws in predictor.draw_blocks(num_samples, len(matrix[rows])):
                block = results[draws, rows]
                shape = (*block.shape[:2], predictor.noise_size)
                noise = torch.randn(shape, generator=generator, dtype=torch.float32)
                block[...] = predictor.draw(matrix[rows], noise.double()).numpy()
        return results.reshape(num_samples, len(matrix), *self.output_shape_)

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        """The mean, ``(row, *y.shape[1:])``.

        :param X: (row, column), with the columns of training.
        """
        matrix = self._read(X)
        predictor = self._predictor
        if has_exact_mean(predictor):
            return self._by_blocks(lambda rows: exact_mean(predictor, rows)[None], matrix, 0)[0]
        noise = predictor.even_noise(DRAWS_FOR_MEAN)
        mean_of = partial(weighted_mean if self._num_rows else plain_mean, predictor, noise)
        return self._by_blocks(lambda rows: mean_of(rows)[None], matrix, len(noise))[0]

    def predict_quantiles(self, X: ArrayLike | Tensor, q: ArrayLike | Tensor) -> np.ndarray:
        """Each output's quantiles, ``(*q.shape, row, *y.shape[1:])``, as from ``np.quantile``.

        :param X: (row, column), with the columns of training.
        :param q: levels between 0 and 1, of any shape, as in ``[0.05, 0.95]``.
        """
        matrix = self._read(X)
        levels = as_array("q", q)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must lie between 0 and 1, as in [0.05, 0.95], not {q!r}.")
        noise = self._predictor.even_noise(draws_to_resolve(levels, self._num_rows))
        quantiles_of = partial(quantiles, self._predictor, noise, levels.ravel())
        found = self._by_blocks(quantiles_of, matrix, len(noise))
        return found.reshape(levels.shape + found.shape[1:])

    def score(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike | Tensor,
        sample_weight: ArrayLike | Tensor | None = None,
    ) -> float:
        """R² of the mean.

        :param X: (row, column), with the columns of training.
        :param y: read as in :meth:`fit`, without the rows whose target is in ``missing_values``.
        :param sample_weight: (row,), none negative.
        """
        means = self.predict(X)
        cells, _ = split_outputs(y)
        weights = read_weights(sample_weight, len(cells[0]))
        labels = list(getattr(X, "columns", range(self.n_features_in_)))
        _, codes = codes_by_column(self.missing_values, labels, output_names(y, len(cells)))
        targets, _ = read_targets(y, cells, [listed or [] for listed in codes], weights > 0)
        check_consistent_length(means, targets)
        is_known = ~np.isnan(targets).any(1)
        means = means.reshape(len(means), -1)
        return r2_score(targets[is_known], means[is_known], sample_weight=weights[is_known])

    def distribution(self, X: ArrayLike | Tensor) -> Implicit:
        """For a Pyro model: its batch is the rows, and its event is one row of y.

        :param X: (row, column), with the columns of training. A tensor may be ``(*batch, column)``,
            and gets a gradient. That leaves out the choice between modes.
        """
        check_is_fitted(self)
        like = X if isinstance(X, Tensor) and X.is_floating_point() else torch.empty(0)
        if not self._predictor.fits_in(like.dtype):
            like = torch.empty(0, dtype=torch.float64, device=float64_device(like.device))
        if isinstance(X, Tensor) and X.dim():
            return self._predictor(self._read_with_gradient(X), self.output_shape_, like)
        return self._predictor(self._read(X), self.output_shape_, like)

    def _read_with_gradient(self, X: Tensor) -> Tensor:
        rows = X.reshape(-1, X.shape[-1])
        # A latent may roam far while its chain warms up.
        coded = self._read(rows, checks_ranges=not X.requires_grad).view(X.shape)
        is_numeric = torch.tensor([known is None for known in self._columns.categories])
        values = X.cpu().double()
        # Its value is 0. Reading may have moved a time onto its zone's clock.
        slope = (values - values.detach()).where(is_numeric & ~coded.isnan(), 0)
        return coded + slope

    def _read(self, X: Any, checks_ranges: bool = True) -> Tensor:
        """(row, column) float64, with the columns in the order of training."""
        check_is_fitted(self)
        names, values, _ = split_columns(X, min_rows=0)
        known = self._columns.names
        if hasattr(X, "columns") and names != known:
            was_labelled = known != [str(number) for number in range(len(known))]
            if sorted(names) == sorted(known):
                X = X[[X.columns[names.index(name)] for name in known]]
                names, values, _ = split_columns(X, min_rows=0)
            # scikit-learn checks names only if they are text.
            if names != known and was_labelled and not hasattr(self, "feature_names_in_"):
                raise ValueError(
                    f"X has the columns {names}, but training had {known}. Pass the same ones."
                )
        self._match_features(X, len(values), reset=False)
        return torch.from_numpy(self._columns.read(values, checks_ranges, isinstance(X, Tensor)))

    def _match_features(self, X: object, num_columns: int, reset: bool) -> None:
        """Have scikit-learn record, or check, the columns' number and names."""
        table = X if hasattr(X, "columns") else np.empty((1, num_columns))
        validate_data(self, table, reset=reset, skip_check_array=True)

    def _by_blocks(
        self, summarise: Callable[[Tensor], Tensor], matrix: Tensor, num_draws: int
    ) -> np.ndarray:
        """Join the summaries (summary, row, output) of a few rows at a time."""
        results = None
        for rows in self._row_blocks(max(len(matrix), 1), num_draws):  # even no rows give a shape
            block = summarise(matrix[rows]).numpy()
            if results is None:
                results = np.empty((len(block), len(matrix), block.shape[2]))
            results[:, rows] = block
        assert results is not None
        return results.reshape(*results.shape[:2], *self.output_shape_)

    def _row_blocks(self, num_rows: int, num_draws: int) -> Iterator[slice]:
        values_per_row = max(num_draws, _COST_OF_A_ROW) * self._predictor.num_outputs
        step = max(VALUES_AT_ONCE // values_per_row, 1)
        return (slice(first, first + step) for first in range(0, num_rows, step))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_pickle(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.target_tags.multi_output = True
        return tags


def _new_generator(random_state: Seed, salt: int = 0) -> torch.Generator:
    if isinstance(random_state, np.random.Generator):
        rng = random_state
    elif random_state is None:
        rng = new_rng()
    else:
        rng = new_rng(check_random_state(random_state).randint(2**31))
    seed = int(rng.integers(2**62))
    return torch.Generator().manual_seed(seed ^ salt)
