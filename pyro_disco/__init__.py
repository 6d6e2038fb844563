"""Structured prediction with honest uncertainty in Pyro: DISCO Nets and Decision Tree Fields."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyro_disco.diagnostics.bridge import to_arviz
    from pyro_disco.diagnostics.modes import find_modes
    from pyro_disco.diagnostics.verdict import diagnose
    from pyro_disco.fields.factors import Factors
    from pyro_disco.fields.graph import FactorGraph
    from pyro_disco.implicit.distribution import Implicit
    from pyro_disco.implicit.elbo import EnergyScoreELBO
    from pyro_disco.implicit.handler import scored
    from pyro_disco.implicit.network import DiscoNet
    from pyro_disco.implicit.regression.estimator import DiscoRegressor
    from pyro_disco.mcmc.annealing import SimulatedAnnealing
    from pyro_disco.mcmc.gibbs import Gibbs
    from pyro_disco.mcmc.tempering import ParallelTempering
    from pyro_disco.mcmc.vectorized import VectorizedMCMC
    from pyro_disco.scoring.decisions import decide
    from pyro_disco.scoring.score import energy_score
    from pyro_disco.storage import load, save
    from pyro_disco.trees.factor_types import FactorType
    from pyro_disco.trees.features.category import CategoryTests
    from pyro_disco.trees.features.depth import DepthTests
    from pyro_disco.trees.features.intensity import IntensityTests
    from pyro_disco.trees.field import DecisionTreeField

__all__ = [
    "CategoryTests",
    "DecisionTreeField",
    "DepthTests",
    "DiscoNet",
    "DiscoRegressor",
    "EnergyScoreELBO",
    "FactorGraph",
    "FactorType",
    "Factors",
    "Gibbs",
    "Implicit",
    "IntensityTests",
    "ParallelTempering",
    "SimulatedAnnealing",
    "VectorizedMCMC",
    "decide",
    "diagnose",
    "energy_score",
    "find_modes",
    "load",
    "save",
    "scored",
    "to_arviz",
]

# A name's module is imported on first use, so that nobody waits for numba, ArviZ or scikit-learn in vain.
_MODULES = {
    "CategoryTests": "trees.features.category",
    "DecisionTreeField": "trees.field",
    "DepthTests": "trees.features.depth",
    "DiscoNet": "implicit.network",
    "DiscoRegressor": "implicit.regression.estimator",
    "EnergyScoreELBO": "implicit.elbo",
    "FactorGraph": "fields.graph",
    "FactorType": "trees.factor_types",
    "Factors": "fields.factors",
    "Gibbs": "mcmc.gibbs",
    "Implicit": "implicit.distribution",
    "IntensityTests": "trees.features.intensity",
    "ParallelTempering": "mcmc.tempering",
    "SimulatedAnnealing": "mcmc.annealing",
    "VectorizedMCMC": "mcmc.vectorized",
    "decide": "scoring.decisions",
    "diagnose": "diagnostics.verdict",
    "energy_score": "scoring.score",
    "find_modes": "diagnostics.modes",
    "load": "storage",
    "save": "storage",
    "scored": "implicit.handler",
    "to_arviz": "diagnostics.bridge",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
