"""The scikit-learn estimator."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits
from torch import Tensor

from pyro_disco.implicit.distribution import Implicit
from pyro_disco.regression.arguments import Seed, new_generator, read_targets, read_weights
from pyro_disco.regression.columns import Columns, split_columns
from pyro_disco.regression.fitting import fit_predictor
from pyro_disco.regression.predictor import VALUES_AT_ONCE
from pyro_disco.runtime.checks import as_array, check_count
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.precision import float64_device

_DRAWS_FOR_QUANTILES = 1024
_DRAWS_FOR_MEAN = 256
_COST_OF_A_ROW = 32  # in draws: what the networks take to read it


class DiscoRegressor(RegressorMixin, BaseEstimator):
    """The whole distribution of one or many targets, from DISCO Nets that need no tuning.

    :param random_state: an integer, with which equal calls give equal results; a NumPy generator;
        or None, which follows ``pyro.set_rng_seed``.
    :param num_steps: of training. By default 1,700, and up to 6,800 on large tables.

    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> regressor = DiscoRegressor(random_state=0, num_steps=50).fit(x, 3 * x[:, 0])
    >>> regressor.sample(x[:7], 200).shape, regressor.predict_quantiles(x[:7], [0.05, 0.95]).shape
    ((200, 7), (2, 7))
    """

    def __init__(self, random_state: Seed = None, *, num_steps: int | None = None) -> None:
        self.random_state = random_state
        self.num_steps = num_steps

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike | Tensor,
        sample_weight: ArrayLike | Tensor | None = None,
    ) -> Self:
        """Learn the distribution of y given X. A fit that fails leaves an earlier one as it was.

        :param X: (row, column). It may hold missing values, and in a DataFrame or an object array,
            text, categories and dates.
        :param y: (row,) or (row, output), finite.
        :param sample_weight: (row,), none negative. Training draws rows in proportion to it.
        """
        num_steps = None if self.num_steps is None else check_count("num_steps", self.num_steps)
        names, values, is_categorical = split_columns(X)
        targets = read_targets(y)
        weights = read_weights(sample_weight, len(targets))
        check_consistent_length(values[0], targets)

        is_used = weights > 0
        num_rows = np.count_nonzero(is_used)
        if num_rows < 2:
            raise ValueError(
                f"X has {num_rows} sample with a weight above zero. Uncertainty needs at least 2."
            )
        if not is_used.all():
            values = [column[is_used] for column in values]
            targets = targets[is_used]
            weights = weights[is_used]

        columns = Columns.learn(names, values, is_categorical)
        matrix = torch.from_numpy(columns.read(values))
        outputs = torch.from_numpy(targets.reshape(num_rows, -1))
        shares = torch.from_numpy(weights / weights.max())
        generator = new_generator(self.random_state)
        with (
            # Its operations are small, and threads that share busy cores slow them tenfold.
            # OpenMP's limit holds for this thread alone, where torch's holds for the process.
            threadpool_limits(1, "openmp"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            predictor = fit_predictor(columns, matrix, outputs, shares, num_steps, generator)

        self._match_features(X, len(values), reset=True)
        self._columns = columns
        self._predictor = predictor
        self.output_shape_ = targets.shape[1:]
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
        generator = new_generator(seed, salt)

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
        if predictor.has_exact_mean:
            return self._by_blocks(lambda rows: predictor.mean(rows)[None], matrix, num_draws=0)[0]
        noise = predictor.even_noise(_DRAWS_FOR_MEAN)

        def mean(rows: Tensor) -> Tensor:
            return predictor.draw(rows, noise).mean(0, keepdim=True)

        return self._by_blocks(mean, matrix, len(noise))[0]

    def predict_quantiles(self, X: ArrayLike | Tensor, q: ArrayLike | Tensor) -> np.ndarray:
        """Each output's quantiles, ``(*q.shape, row, *y.shape[1:])``, as from ``np.quantile``.

        :param X: (row, column), with the columns of training.
        :param q: levels between 0 and 1, of any shape, as in ``[0.05, 0.95]``.
        """
        matrix = self._read(X)
        levels = as_array("q", q)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must lie between 0 and 1, as in [0.05, 0.95], not {q!r}.")
        noise = self._predictor.even_noise(_DRAWS_FOR_QUANTILES)

        def quantiles(rows: Tensor) -> Tensor:
            draws = self._predictor.draw(rows, noise).numpy()
            return torch.from_numpy(np.quantile(draws, levels.ravel(), 0, method="hazen"))

        found = self._by_blocks(quantiles, matrix, len(noise))
        return found.reshape(levels.shape + found.shape[1:])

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
        coded = self._read(rows).view(X.shape)
        is_numeric = torch.tensor([own is None for own in self._columns.categories])
        return X.cpu().double().where(is_numeric, coded)

    def _read(self, X: Any) -> Tensor:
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
        return torch.from_numpy(self._columns.read(values))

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.target_tags.multi_output = True
        return tags
