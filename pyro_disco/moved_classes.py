"""Where the classes in users' pickles of fitted models, graphs and runs are today.

Pickles up to version 0.1 name every class by its module. Later ones hold only a stored form and a
loader's name, so this table never grows. It also serves the paths that the manual of 0.1 showed.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old module: {class: its module today, and its name if that has changed too}.
MOVED: dict[str, dict[str, str]] = {
    # Fields and chains
    "fields.elimination_order": {"Plan": "fields.solvers.elimination_order"},
    "mcmc.annealing": {"SimulatedAnnealing": "mcmc.kernels.annealing"},
    "mcmc.gibbs": {"Gibbs": "mcmc.kernels.gibbs"},
    "mcmc.tempering": {"ParallelTempering": "mcmc.kernels.tempering"},
    "mcmc.vectorized": {"VectorizedMCMC": "mcmc.running.runner"},  # its pickle holds draws
    "mcmc.kernel": {"FieldKernel": "mcmc.kernels.base"},
    "mcmc.runs": {"FieldRun": "mcmc.running.runs"},
    # Images
    "images.experience": {"Experience": "images.data.profile:InputProfile"},
    "images.exposure": {"UsualLevels": "images.data.exposure"},
    "images.measurement": {"Measurement": "images.measures.measurement"},
    "images.noise": {"SmoothNoise": "images.draws.noise"},
    "images.report": {"Coverage": "images.measures.report", "Report": "images.measures.report"},
    "segmentation.parts": {"NetworkInputs": "segmentation.unet.inputs"},
    "segmentation.unet": {"UNet": "segmentation.unet.model"},
    "images.labels": {"LabelCode": "images.io.labels"},
    # Trees
    "trees.boosting": {"Ensemble": "trees.model.stages"},
    "trees.labels": {"LabelCode": "images.io.labels"},
    "trees.model": {"Structure": "trees.model.structure"},
    "trees.planes": {"Bank": "trees.features.planes"},
    # Posteriors
    "simulation.encoders": dict.fromkeys(
        ("GroupEncoder", "_SeriesNetwork", "_SetNetwork"), "simulation.model.encoders"
    ),
    "simulation.generators": dict.fromkeys(
        ("Categories", "Disco", "Flow"), "simulation.model.generators"
    ),
    "simulation.latents": {"Latent": "simulation.model.latents"},
    "simulation.layout": {"Group": "simulation.model.exchangeability"},
    "simulation.network": dict.fromkeys(("PosteriorNetwork", "_Trunk"), "simulation.model.network"),
    "simulation.novelty": {"Novelty": "simulation.model.novelty"},
    "simulation.runs": {"Simulator": "simulation.simulator.runs"},
    "simulation.scaling": {"Scaling": "simulation.model.scaling"},
    "simulation.supports": {"Support": "simulation.model.latents"},
    # Regressors
    "implicit.regression": {},
    "implicit.regression.estimator": {"DiscoRegressor": "regression.estimator"},
    **{
        f"{package}.{module}": classes
        for package in ("implicit.regression", "regression")
        for module, classes in {
            "columns": {"Columns": "regression.reading.columns"},
            "forests": {"Forest": "regression.model.forests"},
            "members": {
                "Members": "regression.model.ensemble:Ensemble",
                "_Linear": "regression.model.ensemble",
            },
            "outcomes": {"Outcomes": "regression.model.outcome_transform:OutcomeTransform"},
            "predictor": {"Predictor": "regression.model.predictor"},
            "scaling": {
                "Scaling": "regression.model.scaling",
                "Inputs": "regression.model.scaling:InputEncoder",
            },
            "smoother": {"Smoother": "regression.model.gaussian_process:GaussianProcess"},
            "traits": {"Traits": "regression.reading.traits"},
        }.items()
    },
}


def finder_for(module_name: str) -> Callable[[str], type]:
    """A module that still exists sets its ``__getattr__`` to this."""
    homes = MOVED[module_name.removeprefix("pyro_disco.")]

    def find(name: str) -> type:
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        home, _, new_name = homes[name].partition(":")
        return getattr(import_module(f"pyro_disco.{home}"), new_name or name)

    return find


class _Importer:
    """Of the modules that are gone. Python asks it last."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != "pyro_disco" or path not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = finder_for(module.__name__)


def register() -> None:
    sys.meta_path.append(_Importer())
