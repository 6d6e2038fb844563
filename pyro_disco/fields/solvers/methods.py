"""The table of methods: what each takes, what it may cost, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers import ais, minimize
from pyro_disco.fields.solvers.elimination_order import BUDGET, Plans
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.sampling import DEFAULT_SWEEPS, gibbs_draws, gibbs_marginals
from pyro_disco.runtime.checks import check_choice, new_rng


def _any_graph(potentials: Potentials) -> bool:
    return True


def _pairwise(potentials: Potentials) -> bool:
    return potentials.is_pairwise


def _at_any_size(potentials: Potentials, plans: Plans) -> Potentials:
    """The cost is the graph's size times the chains and sweeps, so the caller sets it."""
    return potentials


def _within_exact_budget(potentials: Potentials, plans: Plans) -> Exact | None:
    """The cost is exponential in the graph's tree width."""
    return Exact.within_budget(potentials, plans)


@dataclass(frozen=True)
class Method:
    """A row of the table.

    :param name: what users pass as ``method=``. A row named ``"auto"`` has no name of its own.
    :param solve: called with what ``plan`` returned, and with the ``options`` as keywords.
    :param options: which of ``num_chains``, ``num_sweeps``, ``num_draws`` and ``rng`` it takes.
    :param accepts: whether it can solve this kind of graph.
    :param plan: the problem to solve, or None if that would cost too much.
    :param refusal: the error's message where it is asked for, and one of those two says no.
    :param needs_consent: its chains may not mix, so it warns unless the user named it or set the
        sweeps. It gets the graph's ``num_sweeps`` by default.
    """

    name: str
    solve: Callable[..., Any]
    options: tuple[str, ...] = ()
    accepts: Callable[[Potentials], bool] = _any_graph
    plan: Callable[[Potentials, Plans], object | None] = _at_any_size
    refusal: str = ""
    needs_consent: bool = False

    def run(self, problem: object, offered: Mapping[str, object]) -> Any:
        options = dict(offered)
        # Only a method that draws may move torch's random state.
        if "rng" in self.options and "rng" not in options:
            options["rng"] = new_rng()
        return self.solve(problem, **{name: options[name] for name in self.options})


def _over_budget(call: str, alternatives: str) -> str:
    problem = f"{call} is exact, and this graph is over the budget of {BUDGET:,} table entries."
    return f"{problem} {alternatives}"


NO_LOG_PROB = _over_budget(
    "log_prob",
    "To train on it, observe graph.contrastive() or graph.pseudolikelihood(); for the posterior of "
    "its parameters, use Gibbs; to compare labellings, use energy().",
)
GIBBS_STANDS_IN = (
    f"This graph is too large for exact inference, so annealed Gibbs chains of {DEFAULT_SWEEPS} "
    "sweeps stand in. Build it with num_sweeps= to accept that, or run MCMC and check it with "
    "diagnose()."
)

_CHAINS = ("num_chains", "num_sweeps", "rng")

# Each task's methods, best first: "auto" is the first that accepts a graph and can afford it.
METHODS: dict[str, list[Method]] = {
    # Returns probabilities (B, V, L).
    "marginals": [
        Method(
            "exact",
            Exact.marginals,
            plan=_within_exact_budget,
            refusal=_over_budget('marginals("exact")', 'Use marginals("gibbs").'),
        ),
        Method("gibbs", gibbs_marginals, _CHAINS, needs_consent=True),
    ],
    # Returns a Minimum: labels (B, V), their energies (B,), and lower bounds (B,).
    "map": [
        Method(
            "exact",
            minimize.by_elimination,
            plan=_within_exact_budget,
            refusal=_over_budget('map("exact")', 'Use map("trws") or map("anneal").'),
        ),
        Method(
            "auto",
            partial(minimize.in_plain_units, minimize.by_any_means),
            _CHAINS,
            accepts=_pairwise,
        ),
        Method(
            "trws",
            partial(minimize.in_plain_units, minimize.by_message_passing),
            ("num_sweeps", "rng"),
            accepts=_pairwise,
            refusal=(
                'TRW-S takes factors of at most two variables. Use map("anneal") or map("exact").'
            ),
        ),
        Method("anneal", partial(minimize.in_plain_units, minimize.by_annealing), _CHAINS),
    ],
    # Returns labels (num_draws, B, V).
    "sample": [
        Method("exact", Exact.sample, ("num_draws", "rng"), plan=_within_exact_budget),
        Method("gibbs", gibbs_draws, ("num_draws", "num_sweeps", "rng"), needs_consent=True),
    ],
    # Returns a float64 tensor (B,). It normalises log_prob, so it must be exact and differentiable.
    "log_partition": [
        Method(
            "exact",
            Exact.log_partition,
            plan=_within_exact_budget,
            refusal=_over_budget("log_partition", "Use estimate_log_partition()."),
        ),
    ],
    # Returns estimates (B,) and their standard errors (B,).
    "estimate_log_partition": [
        Method("ais", ais.estimate_log_partition, _CHAINS),
    ],
}


def choose(
    task: str, name: str, potentials: Potentials, plans: Plans, refusal: str | None = None
) -> tuple[Method, object]:
    """The method that a name stands for on these graphs, and the problem to run it on.

    :param plans: the graph's memory of earlier planning, which gains any new plans.
    :param refusal: replaces the method's own message.
    """
    candidates = METHODS[task]
    names = [method.name for method in candidates if method.name != "auto"]
    check_choice("method", name, ["auto", *names])
    if name != "auto":
        candidates = [method for method in candidates if method.name == name]
    for method in candidates:
        if method.accepts(potentials):
            problem = method.plan(potentials, plans)
            if problem is not None:
                return method, problem
    raise ValueError(refusal or candidates[0].refusal)
