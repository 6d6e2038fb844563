"""The chain of ``Gibbs``: its blocks, after pilots and beside collapsed moves."""

from functools import partial

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.blocks.collapsed import PROGRESS_OF_A_STEP, CollapsedMoves, collapsed_moves
from pyro_disco.mcmc.blocks.continuous import SHORTEST_WARM_UP, ContinuousBlock
from pyro_disco.mcmc.blocks.normalisers import steps_of_tests
from pyro_disco.mcmc.blocks.pilots import best_start, needs_pilots

_LEAST_PROGRESS = 0.03
_STEPS_BETWEEN_BLOCKS = 25
_STEPS_BETWEEN_BLOCKS_IN_WARM_UP = 4


class GibbsChain(JointChain):
    """Collapsed moves join the blocks early in the warm-up. If they do well, they then take over.

    The blocks still step now and then, since NUTS reaches tails and shows divergences.
    """

    _moves: CollapsedMoves | None = None

    def start(self, temperature: float, warmup_steps: int) -> None:
        super().start(temperature, warmup_steps)
        self._tests = steps_of_tests(warmup_steps)
        self._statistics: Statistics = {}
        self._has_diverged = False
        self._has_pilots = needs_pilots(self, warmup_steps)
        if warmup_steps >= SHORTEST_WARM_UP and not self.setup.nuts_options:
            self._moves = collapsed_moves(self)

    def step(self, temperature: float) -> Statistics:
        setup = self.setup
        if self._has_pilots and not self._num_steps:  # not in start, which no worker shares
            new_chain = partial(
                JointChain, setup.model, {}, setup.nuts_options, setup.cluster_moves
            )
            self.sites = best_start(new_chain, self._warmup_steps)
        return super().step(1.0 if self._has_pilots else temperature)

    def _move(self, step: int, temperature: float) -> Statistics:
        moves, since = self._moves, step - self._warmup_steps
        if moves and since == 0 and moves.proposal.progress < _LEAST_PROGRESS:
            moves = self._moves = None
        if moves is None or self._has_diverged or self._are_blocks_due(step, moves):
            self._statistics = super()._move(step, temperature)
            self._has_diverged |= since >= 0 and self._statistics.get("diverging", False)
        if moves and step >= self._warmup_steps // 8:
            self.sites = moves.step(self.sites, step, self._warmup_steps)
        return self._statistics

    def _are_blocks_due(self, step: int, moves: CollapsedMoves) -> bool:
        since = step - self._warmup_steps
        continuous = [block for block in self.blocks if isinstance(block, ContinuousBlock)]
        if since >= 0:
            needs_nuts = any(one.jump and not one.would_only_jump(step) for one in continuous)
            return needs_nuts or since % _STEPS_BETWEEN_BLOCKS == 0 or step in self._tests
        is_tuning = step in self._tests or not all(one.would_only_jump(step) for one in continuous)
        is_slow = not moves.proposal.progress > PROGRESS_OF_A_STEP
        return is_tuning or is_slow or step % _STEPS_BETWEEN_BLOCKS_IN_WARM_UP == 0

    def report(self) -> Statistics:
        report = super().report()
        if self._moves:
            report["collapsed_acceptance_rate"] = self._moves.proposal.acceptance_rate
        return report
