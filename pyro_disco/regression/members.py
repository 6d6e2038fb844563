"""Several small noise-fed networks that run as one batch.

Rows lie on the last axis of every tensor, so that each operation is vectorised however few outputs there are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

NUM_MEMBERS = 5
NUM_BRANCHES = 3
_WIDTH = 64
_MOST_WAVES, _WAVES_PER_COLUMN = 256, 8

_FREQUENCY = 1.5
_NUM_PROBES = 32


class Encoded(NamedTuple):
    """What the members make of some rows before any noise."""

    shares: Tensor  # (member, branch, row)
    locs: Tensor  # (member, branch, output, row)
    scales: Tensor  # the same
    hidden: Tensor  # (member, unit, row)


class _Linear(nn.Module):
    def __init__(self, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.zeros(NUM_MEMBERS, num_outputs, num_inputs, dtype=torch.float32)
        )
        self.bias = nn.Parameter(torch.zeros(NUM_MEMBERS, num_outputs, 1, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, inputs)

    def randomize(self, gain: float, generator: torch.Generator) -> None:
        bound = gain / math.sqrt(self.weight.shape[2])
        for tensor in (self.weight, self.bias):
            tensor.uniform_(-bound, bound, generator=generator)


class Members(nn.Module):
    """A draw is loc + scale·(head(hidden, z) + ε/2), on a branch that more noise picks.

    A network is continuous in z, so it would leave mass between modes. The choice of branch is a jump.
    """

    probes: Tensor

    def __init__(self, num_inputs: int, num_numeric: int, num_outputs: int) -> None:
        super().__init__()
        self.num_outputs, self.num_latent = num_outputs, min(num_outputs + 2, 16)
        self.noise_size, head_width = self.num_latent + num_outputs, max(8, 2 * self.num_latent)
        waves = (
            NUM_MEMBERS,
            num_numeric,
            min(_MOST_WAVES // max(num_numeric, 1), _WAVES_PER_COLUMN),
            1,
        )
        self.frequencies, self.phases = (
            nn.Parameter(torch.zeros(waves, dtype=torch.float32)) for _ in range(2)
        )
        widths = [num_inputs + waves[1] * waves[2], _WIDTH, _WIDTH]
        self.encoder = nn.ModuleList(_Linear(width, _WIDTH) for width in widths)
        self._sizes = [NUM_BRANCHES, *[num_outputs * (1 + NUM_BRANCHES)] * 2, head_width]
        self.readout, self.skip = (
            _Linear(_WIDTH, sum(self._sizes)),
            _Linear(num_inputs, num_outputs),
        )
        self.join, self.head = (
            _Linear(self.num_latent, head_width),
            _Linear(head_width, num_outputs),
        )
        self.register_buffer(
            "probes", torch.zeros(self.noise_size, _NUM_PROBES, 1, dtype=torch.float32)
        )

    @torch.no_grad()
    def randomize(self, starts: Tensor, logits: Tensor, generator: torch.Generator) -> None:
        """``starts`` (branch, output) and ``logits`` (branch,) are the branches' first locations and shares."""
        self.frequencies.normal_(0, _FREQUENCY, generator=generator)
        self.phases.uniform_(0, 2 * math.pi, generator=generator)
        for layer, gain in [
            *((layer, 1) for layer in self.encoder),
            (self.readout, 0.3),
            (self.join, 2),
            (self.head, 0.5),
        ]:
            layer.randomize(gain, generator)  # type: ignore[operator]
        own_locs = self.readout.bias.split(self._sizes, 1)[1].unflatten(1, (-1, self.num_outputs))[
            :, 1:
        ]
        own_locs += starts[..., None]
        self.readout.bias[:, :NUM_BRANCHES] += logits[:, None]

        half = self.probes[:, ::2].normal_(generator=generator)
        self.probes[:, 1::2] = -half

    def forward(self, inputs: Tensor) -> Encoded:
        """Of inputs (member, feature, row), whose numeric columns come first."""
        numeric = inputs[:, : self.frequencies.shape[1], None]
        hidden = torch.cat(
            [inputs, torch.addcmul(self.phases, self.frequencies, numeric).cos().flatten(1, 2)], 1
        )
        for layer in self.encoder:
            hidden = silu(layer(hidden))
        logits, locs, scales, hidden = self.readout(hidden).split(self._sizes, 1)
        locs, scales = (self._add_common_part(part) for part in (locs, scales))
        return Encoded(
            logits.softmax(1), locs + self.skip(inputs)[:, None], softplus(scales), hidden
        )

    def _add_common_part(self, values: Tensor) -> Tensor:
        common, own = values.unflatten(1, (-1, self.num_outputs)).split([1, NUM_BRANCHES], 1)
        return common + own

    def deviations(self, hidden: Tensor, noise: Tensor) -> Tensor:
        """(member, draw, output, row), from noise (noise_size, draw, row or 1)."""
        latent, direct = noise.split([self.num_latent, self.num_outputs])
        joined = self.join(latent.flatten(1).expand(NUM_MEMBERS, -1, -1)).unflatten(
            2, noise.shape[1:]
        )
        units = silu(joined + hidden[:, :, None])
        return (
            self.head(units.flatten(2))
            .unflatten(2, units.shape[2:])
            .add(direct, alpha=0.5)
            .transpose(1, 2)
        )

    def draw(self, encoded: Encoded, noise: Tensor) -> Tensor:
        """(member, draw, output, row), from standard normal noise (1 + noise_size, draw, row)."""
        passed = encoded.shares.cumsum(1)[:, :-1, None] < torch.special.ndtr(noise[0])
        branches = passed.sum(1)[:, :, None].expand(-1, -1, self.num_outputs, -1)
        deviations = self.deviations(encoded.hidden, noise[1:])
        return encoded.locs.gather(1, branches) + encoded.scales.gather(1, branches) * deviations

    def means(self, encoded: Encoded) -> Tensor:
        """(member, 1, output, row)."""
        shift = self.deviations(encoded.hidden, self.probes).mean(1, keepdim=True)
        return (encoded.shares[:, :, None] * (encoded.locs + encoded.scales * shift)).sum(
            1, keepdim=True
        )
