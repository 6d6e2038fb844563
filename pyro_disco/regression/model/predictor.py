"""A fitted regressor's distribution: the members' draws, calibrated and on the targets' scale."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pyro.distributions import Normal
from torch import Tensor, nn

from pyro_disco.implicit.distribution import Implicit
from pyro_disco.regression.model.ensemble import NUM_MEMBERS, Encoded, Ensemble
from pyro_disco.regression.model.extremes import Extremes
from pyro_disco.regression.model.forests import Forest, predict_by_forests
from pyro_disco.regression.model.gaussian_process import GaussianProcess
from pyro_disco.regression.model.novelty import Novelty
from pyro_disco.regression.model.outcome_transform import OutcomeTransform
from pyro_disco.regression.model.scaling import InputEncoder, Scaling
from pyro_disco.regression.reading.columns import Columns
from pyro_disco.scoring.digits import WHOLE_IN_FLOAT32, move

# The spread is calibrated on single members, so it already covers most of their disagreement.
_KEPT_DISAGREEMENT = 0.5
VALUES_AT_ONCE = 2**15  # drawn together. Each takes up to a kilobyte on its way.


class Predictor(nn.Module):
    smoother_share: Tensor  # how far the draws move from the members' mean to the smoother's
    trees_share: Tensor  # and then to the trees'
    stretch: Tensor  # of a member's draws about its mean
    extra_noise: Tensor  # (output,) standard deviations
    bounds: Tensor  # (2, output), finite where many targets lie on their least or greatest value

    def __init__(self, columns: Columns, num_outputs: int, num_anchors: int) -> None:
        super().__init__()
        self.outcomes = OutcomeTransform(num_outputs)
        self.extremes: Extremes | None = None
        self.reads_trees = False  # whether the members get the trees' predictions as inputs
        self.forests: list[list[Forest]] = []  # by output and fold
        self.inputs = InputEncoder(columns)
        self.novelty = Novelty(columns)
        self.targets = Scaling(num_outputs)
        self.members = Ensemble(self.inputs.size, self.inputs.num_numeric, num_outputs)
        self.smoother = GaussianProcess(num_anchors, self.inputs.size, num_outputs)
        self.num_outputs = num_outputs
        # The choices of member and branch, the member's own noise, and the extra noise.
        self.noise_size = 2 + self.members.noise_size + num_outputs
        shapes = {
            "smoother_share": (1,),
            "trees_share": (1,),
            "stretch": (1,),
            "extra_noise": (num_outputs,),
            "bounds": (2, num_outputs),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def feed_trees_to_members(self) -> None:
        count = self.num_outputs
        self.members = Ensemble(count + self.inputs.size, count + self.inputs.num_numeric, count)
        self.reads_trees = True

    def to_standard(self, targets: Tensor) -> Tensor:
        return self.targets(self.outcomes(targets))

    def from_standard(self, standard: Tensor) -> Tensor:
        """Values within the supports."""
        return self.outcomes.conform(self.outcomes.inverse(self.targets.inverse(standard)))

    def forward(self, matrix: Tensor, event_shape: tuple[int, ...], like: Tensor) -> Implicit:
        """Of a matrix (*batch, column). Noise and draws take the dtype and device of ``like``."""
        encoded, means, centres = self.encode(matrix.reshape(-1, matrix.shape[-1]))
        rows = torch.arange(means.shape[-1]).view(matrix.shape[:-1])
        standard = Normal(like.new_zeros(()), 1.0, validate_args=False)
        noise = standard.expand((*rows.shape, self.noise_size)).to_event(1)
        generator = partial(self._generate, encoded, means, centres, rows, event_shape)
        return Implicit(generator, noise, event_shape)

    def even_noise(self, num_draws: int) -> Tensor:
        """Evenly spread and shared by all rows, so that a row's summary is smooth and its own."""
        engine = torch.quasirandom.SobolEngine(self.noise_size, scramble=True, seed=0)
        points = engine.draw(num_draws, dtype=torch.float64)
        return torch.special.ndtri(points.clamp(1e-9, 1 - 1e-9))[:, None]

    def draw(self, matrix: Tensor, noise: Tensor) -> Tensor:
        """(draw, row, output), from noise (draw, row or 1, noise_size)."""
        if not len(matrix):
            return noise.new_empty(len(noise), 0, self.num_outputs)
        return self._draw(*self.encode(matrix), noise)

    def draw_freely(self, matrix: Tensor, noise: Tensor) -> Tensor:
        """The same, before the draws are moved into their supports."""
        values = self.targets.inverse(self._draw_standard(*self.encode(matrix), noise))
        return self.outcomes.inverse(values)

    def draw_blocks(self, count: int, num_rows: int) -> Iterator[slice]:
        """Slices of the draws that are small enough to work out at once."""
        # In multiples of 16, torch gives the same normal noise in pieces as at once.
        step = 16 * max(VALUES_AT_ONCE // (16 * num_rows * self.num_outputs), 1)
        if count * num_rows * self.num_outputs <= VALUES_AT_ONCE:
            step = count
        return (slice(first, first + step) for first in range(0, count, step))

    def fits_in(self, dtype: torch.dtype) -> bool:
        """Whether this type resolves the targets to a ten-thousandth of their spread."""
        limits = torch.finfo(dtype)
        median = self.targets.median.abs()
        spread = self.targets.spread
        is_fine_enough = median * limits.eps + limits.tiny**0.5 < 1e-4 * spread
        is_in_range = median + 100 * spread < limits.max**0.5
        # A constant target has no spread, and must keep its whole units.
        is_ordinary = (median > limits.tiny) & (median < min(WHOLE_IN_FLOAT32, limits.max))
        is_held = (median == 0) | is_ordinary
        return bool(torch.where(spread > 0, is_fine_enough & is_in_range, is_held).all())

    def encode(self, matrix: Tensor, widens: bool = True) -> tuple[Encoded, Tensor, Tensor]:
        """The members' state, their means, and the centres that their draws are moved to."""
        versions = [self._encode(version) for version in self.novelty.completions(matrix)]
        encoded, means, centres = versions[0] if len(versions) == 1 else _one_each(versions)
        if not matrix.requires_grad:
            self._check_trends(self.novelty.is_outside(matrix), centres)
        if widens and (spread := self.novelty.extra_spread(matrix)).any():
            # A member's noise has an sd of about half its scale.
            encoded = encoded._replace(scales=encoded.scales + 2 * spread / self.stretch)
            means = self.members.means(encoded)
        return encoded, means, centres

    def _check_trends(self, is_outside: np.ndarray, centres: Tensor) -> None:
        """For rows like those of training, the limits are known to hold."""
        is_new = torch.as_tensor(is_outside[:, self.inputs.light_tailed].any(1), device="cpu")
        if is_new.any():
            middles = self.targets.inverse(centres.mean((0, 1)).T[is_new])
            self.outcomes.check_centres(self.outcomes.inverse(middles), self.targets.spread)

    def _encode(self, matrix: Tensor) -> tuple[Encoded, Tensor, Tensor]:
        compact = self.inputs.compact(matrix)
        inputs = self.inputs.expand(compact)
        boosted = predict_by_forests(self.forests, compact, self.inputs.num_numeric)
        features = torch.cat([boosted, inputs], 1) if self.reads_trees else inputs
        encoded = self.members(features.T.expand(NUM_MEMBERS, -1, -1))
        means = self.members.means(encoded)
        # Beyond a bound, draws may lie anywhere, so there the members' means are not comparable.
        is_bounded = self.bounds.isfinite().any(0)
        kept = torch.where(is_bounded, 1, _KEPT_DISAGREEMENT).to(means)
        centres = means.mean(0).lerp(means, kept[:, None])
        if self.smoother_share > 0:
            centres = centres.lerp(self.smoother(inputs).T, self.smoother_share)
        if self.forests:
            centres = centres.lerp(boosted.T, self.trees_share)
        return encoded, means, centres

    def split_noise(self, noise: Tensor) -> tuple[Tensor, ...]:
        """The choice of member, the extra noise and the member's own, each (part, draw, row)."""
        return noise.permute(2, 0, 1).split([1, self.num_outputs, 1 + self.members.noise_size])

    def _draw(self, encoded: Encoded, means: Tensor, centres: Tensor, noise: Tensor) -> Tensor:
        draws = self.from_standard(self._draw_standard(encoded, means, centres, noise))
        if self.extremes is None:
            return draws
        # They are so rare that the extra noise can spare its tail to choose them.
        return self.extremes.mix_into(draws, self.split_noise(noise)[1])

    def _draw_standard(
        self, encoded: Encoded, means: Tensor, centres: Tensor, noise: Tensor
    ) -> Tensor:
        pick, extra, members_noise = self.split_noise(noise)
        deviations = self.members.draw(encoded, members_noise) - means
        draws = centres + self.stretch * deviations

        uniform = torch.special.ndtr(pick)
        members = (uniform * NUM_MEMBERS).long().clamp(max=NUM_MEMBERS - 1)
        chosen = draws.take_along_dim(members[:, :, None], 0)[0].mT
        return chosen + self.extra_noise * extra.permute(1, 2, 0)

    def _generate(
        self,
        encoded: Encoded,
        means: Tensor,
        centres: Tensor,
        rows: Tensor,
        event_shape: tuple[int, ...],
        noise: Tensor,
    ) -> Tensor:
        batch_shape = noise.shape[noise.dim() - 1 - rows.dim() : -1]  # a plate may have widened it
        rows = rows.expand(batch_shape).flatten()
        shape = noise.shape[:-1] + event_shape
        if not noise.numel():
            return noise.new_empty(shape)
        flat = noise.reshape(-1, len(rows), self.noise_size)
        encoded = Encoded(*(part[..., rows] for part in encoded))
        means = means[..., rows]
        centres = centres[..., rows]
        draws = noise.new_empty(len(flat), len(rows), self.num_outputs)
        for block in self.draw_blocks(len(flat), len(rows)):
            wide = move(flat[block], means.dtype, means.device)
            values = self._draw(encoded, means, centres, wide)
            draws[block] = move(values, noise.dtype, noise.device)
        return draws.view(shape)


def _one_each(versions: list[tuple[Encoded, Tensor, Tensor]]) -> tuple[Encoded, Tensor, Tensor]:
    """Each member's part of its own version of the rows."""
    picked = [
        [part[member] for part in (*encoded, means, centres)]
        for member, (encoded, means, centres) in enumerate(versions)
    ]
    *parts, means, centres = (torch.stack(part) for part in zip(*picked, strict=True))
    return Encoded(*parts), means, centres
