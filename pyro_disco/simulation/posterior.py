"""A posterior that is learnt once from simulations, and then serves any data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_disco.runtime.checks import check_choice, check_count, check_finite, warn
from pyro_disco.runtime.independent import IndependentDraws
from pyro_disco.runtime.pickling import PicklesAsStored
from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.simulation.data_sets import Layout, Values
from pyro_disco.simulation.model.bounds import checkable, draw_inside
from pyro_disco.simulation.model.latents import describe
from pyro_disco.simulation.model.novelty import EDGE, FAR_OUT, fit_novelty
from pyro_disco.simulation.simulator.drawing import Rows, draw_given, joined
from pyro_disco.simulation.simulator.runs import Simulator
from pyro_disco.simulation.simulator.simulations import (
    as_names,
    as_simulations,
    draw_from_the_prior,
)
from pyro_disco.simulation.simulator.stored import as_the_prior_has_them, read_rows
from pyro_disco.simulation.task import Task, are_alike, task_of_model, task_of_stored
from pyro_disco.simulation.training import fit_network
from pyro_disco.simulation.truncation import truncated_prior
from pyro_disco.simulation.validation import (
    FEWEST_SIMULATIONS,
    check_simulations,
    validate,
    warn_of_poor_coverage,
)

DataSet: TypeAlias = Mapping[str, ArrayLike | Tensor]
_DRAWS_AT_ONCE = 20_000
_EARLY_STEPS = 300


class Refinement(NamedTuple):
    data: Values  # (1, *site)
    posterior: "AmortizedPosterior"


class AmortizedPosterior(PicklesAsStored):
    """A network from a model's data to its latents. It needs no density and no gradient.

    :param model: a Pyro model. A simulator's result becomes a site by ``pyro.deterministic``.
    :param observed: the sites that are the data; by default those with ``obs=``.
    :param latents: the sites to infer. The others are integrated out. By default all that have a
        prior, unless there are several and they hold more than 64 numbers.
    :param encoder: a module from data (batch, *site) to features, or {site: module}. A copy of it
        is trained, on the CPU. By default, sets, series and images are recognised, and get
        their own.
    :param generator: ``"flow"``, which ``"auto"`` stands for, or ``"disco"`` for a DISCO Net.
    :param num_steps: the most steps of training; by default one for every 6 simulations, and
        at least 1,000.
    :param min_rows: also learn data sets that are shorter than the simulated ones, down to this
        many rows, and ones with NaN for gaps. Why a value is missing must not depend on it.
    :param num_workers: the processes that share simulations which run one by one.

    :ivar simulations_: {site: a row for each run}, as :meth:`fit_simulations` takes them.
    :ivar refined_simulations_: the same for each refined data set, with those of :meth:`refine`.
    :ivar generator_: ``"flow"`` or ``"disco"``.
    :ivar encoders_: for each observed site, ``"flat"``, ``"set"``, ``"series"``, ``"image"`` or
        ``"own"``.
    :ivar scores_: {generator: its score on held-out simulations}. Lower is better.
    :ivar validation_: the calibration on held-out simulations.
    :ivar num_failed_: the simulations that gave NaN or infinite values, and were left out.
    """

    min_rows: int | None = None
    num_workers = 1
    _task: Task | None = None  # no file or pickle holds it
    _unfinished: tuple[list[Any], Rows] | None = None  # a stopped fit's arguments and simulations
    _refinements: tuple[Refinement, ...] = ()

    def __init__(
        self,
        model: Callable[..., object],
        observed: Sequence[str] | None = None,
        *,
        latents: Sequence[str] | None = None,
        encoder: nn.Module | Mapping[str, nn.Module] | None = None,
        generator: str = "auto",
        num_steps: int | None = None,
        min_rows: int | None = None,
        num_workers: int = 1,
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
        self.min_rows = None if min_rows is None else check_count("min_rows", min_rows)
        self.num_workers = check_count("num_workers", num_workers)

    def fit(
        self, *args: object, num_simulations: int = 10_000, **kwargs: object
    ) -> "AmortizedPosterior":
        """Simulate, and train. The result holds for these arguments of the model only.

        If it is stopped, ``simulations_`` keeps what is done, and the same call goes on from there.

        :param args: for the model. Any data among them are replaced by simulated ones.
        :param num_simulations: a tenth of them is held out.
        :param kwargs: for the model.
        """
        check_count("num_simulations", num_simulations, FEWEST_SIMULATIONS)
        task = task_of_model(self.model, args, kwargs, self.observed, self.latents)
        encoders_by_site(self.encoder, task.observed)
        call = [args, kwargs]
        goes_on = self._unfinished is not None and are_alike(call, self._unfinished[0])
        parts = [self._unfinished[1]] if self._unfinished and goes_on else []
        count = num_simulations - sum(len(part[task.latents[0]]) for part in parts)
        if count > 0:
            drawn = draw_from_the_prior(
                task.simulator, task.example, task.latents, count, self.num_workers
            )
            self._keep(call, parts, drawn)
        self._train(task, joined(parts))
        self._unfinished, self._refinements = None, ()
        return self

    def fit_simulations(
        self, simulations: Mapping[str, ArrayLike | Tensor], *args: object, **kwargs: object
    ) -> "AmortizedPosterior":
        """Train on simulations that you have stored. The model need only hold the prior.

        :param simulations: {site: a row for each run}, of the latents and the data. The latents
            must be draws from the prior. Data of varying length are a list of arrays.
        :param args: for the model.
        :param kwargs: for the model.
        """
        rows = read_rows(simulations)
        are_its_own = simulations is vars(self).get("simulations_") and not self._unfinished
        task = task_of_stored(self.model, args, kwargs, self.observed, self.latents, list(rows))
        rows = {name: rows[name] for name in (*task.latents, *task.observed)}
        rows = as_the_prior_has_them(rows, task.prior, task.prior.run(), task.latents)
        self._train(task, rows, is_shuffled=False)
        self._unfinished, self._refinements = None, self._refinements if are_its_own else ()
        return self

    def refine(
        self, data: DataSet, num_simulations: int = 1000, *, num_rounds: int = 3
    ) -> "AmortizedPosterior":
        """Spend more simulations on one data set, from the prior where its posterior lies.

        From then on, these data get the refined network, and any others the first one.

        :param data: {site: values}.
        :param num_simulations: in all rounds together.
        :param num_rounds: each simulates, and then trains on all the simulations so far.
        """
        values, is_one = self._layout.read(data)
        check_count("num_simulations", num_simulations, check_count("num_rounds", num_rounds))
        task = self._task
        if task is None or not is_one or (self._network.generator and self.generator_ != "flow"):
            raise ValueError(
                "refine takes one data set, a flow, and a fit that was finished in this process. "
                "After loading one, call fit_simulations on its simulations_ first."
            )
        task = task.with_its_simulator()
        latest = self._posterior_of(values)
        counts = map(len, torch.arange(num_simulations).tensor_split(num_rounds))
        for number, count in enumerate(counts, 1):
            givens = truncated_prior(
                task.prior, latest._network, latest._features(values, False), count
            )
            parts = [vars(latest).get("simulations_", self.simulations_)]
            try:
                parts.extend(draw_given(task.simulator, list(parts[0]), givens, self.num_workers))
            finally:  # whatever stops it, the next call trains on these too
                latest = copy(latest)
                latest.simulations_, latest._refinements = joined(parts), ()
                others = [one for one in self._refinements if not _are_equal(one.data, values)]
                self._refinements = (*others, Refinement(values, latest))
            # An early round need only find the region.
            latest.num_steps = self.num_steps or (_EARLY_STEPS if number < num_rounds else None)
            latest._train(task, latest.simulations_, is_shuffled=False)
        return self

    def _keep(self, call: list[Any], parts: list[Rows], drawn: Iterator[Rows]) -> None:
        try:
            parts.extend(drawn)
        except BaseException as stop:
            count = sum(len(next(iter(part.values()))) for part in parts)
            stop.add_note(f"{count} simulations are kept in simulations_. The same fit() goes on.")
            raise
        finally:
            if parts:
                self.simulations_ = joined(parts)
                self._task, self._unfinished = None, (call, self.simulations_)

    def _train(self, task: Task, rows: Rows, is_shuffled: bool = True) -> None:
        simulations = as_simulations(rows, task.latents)
        simulations = simulations if is_shuffled else simulations.shuffled()
        check_simulations(simulations)
        encoders = encoders_by_site(self.encoder, task.observed)
        latents = [
            describe(name, simulations.latents[name], task.supports[name]) for name in task.latents
        ]
        generator = "flow" if self.generator == "auto" else self.generator
        fit = fit_network(
            simulations, latents, task.example, encoders, generator, self.num_steps, self.min_rows
        )
        first = {name: values[0] for name, values in rows.items()}
        bounded = checkable(task.simulator, latents, first)
        novelty = fit_novelty(fit.statistics)
        validation = validate(fit, simulations)

        self._task = task
        self._network = fit.network
        self._novelty = novelty
        self._shapes = {name: tuple(values.shape[1:]) for name, values in simulations.data.items()}
        self._bounded = bounded
        self._simulator = task.simulator if bounded else None
        self.simulations_ = rows
        self.scores_ = fit.scores
        self.num_failed_ = simulations.num_failed
        self.validation_ = validation
        warn_of_poor_coverage(validation)

    @property
    def refined_simulations_(self) -> list[Rows]:
        return [vars(one.posterior).get("simulations_", {}) for one in self._refinements]

    @property
    def generator_(self) -> str:
        return self._network.generator_name

    @property
    def encoders_(self) -> dict[str, str]:
        return {name: encoder.group.kind for name, encoder in self._network.encoder_of_site.items()}

    def sample(
        self,
        data: DataSet | Sequence[DataSet],
        num_samples: int = 1000,
        *,
        extrapolate: bool = False,
    ) -> dict[str, Tensor]:
        """Independent draws {site: (num_samples, *site)}, for ``Predictive`` or ``to_arviz``.

        :param data: {site: values}. Several data sets, as a list or along a first axis, give
            (num_samples, data set, *site).
        :param num_samples: how many.
        :param extrapolate: draw even for data unlike all the simulations, which may be far off.
        """
        check_count("num_samples", num_samples)
        values, is_one = self._layout.read(data)
        parts = [
            (places, posterior._sample(_take(values, places), num_samples, extrapolate))
            for posterior, places in self._shares(values)
        ]
        order = torch.cat([places for places, _ in parts]).argsort()
        draws = {
            name: torch.cat([part[name] for _, part in parts], 1)[:, order] for name in parts[0][1]
        }
        for name, site_draws in draws.items():
            check_finite(f"The posterior of {name!r}", site_draws, "Check the units of the data.")
        return (
            IndependentDraws({name: one[:, 0] for name, one in draws.items()}) if is_one else draws
        )

    def log_prob(
        self,
        latents: Mapping[str, ArrayLike | Tensor],
        data: DataSet | Sequence[DataSet],
        *,
        extrapolate: bool = False,
    ) -> Tensor:
        """The log density of the latents together, on their own scales. It has their leading axes.

        :param latents: {site: (…, *site)}, or with several data sets (…, data set, *site).
        :param data: as for :meth:`sample`.
        :param extrapolate: as for :meth:`sample`.
        """
        values, is_one = self._layout.read(data)
        num_sets = len(next(iter(values.values())))
        rows, shape = self._read_latents(latents, () if is_one else (num_sets,))
        rows = {name: one.unflatten(0, (-1, num_sets)) for name, one in rows.items()}
        result = torch.empty(shape, dtype=torch.float64).view(-1, num_sets)
        for posterior, places in self._shares(values):
            features = posterior._features(_take(values, places), extrapolate)
            for some in torch.arange(len(result)).split(max(_DRAWS_AT_ONCE // len(places), 1)):
                flat = {name: one[some][:, places].flatten(0, 1) for name, one in rows.items()}
                found = posterior._network.log_prob(features.repeat(len(some), 1), flat)
                result[some[:, None], places] = found.view(len(some), -1)
        return result.view(shape).to(torch.get_default_dtype())

    def _read_latents(self, latents: Any, batch: tuple[int, ...]) -> tuple[Values, torch.Size]:
        """Each as (row, *site), and the shape that the rows have."""
        sites = {latent.name: latent.shape for latent in self._network.latents}
        if not isinstance(latents, Mapping) or latents.keys() != sites.keys():
            raise ValueError(f"latents must be a dict of the sites {list(sites)}.")
        values = {
            name: as_exact_tensor(f"latents[{name!r}]", latents[name]).detach().cpu()
            for name in sites
        }
        leading = []
        for name, value in values.items():
            check_finite(f"latents[{name!r}]", value, "Drop those.")
            leading.append(value.shape[: max(value.dim() - len(sites[name]), 0)])
            if (*leading[-1], *sites[name]) != value.shape:
                raise ValueError(
                    f"latents[{name!r}] has shape {tuple(value.shape)}, which does not end in "
                    f"{sites[name]}."
                )
        shape = torch.broadcast_shapes(batch, *leading)
        rows = {
            name: value.expand(shape + sites[name]).reshape(-1, *sites[name])
            for name, value in values.items()
        }
        return rows, shape

    @property
    def _layout(self) -> Layout:
        self._check_is_fitted()
        groups = {name: encoder.group for name, encoder in self._network.encoder_of_site.items()}
        return Layout(self._shapes, groups, self.min_rows)

    def _posterior_of(self, values: Values) -> "AmortizedPosterior":
        return next(
            (one.posterior for one in self._refinements if _are_equal(one.data, values)), self
        )

    def _shares(self, values: Values) -> list[tuple["AmortizedPosterior", Tensor]]:
        """The posteriors that serve these data sets, each with the places of its own."""
        places = torch.arange(len(next(iter(values.values()))))
        if not self._refinements:
            return [(self, places)]
        return [(self._posterior_of(_take(values, place)), place) for place in places[:, None]]

    @torch.no_grad()
    def _features(self, values: Values, extrapolate: bool) -> Tensor:
        # A refinement's data sets may have been longer than the first ones.
        if any(value.shape[1:] != self._shapes[name] for name, value in values.items()):
            values = self._layout._replace(min_rows=self.min_rows or 0).read(values)[0]
        inputs = self._network.prepare(values)
        if not extrapolate:
            self._check_are_familiar(torch.cat([part.statistics for part in inputs], 1))
        return self._network.all_features(inputs)

    def _sample(self, values: Values, count: int, extrapolate: bool) -> Values:
        """(count, data set, *site)"""

        def draw(features: Tensor) -> Values:
            sizes = map(len, torch.arange(count).split(max(_DRAWS_AT_ONCE // len(features), 1)))
            return joined([self._network.sample(features, size) for size in sizes])

        features = self._features(values, extrapolate)
        if self._simulator is None:
            return draw(features)
        by_set = [
            draw_inside(
                lambda row=row: {name: one[:, 0] for name, one in draw(row).items()},  # type: ignore[misc]
                self._simulator,
                self._bounded,
                {name: value[place] for name, value in values.items()},
            )
            for place, row in enumerate(features[:, None])
        ]
        return {name: torch.stack([one[name] for one in by_set], 1) for name in by_set[0]}

    def _users_network(self) -> dict[str, nn.Module]:
        return {
            name: encoder.network
            for name, encoder in self._network.encoder_of_site.items()
            if encoder.group.kind == "own" and encoder.network is not None
        }

    def _split_for_pickle(self) -> tuple[Self, Any]:
        """The user's encoders go whole, since they may hold more than arrays."""
        storable = copy(self)
        storable._task = storable._unfinished = None
        if not hasattr(self, "_network"):
            return storable, None
        encoders = self._users_network()
        stand_ins = {id(encoder): nn.Identity() for encoder in encoders.values()}
        storable._network = deepcopy(self._network, stand_ins)
        storable._bounded, storable._refinements = [], ()
        simulator = None if self._simulator is None else vars(self._simulator)
        rest = {"encoders": encoders, "bounded": self._bounded, "simulator": simulator}
        return storable, rest | {"refinements": list(map(tuple, self._refinements))}

    def _rejoin(self, rest: Any) -> None:
        for name, encoder in rest["encoders"].items():
            self._network.encoder_of_site[name].network = encoder
        self._bounded = rest["bounded"]
        self._simulator = None if rest["simulator"] is None else Simulator(**rest["simulator"])
        self._refinements = tuple(Refinement(*one) for one in rest.get("refinements", ()))

    def _check_is_fitted(self) -> None:
        if not hasattr(self, "_network"):
            raise ValueError("This AmortizedPosterior is not fitted. Call fit() first.")

    def _check_are_familiar(self, statistics: Tensor) -> None:
        def those(limits: tuple[float, float]) -> str:
            places = self._novelty.are_strange(statistics, limits).nonzero()[:, 0].tolist()
            which = f" of the sets {places[:10]}" if len(statistics) > 1 else ""
            return f"The data{which} at {list(self._shapes)}" if places else ""

        if far_out := those(FAR_OUT):
            raise ValueError(
                f"{far_out} are unlike all the simulations, so draws may be far off. Check their "
                "units, widen the prior, or mend the simulator. Pass extrapolate=True to draw "
                "anyway."
            )
        if at_the_edge := those(EDGE):
            warn(
                f"{at_the_edge} are at the edge of the simulations, where few have trained the "
                "network. Widen the prior, or raise num_simulations."
            )


def _take(values: Values, places: Tensor) -> Values:
    return {name: value[places] for name, value in values.items()}


def _are_equal(first: Values, second: Values) -> bool:
    """In float32, so that an array and its tensor are the same data."""
    pairs = ((first[name].float(), second[name].float()) for name in first)
    return all(torch.allclose(ours, theirs, 0, 0, equal_nan=True) for ours, theirs in pairs)


def encoders_by_site(encoder: Any, observed: list[str]) -> dict[str, nn.Module]:
    if encoder is None:
        return {}
    encoders = dict(encoder) if isinstance(encoder, Mapping) else dict.fromkeys(observed, encoder)
    is_clear = isinstance(encoder, Mapping) or len(observed) == 1
    are_modules = all(isinstance(module, nn.Module) for module in encoders.values())
    if not (is_clear and are_modules and encoders.keys() <= set(observed)):
        raise ValueError(f"Pass the encoder as {{site: torch module}}, for any of {observed}.")
    return encoders
