"""A posterior that is learnt once from simulations, and then serves any data."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_disco.runtime.checks import check_choice, check_count, check_finite, warn
from pyro_disco.runtime.independent import IndependentDraws
from pyro_disco.runtime.pickling import PicklesAsStored
from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.simulation.model.bounds import checkable, draw_inside
from pyro_disco.simulation.model.latents import describe, read_support
from pyro_disco.simulation.model.novelty import EDGE, FAR_OUT, fit_novelty
from pyro_disco.simulation.ranks import rank, rank_jointly
from pyro_disco.simulation.report import CalibrationReport, judge
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.simulations import (
    Simulations,
    as_names,
    check_sites,
    latents_of,
    prepare,
    simulate,
)
from pyro_disco.simulation.training import Fit, fit_network

_FEWEST_SIMULATIONS = 200
_MOST_NUMBERS = 64  # in the latents that are inferred by default
_RUNS_FOR_SUPPORTS = 12
_DRAWS_FOR_VALIDATION = 49
_RUNS_FOR_THE_JOINT = 200
_LEAST_COVERAGE = 0.85
_DRAWS_AT_ONCE = 20_000


class AmortizedPosterior(PicklesAsStored):
    """A network from a model's data to its latents. It needs no density and no gradient.

    :param model: a Pyro model. A simulator's result becomes a site by ``pyro.deterministic``.
    :param observed: the sites that are the data; by default those with ``obs=``.
    :param latents: the sites to infer. The others are integrated out. By default all that have a
        prior, unless there are several and they hold more than 64 numbers.
    :param encoder: a module from data (batch, *site) to features, or {site: module}. A copy of it
        is trained, on the CPU. By default, sets and series are recognised, and get their own.
    :param generator: ``"flow"``, which ``"auto"`` stands for, or ``"disco"`` for a DISCO Net.
    :param num_steps: the most steps of training; by default one for every 6 simulations.

    :ivar generator_: ``"flow"`` or ``"disco"``.
    :ivar encoders_: for each observed site, ``"flat"``, ``"set"``, ``"series"`` or ``"own"``.
    :ivar scores_: {generator: its score on held-out simulations}. Lower is better.
    :ivar validation_: the calibration on held-out simulations.
    :ivar num_failed_: the simulations that gave NaN or infinite values, and were left out.
    """

    def __init__(
        self,
        model: Callable[..., object],
        observed: Sequence[str] | None = None,
        *,
        latents: Sequence[str] | None = None,
        encoder: nn.Module | Mapping[str, nn.Module] | None = None,
        generator: str = "auto",
        num_steps: int | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model is {model!r}. Pass the model itself, and call it nowhere.")
        check_choice("generator", generator, ("auto", "flow", "disco"))
        self.model = model
        self.observed = as_names("observed", observed)
        self.latents = as_names("latents", latents)
        self.encoder = encoder
        self.generator = generator
        self.num_steps = None if num_steps is None else check_count("num_steps", num_steps)

    def fit(
        self, *args: object, num_simulations: int = 10_000, **kwargs: object
    ) -> "AmortizedPosterior":
        """Simulate, and train. The result holds for these arguments of the model only.

        :param args: for the model. Any data among them are replaced by simulated ones.
        :param num_simulations: a tenth of them is held out.
        :param kwargs: for the model.
        """
        check_count("num_simulations", num_simulations, _FEWEST_SIMULATIONS)
        simulator, example = prepare(self.model, args, kwargs, self.observed)
        names = self._names_of_latents(simulator, example)
        encoders = encoders_by_site(self.encoder, list(simulator.observed or ()))
        runs = [simulator.run(until=names[-1]) for _ in range(_RUNS_FOR_SUPPORTS)]
        supports = {
            name: read_support(
                name, [run[name].distribution for run in [example, *runs] if name in run]
            )
            for name in names
        }

        simulations = simulate(simulator, example, names, num_simulations)
        _check_simulations(simulations)
        latents = [describe(name, simulations.latents[name], supports[name]) for name in names]
        generator = "flow" if self.generator == "auto" else self.generator
        fit = fit_network(simulations, latents, example, encoders, generator, self.num_steps)
        first = {
            name: values[0] for name, values in (simulations.latents | simulations.data).items()
        }
        bounded = checkable(simulator, latents, first)
        novelty = fit_novelty(fit.statistics)
        validation = _validate(fit, simulations)

        self._network = fit.network
        self._novelty = novelty
        self._shapes = {name: tuple(values.shape[1:]) for name, values in simulations.data.items()}
        self._bounded = bounded
        self._simulator = simulator if bounded else None
        self.scores_ = fit.scores
        self.num_failed_ = simulations.num_failed
        self.validation_ = validation
        _warn_of_poor_coverage(validation)
        return self

    @property
    def generator_(self) -> str:
        return self._network.generator_name

    @property
    def encoders_(self) -> dict[str, str]:
        return {name: encoder.group.kind for name, encoder in self._network.encoder_of_site.items()}

    @torch.no_grad()
    def sample(
        self,
        data: Mapping[str, ArrayLike | Tensor],
        num_samples: int = 1000,
        *,
        extrapolate: bool = False,
    ) -> dict[str, Tensor]:
        """Independent draws {site: (num_samples, *site)}, for ``Predictive`` or ``to_arviz``.

        :param data: {site: values} of one data set, with the shapes that were simulated.
        :param num_samples: how many.
        :param extrapolate: draw even for data unlike all the simulations, which may be far off.
        """
        self._check_is_fitted()
        check_count("num_samples", num_samples)
        values = self._read(data)
        inputs = self._network.prepare({name: value[None] for name, value in values.items()})
        if not extrapolate:
            self._check_is_familiar(torch.cat([part.statistics for part in inputs], 1))
        features = self._network.features(inputs)

        def draw() -> dict[str, Tensor]:
            sizes = map(len, torch.arange(num_samples).split(_DRAWS_AT_ONCE))
            parts = [self._network.sample(features, size) for size in sizes]
            return {name: torch.cat([part[name][:, 0] for part in parts]) for name in parts[0]}

        if self._simulator is None:
            draws = draw()
        else:
            draws = draw_inside(draw, self._simulator, self._bounded, values)
        for name, site_draws in draws.items():
            check_finite(f"The posterior of {name!r}", site_draws, "Check the units of the data.")
        return IndependentDraws(draws)

    def _users_network(self) -> dict[str, nn.Module]:
        return {
            name: encoder.network
            for name, encoder in self._network.encoder_of_site.items()
            if encoder.group.kind == "own" and encoder.network is not None
        }

    def _split_for_pickle(self) -> tuple[Self, Any]:
        """The user's encoders go whole, since they may hold more than arrays."""
        encoders = self._users_network()
        storable = copy(self)
        stand_ins = {id(encoder): nn.Identity() for encoder in encoders.values()}
        storable._network = deepcopy(self._network, stand_ins)
        storable._bounded = []
        simulator = None if self._simulator is None else vars(self._simulator)
        return storable, {"encoders": encoders, "bounded": self._bounded, "simulator": simulator}

    def _rejoin(self, rest: Any) -> None:
        for name, encoder in rest["encoders"].items():
            self._network.encoder_of_site[name].network = encoder
        self._bounded = rest["bounded"]
        self._simulator = None if rest["simulator"] is None else Simulator(**rest["simulator"])

    def _check_is_fitted(self) -> None:
        if not hasattr(self, "_network"):
            raise ValueError("This AmortizedPosterior is not fitted. Call fit() first.")

    def _names_of_latents(self, simulator: Simulator, example: dict[str, Site]) -> list[str]:
        """In the model's order."""
        if self.latents is not None:
            check_sites("latents", self.latents, example)
            if both := [name for name in self.latents if name in (simulator.observed or ())]:
                raise ValueError(f"{both} are in both latents and observed. Choose one.")
            return [name for name in example if name in self.latents]

        names = latents_of(simulator, example)
        if not names:
            raise ValueError("model has no latent. Give its parameters priors, by pyro.sample.")
        sizes = {name: example[name].value.numel() for name in names}
        kept = sorted(names, key=sizes.__getitem__)
        while len(kept) > 1 and sum(sizes[name] for name in kept) > _MOST_NUMBERS:
            kept.pop()
        if len(kept) < len(names):
            raise ValueError(
                f"The latents hold {sum(sizes.values())} numbers, too many to learn well. Say "
                f"which to infer, as in latents={kept}. The others are integrated out."
            )
        return names

    def _read(self, data: Mapping[str, ArrayLike | Tensor]) -> dict[str, Tensor]:
        if not isinstance(data, Mapping) or data.keys() != self._shapes.keys():
            found = list(data) if isinstance(data, Mapping) else f"a {type(data).__name__}"
            raise ValueError(f"data is {found}. Pass a dict of the sites {list(self._shapes)}.")
        values = {}
        for name, shape in self._shapes.items():
            value = as_exact_tensor(f"data[{name!r}]", data[name]).detach().cpu()
            if value.squeeze().shape != tuple(size for size in shape if size != 1):
                raise ValueError(
                    f"data[{name!r}] has shape {tuple(value.shape)}, but the simulations had "
                    f"{shape}. Pass one data set at a time. For another size, fit anew."
                )
            check_finite(
                f"data[{name!r}]", value, "Let the model draw only the data that you have."
            )
            values[name] = value.reshape(shape)
        return values

    def _check_is_familiar(self, statistics: Tensor) -> None:
        if self._novelty.is_strange(statistics, FAR_OUT):
            raise ValueError(
                f"The data at {list(self._shapes)} are unlike all the simulations, so draws may be "
                "far off. Check their units, widen the prior, or mend the simulator. Pass "
                "extrapolate=True to draw anyway."
            )
        if self._novelty.is_strange(statistics, EDGE):
            warn(
                f"The data at {list(self._shapes)} are at the edge of the simulations, where few "
                "have trained the network. Widen the prior, or raise num_simulations."
            )


