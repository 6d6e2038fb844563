"""Record what a release offers, and what its users can have saved.

From the root of a checkout of the release: `PYTHONPATH=. python path/to/record.py FOLDER`.
"""

import gzip
import inspect
import json
import pickle
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_disco as pd
from pyro_disco import dissimilarities, plots

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=(6, 3, 3)).repeat(4, 1).repeat(4, 2)
IMAGES = RNG.normal(LABELS, 0.5)
DEPTHS = np.where(LABELS > 0, 1000 + 100 * IMAGES, 0)
ROWS = RNG.normal(size=(40, 2))
MANY_ROWS = RNG.normal(size=(500, 2))
STROKES = np.where(np.eye(12), LABELS[0], -1)


def signatures():
    """The parameters of every public function, class and method."""
    found = {}
    for module in (pd, dissimilarities, plots):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            for member, method in own_members(value):
                found[f"{module.__name__}:{name}.{member}"] = parameters(method)
    return found


def own_members(value):
    owners = [
        cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("pyro_disco")
    ]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    return [(name, getattr(value, name)) for name in sorted(names)]


def parameters(function):
    if not callable(function) or function is getattr(pd, "PyroDiscoWarning", None):
        return []
    listed = inspect.signature(function).parameters.values()
    return [
        [
            parameter.name,
            parameter.kind.name,
            re.sub(" at 0x[0-9a-fA-F]+", "", repr(parameter.default)),
        ]
        for parameter in listed
    ]


def code_of_page(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return "\n".join(blocks)


def field_model(graph):
    pyro.sample("y", graph)


def normal_model():
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(loc, 1.0))


def small_field(features, images, **options):
    kinds = [pd.FactorType([(0, 0)], 1, 3), pd.FactorType([(0, 0), (0, 1)], 1, 2)]
    dtf = pd.DecisionTreeField(kinds, features, objective="pseudolikelihood", **options)
    return dtf.fit(images, LABELS)


def with_coarse_weights(field):
    """They compress well."""
    for weight in field.parameters():
        weight.data = weight.sign() * (weight.abs() > 2 * weight.std()) * weight.std()
    return field


def make_objects():
    graph = pd.FactorGraph.grid(
        energies=IMAGES[0, :2, :6].reshape(2, 3, 2), pair_energies={(0, 1): -np.eye(2)}
    )
    graph.marginals()  # which leaves an elimination plan in it
    run = pd.VectorizedMCMC(pd.Gibbs(field_model), 100, num_chains=4, disable_progbar=True)
    run.run(graph)
    net = pd.DiscoNet(2, (), hidden_dims=(4,))
    return {
        "intensity": small_field(pd.IntensityTests(num_tests=8), IMAGES, boosted_stages=1),
        "category": small_field(pd.CategoryTests(num_tests=8), LABELS),
        "depth": small_field(pd.DepthTests(num_tests=8), DEPTHS),
        "regressor": pd.DiscoRegressor(num_steps=5).fit(ROWS, ROWS.sum(1)),
        "trees": pd.DecisionTreeField(random_state=0, normalize=True).fit(IMAGES, LABELS > 0),
        "disco": pd.DiscoField(random_state=0, num_steps=100).fit(IMAGES, LABELS),
        "network": with_coarse_weights(pd.load("tests/format_3/disco.safetensors")),
        "strokes": pd.DiscoField(random_state=0).fit(IMAGES[0], STROKES),
        "wrapped": pd.DiscoField(torch.nn.Conv2d(1, 3, 1), random_state=0).fit(IMAGES, LABELS),
        "boosted": pd.DiscoRegressor(num_steps=5).fit(MANY_ROWS, np.exp(MANY_ROWS.sum(1))),
        "posterior": pd.AmortizedPosterior(normal_model, ["y"]).fit(num_simulations=300),
        "net": net,
        "graph": graph,
        "run": run,
    }


def answer(name, value):
    """Numbers that an object gives whenever and wherever it is opened."""
    pyro.set_rng_seed(0)
    match name:
        case "intensity" | "category" | "depth":
            image = {"intensity": IMAGES, "category": LABELS, "depth": DEPTHS}[name][0]
            return value(image).energy(LABELS)
        case "trees" | "disco" | "strokes" | "wrapped":
            return value.predict_proba(IMAGES[0])[::3, ::3]
        case "network":
            image = np.load("tests/format_3/disco.npz")["image"]
            return value.predict_proba(image)[::4, ::4]
        case "posterior":
            return value.sample({"y": 0.5}, 5)["loc"]
        case "regressor" | "boosted":
            source = value.distribution(ROWS[:3])
            return source.generator(0 * source.noise.sample() + 0.3)
        case "run":
            return value.get_samples()["y"].sum(0)
        case "net":
            return value(torch.ones(3, 2)).sample()
    return value.log_prob(torch.eye(2, 3).long())


def record(folder):
    pyro.set_rng_seed(0)
    objects = make_objects()
    pickles = {name: pickle.dumps(value) for name, value in objects.items()}
    answers = {}
    for name, value in objects.items():
        answers[name] = torch.as_tensor(answer(name, value)).tolist()
    pages = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    manual = {page.name: code_of_page(page) for page in pages if code_of_page(page)}

    folder.mkdir(exist_ok=True)
    (folder / "pickles.gz").write_bytes(gzip.compress(pickle.dumps(pickles), mtime=0))
    for name in ("intensity", "depth", "regressor"):
        pd.save(objects[name], folder / f"{name}.safetensors")
    for name, content in {"answers": answers, "manual": manual, "signatures": signatures()}.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    field_model.__module__ = normal_model.__module__ = "tests.released.record"
    for name in ("tests", "tests.released", "tests.released.record"):  # where the pickles look
        sys.modules[name] = sys.modules["__main__"]
    record(Path(sys.argv[1]))
