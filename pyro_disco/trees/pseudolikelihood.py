"""Fit the tables by maximum pseudolikelihood: equations (4) and (5) of the paper, a convex problem."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.compiled.simd import width_of
from pyro_disco.fields.packing import label_lanes
from pyro_disco.threads import num_threads, thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import fill_lines, pseudolikelihood_pass
from pyro_disco.trees.forest import arity_of, path_sums, subtree_sums
from pyro_disco.trees.unrolled import Unrolled


class Terms:
    """The terms −ln p(yᵢ | y₋ᵢ) of some pixels.

    With the neighbours' labels known, each factor adds one line of its table to a pixel's energies. So this
    is a softmax regression, and each term is stored as its list of lines. Line 0 is all zeros.
    """

    def __init__(
        self,
        forests: Sequence[Forest],
        graphs: Sequence[Unrolled],
        num_labels: int,
        share: float,
        rng: np.random.Generator,
    ) -> None:
        self.forests, self.num_labels = forests, num_labels
        self._width, self._padded = (2, 2) if num_labels == 2 else label_lanes(num_labels)
        self._sizes = [
            len(f.tests) * num_labels ** (arity_of(f) - 1) for f in forests for _ in range(arity_of(f))
        ]
        chosen = [(g.labels >= 0) & ~g.is_given & (rng.random(len(g.labels)) < share) for g in graphs]
        self.truths = np.concatenate([g.labels[mask] for g, mask in zip(graphs, chosen, strict=True)])
        self.lines = np.zeros((len(self.truths), sum(f.offsets[..., 0].size for f in forests)), np.uint32)
        parts = np.split(self.lines, np.cumsum([mask.sum() for mask in chosen])[:-1])
        thread_map(lambda task: self._fill(*task), zip(graphs, chosen, parts, strict=True))

    def _fill(self, graph: Unrolled, chosen: np.ndarray, lines: np.ndarray) -> None:
        terms, num_filled = np.where(chosen, chosen.cumsum() - 1, -1), np.zeros(len(lines), np.uint32)
        first_lines = np.cumsum([1, *self._sizes])
        for members, leaves in zip(graph.members, graph.leaves, strict=True):
            fill_lines(members, leaves, graph.labels, self.num_labels, first_lines, terms, lines, num_filled)
            first_lines = first_lines[members.shape[1] :]

    def loss(self, weights: Sequence[Tensor]) -> float:
        """The sum of the terms. Its gradient flows back into ``weights``."""
        tables = [path_sums(*pair) for pair in zip(self.forests, weights, strict=True)]
        turned = [
            t.movedim(axis, -1).reshape(-1, self.num_labels) for t in tables for axis in range(1, t.dim())
        ]
        energies = pad(torch.cat(turned), (0, self._padded - self.num_labels, 1, 0))

        def run(part: slice) -> tuple[float, Tensor]:
            gradient = torch.zeros_like(energies)
            arguments = self.num_labels, width_of(self._width), self.lines[part], self.truths[part]
            return pseudolikelihood_pass(energies.detach().numpy(), *arguments, gradient.numpy()), gradient

        step = max(-(-len(self.lines) // num_threads()), 1)
        losses, gradients = zip(
            *thread_map(run, (slice(i, i + step) for i in range(0, len(self.lines) + 1, step))), strict=True
        )
        energies.backward(sum(gradients[1:], gradients[0]))
        return sum(losses)

    def uses(self) -> list[Tensor]:
        """For each table entry, the number of terms that its value enters."""
        counts = torch.from_numpy(np.bincount(self.lines.ravel(), minlength=1 + sum(self._sizes)))[1:].float()
        parts, uses = iter(counts.split(self._sizes)), []
        for forest in self.forests:
            shape = (len(forest.tests), *[self.num_labels] * (arity_of(forest) - 1))
            by_axis = [next(parts).reshape(shape).unsqueeze(1 + axis) for axis in range(arity_of(forest))]
            uses.append(subtree_sums(forest, sum(by_axis[1:], by_axis[0])))
        return uses


def fit_pseudolikelihood(terms: Terms, precisions: Sequence[Tensor], num_steps: int) -> list[Tensor]:
    """Minimise the terms plus Σ precision·w²/2 by L-BFGS from zero."""
    # Scaling each weight by a guess of its curvature makes L-BFGS converge in tens of steps.
    scales = [
        (0.05 * uses + precision).rsqrt() for uses, precision in zip(terms.uses(), precisions, strict=True)
    ]
    scaled = [torch.zeros(len(s), *[terms.num_labels] * (s.dim() - 1), requires_grad=True) for s in scales]
    optimizer = torch.optim.LBFGS(scaled, max_iter=num_steps, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> float:
        optimizer.zero_grad()
        weights = [scale * values for scale, values in zip(scales, scaled, strict=True)]
        penalty = (
            sum((p * w.square()).sum(dtype=torch.float64) for p, w in zip(precisions, weights, strict=True))
            / 2
        )
        penalty.backward(retain_graph=True)
        return terms.loss(weights) + float(penalty.detach())

    optimizer.step(objective)
    return [scale * values.detach() for scale, values in zip(scales, scaled, strict=True)]