def encoders_by_site(encoder: Any, observed: list[str]) -> dict[str, nn.Module]:
    if encoder is None:
        return {}
    encoders = dict(encoder) if isinstance(encoder, Mapping) else dict.fromkeys(observed, encoder)
    is_clear = isinstance(encoder, Mapping) or len(observed) == 1
    are_modules = all(isinstance(module, nn.Module) for module in encoders.values())
    if not (is_clear and are_modules and encoders.keys() <= set(observed)):
        raise ValueError(f"Pass the encoder as {{site: torch module}}, for any of {observed}.")
    return encoders


def _check_simulations(simulations: Simulations) -> None:
    if len(simulations) < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"Only {len(simulations)} simulations did not fail. Raise num_simulations, or narrow "
            "the prior."
        )
    if all((values == values[0]).all() for values in simulations.data.values()):
        raise ValueError(
            f"All simulations gave the same {list(simulations.data)}. Name sites that the model "
            "draws, and do not seed random numbers inside it."
        )


def _validate(fit: Fit, simulations: Simulations) -> CalibrationReport:
    truths = {name: values[: fit.num_held_out] for name, values in simulations.latents.items()}
    pieces = fit.features[: fit.num_held_out].split(_DRAWS_AT_ONCE // _DRAWS_FOR_VALIDATION)
    parts = [fit.network.sample(piece, _DRAWS_FOR_VALIDATION) for piece in pieces]
    draws = {name: torch.cat([part[name] for part in parts], 1) for name in truths}
    joint = [
        rank_jointly(
            {name: values[:, run] for name, values in draws.items()},
            {name: values[run] for name, values in truths.items()},
        )
        for run in range(min(fit.num_held_out, _RUNS_FOR_THE_JOINT))
    ]
    ranks = {name: rank(draws[name], truth) for name, truth in truths.items()}
    return judge(ranks, truths, torch.stack(joint))


def _warn_of_poor_coverage(report: CalibrationReport) -> None:
    for name, coverage in report.coverage.items():
        if coverage < _LEAST_COVERAGE and report.verdicts[name] != "calibrated":
            warn(
                f"On held-out simulations, the 90% intervals of {name!r} cover {coverage:.0%}. "
                "Raise num_simulations or num_steps."
            )
