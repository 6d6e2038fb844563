"""Fit the tables by maximum pseudolikelihood: the paper's objective (4), which is convex."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import pad

from pyro_disco.fields.compiled.simd import width_of
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.packing import padded_size
from pyro_disco.threads import num_threads, thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import fill_lines, pseudolikelihood_pass
from pyro_disco.trees.forest import arity_of, subtree_sums
from pyro_disco.trees.unrolled import Tables, Unrolled, energies_of

_TYPICAL_CURVATURE = 0.05  # of one term in one energy


class Terms:
    """The terms −ln p(yᵢ | y₋ᵢ) of a random share of the pixels.

    With the neighbours' labels known, each factor adds one line of its table to a pixel's energies. So this
    is a softmax regression, and each term is stored as its list of lines. Line 0 is all zeros.
    """

    def __init__(
        self, forests: Sequence[Forest], graphs: Sequence[Unrolled], share: float, rng: np.random.Generator
    ) -> None:
        self.forests, self.num_labels = forests, graphs[0].base.shape[1]
        self._padded = padded_size(self.num_labels)
        self._sizes = [len(f.tests) * self.num_labels ** (arity_of(f) - 1) for f in forests for _ in range(arity_of(f))]
        chosen = [graph.is_target & (rng.random(len(graph.labels)) < share) for graph in graphs]
        self.truths = np.concatenate([graph.labels[mask] for graph, mask in zip(graphs, chosen, strict=True)])
        base = np.concatenate([graph.base[mask] for graph, mask in zip(graphs, chosen, strict=True)])
        self.base = np.pad(base, ((0, 0), (0, self._padded - self.num_labels)))
        self.lines = np.zeros((len(self.truths), sum(f.offsets[..., 0].size for f in forests)), np.uint32)
        parts = np.split(self.lines, np.cumsum([mask.sum() for mask in chosen])[:-1])
        thread_map(lambda task: self._fill(*task), zip(graphs, chosen, parts, strict=True))

    def _fill(self, graph: Unrolled, chosen: np.ndarray, lines: np.ndarray) -> None:
        terms, num_filled = np.where(chosen, chosen.cumsum() - 1, -1), np.zeros(len(lines), np.uint32)
        first_lines = np.cumsum([1, *self._sizes])
        for members, leaves in zip(graph.members, graph.leaves, strict=True):
            fill_lines(members, leaves, graph.labels, self.num_labels, first_lines, terms, lines, num_filled)
            first_lines = first_lines[members.shape[1] :]

    def loss(self, weights: Tables) -> float:
        """The sum of the terms. Its gradient flows back into ``weights``."""
        tables = energies_of(self.forests, weights).nodes
        turned = [t.movedim(axis, -1).reshape(-1, self.num_labels) for t in tables for axis in range(1, t.dim())]
        energies = pad(torch.cat(turned), (0, self._padded - self.num_labels, 1, 1))
        energies[-1, self.num_labels :] = FORBIDDEN
        values, trust = energies.detach().numpy(), weights.trust.item()

        def run(part: slice) -> tuple[float, float, np.ndarray]:
            gradient, own = (np.zeros_like(values), (self.lines[part], self.base[part], trust, self.truths[part]))
            return *pseudolikelihood_pass(values, *own, width_of(self._padded), gradient), gradient

        step = len(self.lines) // num_threads() + 1
        shares = thread_map(run, [slice(number * step, (number + 1) * step) for number in range(num_threads())])
        loss, trust_slope, gradient = map(sum, zip(*shares, strict=True))
        torch.autograd.backward(
            [energies, weights.trust], [torch.from_numpy(gradient), torch.full_like(weights.trust, trust_slope)]
        )
        return loss

    @cached_property
    def curvatures(self) -> Tables:
        """A guess of the loss's curvature in each weight, from the number of terms that it enters."""
        counts = torch.from_numpy(np.bincount(self.lines.ravel(), minlength=1 + sum(self._sizes)))[1:].float()
        parts, nodes = iter(counts.split(self._sizes)), []
        for forest in self.forests:
            shape = (len(forest.tests), *[self.num_labels] * (arity_of(forest) - 1))
            by_axis = [next(parts).reshape(shape).unsqueeze(1 + axis) for axis in range(arity_of(forest))]
            uses = subtree_sums(forest, sum(by_axis[1:], by_axis[0]))
            nodes.append(_TYPICAL_CURVATURE * uses.expand(-1, *[self.num_labels] * arity_of(forest)))
        return Tables(nodes, torch.tensor(1.0 + len(self.truths), dtype=torch.float32))


def fit_pseudolikelihood(terms: Terms, precisions: Tables, num_steps: int, start: Tables | None = None) -> Tables:
    """Minimise the terms plus Σ precision·w²/2 by L-BFGS, from ``start`` or zero."""
    # Scaling each weight by its curvature makes L-BFGS converge in tens of steps.
    priors = precisions.tensors()
    scales = [(curvature + prior).rsqrt() for curvature, prior in zip(terms.curvatures.tensors(), priors, strict=True)]
    firsts = start.tensors() if start else map(torch.zeros_like, scales)
    scaled = [(first / scale).requires_grad_() for first, scale in zip(firsts, scales, strict=True)]
    stiffnesses = [prior * scale**2 for prior, scale in zip(priors, scales, strict=True)]
    optimizer = torch.optim.LBFGS(scaled, max_iter=num_steps, history_size=6, line_search_fn="strong_wolfe")

    def unscaled() -> Tables:
        *nodes, trust = (scale * values for scale, values in zip(scales, scaled, strict=True))
        return Tables(nodes, trust)

    def objective() -> float:
        optimizer.zero_grad()
        loss = terms.loss(unscaled())
        with torch.no_grad():
            for values, stiffness in zip(scaled, stiffnesses, strict=True):
                pull = stiffness * values
                values.grad = pull if values.grad is None else values.grad.add_(pull)
                loss += float(pull.flatten() @ values.flatten()) / 2
        return loss

    optimizer.step(objective)
    with torch.no_grad():
        return unscaled()
