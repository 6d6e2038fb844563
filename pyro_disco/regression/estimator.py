"""The scikit-learn estimator."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from pyro_disco.implicit.distribution import Implicit
from pyro_disco.regression.columns import Columns, split_columns, warn_of_lost_digits
from pyro_disco.regression.fitting import fit_predictor
from pyro_disco.regression.predictor import VALUES_AT_ONCE
from pyro_disco.runtime.checks import as_array, check_count, new_rng
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.precision import float64_device
from pyro_disco.runtime.threads import one_thread

_NUM_SUMMARY_DRAWS = 1024


class DiscoRegressor(RegressorMixin, BaseEstimator):
    """The whole distribution of one or many targets, from an ensemble of DISCO Nets that needs no tuning.

    ``X`` may hold missing values, and in a DataFrame or an object array, text, categories and dates.

    :param random_state: None follows ``pyro.set_rng_seed``. With an integer, equal calls give equal results.
    :param num_steps: of training. By default 1,700, and up to 6,800 on large tables.

    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> regressor = DiscoRegressor(random_state=0, num_steps=50).fit(x, 3 * x[:, 0])
    >>> regressor.sample(x[:7], 200).shape, regressor.predict_quantiles(x[:7], [0.05, 0.95]).shape
    ((200, 7), (2, 7))
    """

    def __init__(self, random_state: Any = None, *, num_steps: int | None = None) -> None:
        self.random_state, self.num_steps = random_state, num_steps

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """``y`` is (row,) or (row, output). A fit that fails leaves an earlier one as it was."""
        num_steps = None if self.num_steps is None else check_count("num_steps", self.num_steps)
        (names, values, is_categorical), targets = split_columns(X), _read_targets(y)
        weights = _read_weights(sample_weight, len(targets))
        check_consistent_length(values[0], targets)
        if (count := np.count_nonzero(weights)) < 2:
            raise ValueError(
                f"X has {count} sample with a weight above zero. Uncertainty needs at least 2."
            )
        if count < len(weights):
            values, targets, weights = (
                [own[weights > 0] for own in values],
                targets[weights > 0],
                weights[weights > 0],
            )
        columns = Columns.learn(names, values, is_categorical)
        matrix, outputs = (
            torch.from_numpy(columns.read(values)),
            torch.from_numpy(targets.reshape(count, -1)),
        )
        shares, generator = torch.from_numpy(weights / weights.max()), _generator(self.random_state)
        # The operations are too small for threads to pay, and the result is then the same on any number of cores.
        with (
            one_thread(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            predictor = fit_predictor(columns, matrix, outputs, shares, num_steps, generator)
        validate_data(
            self, X if hasattr(X, "columns") else np.empty((1, len(values))), skip_check_array=True
        )
        self._columns, self._predictor, self.output_shape_ = columns, predictor, targets.shape[1:]
        return self

    def sample(self, X: Any, num_samples: int, *, random_state: Any = None) -> np.ndarray:
        """Draws (num_samples, row, *y.shape[1:]), independent between rows.

        :param random_state: by default the regressor's own.
        """
        matrix, count = self._read(X), check_count("num_samples", num_samples)
        num_bytes = 8 * count * len(matrix) * self._predictor.num_outputs
        check_fits(num_bytes, "The draws", "Pass fewer rows at a time, or lower num_samples.")
        # Other rows get other noise, even under one seed.
        generator = _generator(
            self.random_state if random_state is None else random_state,
            zlib.crc32(matrix.numpy().data),
        )

        results = np.empty((count, len(matrix), self._predictor.num_outputs))
        for rows in self._row_blocks(len(matrix), count):
            for draws in self._predictor.draw_blocks(count, len(matrix[rows])):
                block = results[draws, rows]
                shape = (*block.shape[:2], self._predictor.noise_size)
                noise = torch.randn(shape, generator=generator, dtype=torch.float32).double()
                block[...] = self._predictor.draw(matrix[rows], noise).numpy()
        return results.reshape(count, len(matrix), *self.output_shape_)

    def predict(self, X: Any) -> np.ndarray:
        """The mean, (row, *y.shape[1:])."""
        matrix = self._read(X)
        if self._predictor.has_exact_mean:
            return self._by_blocks(lambda rows: self._predictor.mean(rows)[None], matrix, 32)[0]
        return self._summarise(
            lambda draws: draws.mean(0, keepdim=True), matrix, _NUM_SUMMARY_DRAWS // 4
        )[0]

    def predict_quantiles(self, X: Any, q: Any) -> np.ndarray:
        """Each output's quantiles, (*q.shape, row, *y.shape[1:]), as ``np.quantile`` would give them of the draws."""
        matrix, levels = self._read(X), as_array("q", q)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must lie between 0 and 1, as in [0.05, 0.95], not {q!r}.")
        found = self._summarise(
            lambda draws: torch.from_numpy(
                np.quantile(draws.numpy(), levels.ravel(), 0, method="hazen")
            ),
            matrix,
            _NUM_SUMMARY_DRAWS,
        )
        return found.reshape(levels.shape + found.shape[1:])

    def distribution(self, X: Any) -> Implicit:
        """For a Pyro model: its batch is the rows, and its event is one row of y.

        A tensor ``X`` may have any batch shape, and gets a gradient. That leaves out the choice between modes.
        """
        check_is_fitted(self)
        like = X if isinstance(X, Tensor) and X.is_floating_point() else torch.empty(0)
        if not self._predictor.fits_in(like.dtype):
            like = torch.empty(0, dtype=torch.float64, device=float64_device(like.device))
        if not isinstance(X, Tensor) or not X.dim():
            return self._predictor(self._read(X), self.output_shape_, like)
        read = self._read(X.reshape(-1, X.shape[-1])).view(X.shape)
        is_numeric = torch.tensor([own is None for own in self._columns.categories])
        matrix = X.cpu().double().where(is_numeric, read)
        return self._predictor(matrix, self.output_shape_, like)

    def _read(self, X: Any) -> Tensor:
        check_is_fitted(self)
        (names, values, _), known = split_columns(X, 0), self._columns.names
        if names != known and sorted(names) == sorted(known) and hasattr(X, "columns"):
            X = X[[X.columns[names.index(name)] for name in known]]
            names, values, _ = split_columns(X, 0)
        # scikit-learn checks names only if they are text.
        is_labelled = hasattr(X, "columns") and known != list(map(str, range(len(known))))
        if is_labelled and names != known and not hasattr(self, "feature_names_in_"):
            raise ValueError(
                f"X has the columns {names}, but training had {known}. Pass the same ones."
            )
        validate_data(
            self,
            X if hasattr(X, "columns") else np.empty((1, len(values))),
            reset=False,
            skip_check_array=True,
        )
        return torch.from_numpy(self._columns.read(values))

    def _summarise(
        self, summary: Callable[[Tensor], Tensor], matrix: Tensor, count: int
    ) -> np.ndarray:
        """All rows get the same, evenly spread noise, so that a row's result is smooth and its own."""
        points = torch.quasirandom.SobolEngine(self._predictor.noise_size, True, 0).draw(
            count, dtype=torch.float64
        )
        noise = torch.special.ndtri(points.clamp(1e-9, 1 - 1e-9))[:, None]
        return self._by_blocks(
            lambda rows: summary(self._predictor.draw(rows, noise)), matrix, count
        )

    def _by_blocks(
        self, work: Callable[[Tensor], Tensor], matrix: Tensor, count: int
    ) -> np.ndarray:
        results = None
        for rows in self._row_blocks(max(len(matrix), 1), count):  # even no rows give a shape
            block = work(matrix[rows]).numpy()
            results = (
                np.empty((len(block), len(matrix), block.shape[2])) if results is None else results
            )
            results[:, rows] = block
        assert results is not None
        return results.reshape(*results.shape[:2], *self.output_shape_)

    def _row_blocks(self, num_rows: int, count: int) -> Iterator[slice]:
        step = max(VALUES_AT_ONCE // (max(count, 32) * self._predictor.num_outputs), 1)
        return (slice(first, first + step) for first in range(0, num_rows, step))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags


def _generator(random_state: Any, salt: int = 0) -> torch.Generator:
    if isinstance(random_state, np.random.Generator):
        rng = random_state
    else:
        rng = new_rng(
            None if random_state is None else check_random_state(random_state).randint(2**31)
        )
    return torch.Generator().manual_seed(int(rng.integers(2**62)) ^ salt)


def _read_targets(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("DiscoRegressor requires y to be passed, but the target y is None.")
    values = as_array("y", y) if isinstance(y, Tensor) or np.ma.isMaskedArray(y) else y
    targets = check_array(
        values,
        dtype=np.float64,
        ensure_2d=False,
        allow_nd=True,
        ensure_all_finite=False,
        order="C",
        copy=True,
        input_name="y",
    )
    for column in np.asarray(values).reshape(len(targets), -1).T:
        warn_of_lost_digits("y", column)
    is_bad = ~np.isfinite(targets.reshape(len(targets), -1))
    if is_bad.any():
        names = np.array(list(getattr(y, "columns", range(is_bad.shape[1]))), object)[
            is_bad.any(0)
        ].tolist()
        which = (
            f"y, in the columns {names},"
            if targets.ndim > 1
            else f"y ({y.name!r})"
            if getattr(y, "name", None)
            else "y"
        )
        raise ValueError(
            f"{which} contains NaN or infinity in {is_bad.any(1).sum()} rows, first at position "
            f"{is_bad.any(1).argmax()}. Drop those rows."
        )
    return targets


def _read_weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = np.array(
        as_array("sample_weight", 1 if sample_weight is None else sample_weight), np.float64
    )
    weights = weights if weights.ndim else np.full(count, weights)
    if weights.shape != (count,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            f"sample_weight must be {count} finite numbers, one for each row, and none negative."
        )
    return weights
