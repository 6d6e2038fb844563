"""Any shapes, dtypes and indices give a right answer or a clear error.

`make test-bounds` also checks every read.
"""

import gzip
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pyro_disco
from pyro_disco import (
    DecisionTreeField,
    FactorGraph,
    Factors,
    FactorType,
    decide,
    energy_score,
    load,
)
from pyro_disco.storage import read_model_file, write_model_file
from tests.graphs import random_graph

DTYPES = st.sampled_from(["?", "u1", "i1", ">i2", "u4", "i8", "f2", "f4", ">f8"])
FUZZING_SECONDS = 30
PACKAGE = Path(pyro_disco.__file__).parent
OUTCOMES = Counter()


@contextmanager
def clear_errors():
    """Allow the package's own refusals, but no error that leaks from numpy, torch or numba."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            yield
        except (ValueError, TypeError) as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if not (Path(last.filename).is_relative_to(PACKAGE) and last.line.startswith("raise")):
                raise
            OUTCOMES["refused"] += 1
        else:
            OUTCOMES["answered"] += 1


@pytest.fixture(autouse=True)
def refusing_everything_fails():
    OUTCOMES.clear()
    yield
    assert OUTCOMES["answered"] >= 20


@st.composite
def dressed(draw, shape, values):
    """Usually of this shape; in any dtype and memory order."""
    if draw(st.integers(0, 11)) == 11:
        shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    array = np.random.default_rng(draw(st.integers(0, 99))).choice(values, shape)
    with np.errstate(all="ignore"):
        array = np.asarray(array).astype(draw(DTYPES | st.just("f8")))
    return np.flip(np.asfortranarray(array)) if draw(st.booleans()) else array


def check_inference(graph):
    with clear_errors():
        for method in ("anneal", "trws"):
            best = graph.map(method, num_sweeps=5)
            assert torch.allclose(graph.energy(best.labels), best.energy, atol=1e-3)
    with clear_errors():
        totals = graph.marginals("gibbs", num_chains=5, num_sweeps=3).sum(-1)
        assert ((totals - 1).abs() < 1e-4).all()
    with clear_errors():
        assert graph.energy(graph.sample((2,))).isfinite().all()


@settings(max_examples=150)
@given(
    st.data(),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3, 9]),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_any_factor_graph(data, size, num_labels, arity, count):
    values = data.draw(
        st.sampled_from([[0, 1, 3], [0, 1, 3], [0, 1, np.inf], [-1e29, 0, 1e38], [np.nan, 0]])
    )
    variables = np.array(
        [data.draw(st.permutations(range(max(size, arity))))[:arity] for _ in range(count)]
    )
    with clear_errors():
        tables = data.draw(dressed((2, *[num_labels] * arity), values))
        index = data.draw(dressed((count,), [0, 1] * 20 + [-1, 2]))
        factors = Factors(variables.reshape(count, arity), energies=tables, index=index)
        graph = FactorGraph(
            energies=data.draw(dressed((2, size, num_labels), values)), factors=[factors]
        )
        check_inference(graph)
        check_inference(graph.clamp(data.draw(dressed((size,), [-1, -1, 0, num_labels - 1]))))


@settings(max_examples=100)
@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=3, max_side=3), st.integers(1, 3))
def test_any_grid(data, shape, num_labels):
    offset = data.draw(st.tuples(*[st.sampled_from([-1, 0, 1, 2, 2**31, -(2**70)])] * len(shape)))
    with clear_errors():
        pairs = (
            data.draw(dressed((2, num_labels, num_labels), [0, 1])),
            data.draw(dressed(shape, [0, 1])),
        )
        check_inference(
            FactorGraph.grid(
                logits=data.draw(dressed((*shape, num_labels), [0, 2])),
                pair_energies={offset: pairs},
            )
        )


@settings(max_examples=100)
@given(
    st.data(),
    arrays.array_shapes(min_dims=2, max_dims=2, max_side=7),
    st.sampled_from([(), (1,), (3,)]),
)
def test_any_images(data, shape, channels):
    family = getattr(
        pyro_disco, data.draw(st.sampled_from(["IntensityTests", "CategoryTests", "DepthTests"]))
    )
    features = family(num_tests=3, max_offset=data.draw(st.sampled_from([0, 2, 2**14])))
    kinds = [
        FactorType([(0, 0)]),
        FactorType([(0, 0), data.draw(st.sampled_from([(0, 1), (-2, 3), (2**14, 0)]))]),
    ]
    options = {
        "objective": "pseudolikelihood",
        "boosted_stages": data.draw(st.integers(0, 1)),
        "progress": False,
    }
    values = data.draw(st.sampled_from([[0, 1, 5], [1], [1e-30, 1, 1e30], [0, np.nan]]))
    with clear_errors():
        images = data.draw(dressed((2, *shape, *channels), values))
        labels = data.draw(dressed((2, *shape), [-1, 0, 1, 7]))
        dtf = DecisionTreeField(kinds, features, **options).fit(images, labels)
        probabilities = dtf.predict_proba(
            data.draw(dressed((*shape[::-1], *channels), values)), num_sweeps=2
        )
        assert np.isin(probabilities.sum(-1).round(3), (0, 1)).all()


@settings(max_examples=100)
@given(
    st.data(),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    st.sampled_from([1, 2, 9, 30]),
)
def test_any_samples(data, shape, count):
    samples = data.draw(dressed((count, *shape), [0, 1, 1, 200]))
    event_dim = data.draw(st.integers(-1, 3))
    with clear_errors():
        assert (
            energy_score(samples, data.draw(dressed(shape, [0, 1])), event_dim=event_dim)
            .ge(-1e-2)
            .all()
        )
    with clear_errors():
        assert np.isin(decide(samples, event_dim=event_dim), samples).all()


def for_a_while():
    rng = np.random.default_rng(0)
    end = time.monotonic() + FUZZING_SECONDS
    while time.monotonic() < end:
        yield rng


@pytest.mark.slow
def test_fuzzed_uai_files_are_refused_or_usable(tmp_path):
    random_graph(0, 4, 3, (2, 3), forbidden=0.1)[0].to_uai(path := tmp_path / "graph.uai")
    original = path.read_bytes().split()
    outcomes = set()
    strangers = (
        b"0 1 2 3 -1 300 4294967296 1e999 1e-999999999 nan inf 0x1 \xff\xfe 1_0 BAYES".split()
    )
    for rng in for_a_while():
        words = list(original)
        for place in (rng.random(rng.integers(1, 4)) ** 2 * len(words)).astype(int):
            words[place : place + rng.integers(2)] = rng.choice(strangers, rng.integers(2)).tolist()
        data = gzip.compress(b" ".join(words)) if rng.random() < 0.1 else b" ".join(words)
        path.write_bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)
        try:
            graph = FactorGraph.from_uai(path)
        except ValueError:
            outcomes.add("refused")
        else:
            check_inference(graph)
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


def mutate_setting(settings, rng):
    key = rng.choice(list(settings)) if isinstance(settings, dict) else rng.integers(len(settings))
    if isinstance(settings[key], dict | list) and settings[key] and rng.random() < 0.85:
        mutate_setting(settings[key], rng)
    else:
        strangers = [
            None,
            -1,
            0,
            1,
            3,
            2**31,
            10**30,
            0.5,
            1e308,
            "",
            "x",
            [],
            [0],
            [[1]],
            {},
            True,
        ]
        settings[key] = strangers[rng.integers(len(strangers))]


def mutate_array(array, rng):
    if rng.random() < 0.3 or not array.size:
        return [
            array[:-1],
            array[None],
            array[..., :1],
            array.astype(np.int8),
            array.astype(float),
        ][rng.integers(5)]
    array = array.copy()
    array.flat[rng.integers(array.size)] = np.array(
        rng.choice([-1, 0, 1, 2, 5, 300, 2**31 - 1, 1e30])
    ).astype(array.dtype)
    return array


def use(model, case):
    """On the inputs that were stored beside the model."""
    if "series" in case:
        draws = model.sample({name: case[name] for name in ("rows", "series", "single")}, 3)
        assert all(len(values) == 3 for values in draws.values())
        return
    if "day" in case:
        inputs = pd.DataFrame({name: case[name] for name in ("size", "kind", "day")})
    elif "image" in case:
        inputs = [case["image"]]  # its first axis may be the channels'
    else:
        inputs = case["images" if "images" in case else "x"]
    assert len(model.predict(inputs)) == len(inputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
def test_fuzzed_model_files_with_valid_checksums_are_refused_or_usable(tmp_path):
    paths = sorted(Path(__file__).parent.glob("format_*/*.safetensors"))
    outcomes = set()
    for rng in for_a_while():
        path = paths[rng.integers(len(paths))]
        header, parts = read_model_file(path)
        case = np.load(path.with_suffix(".npz"))
        if rng.random() < 0.5:
            mutate_setting(header, rng)
        else:
            name = rng.choice(sorted(parts))
            parts[name] = mutate_array(parts[name], rng)
        write_model_file(tmp_path / "model", header, parts)
        try:
            model = load(tmp_path / "model")
        except (ValueError, MemoryError):  # a setting may ask for a huge network
            outcomes.add("refused")
            continue
        with clear_errors():
            use(model, case)
            outcomes.add("read")
    assert outcomes == {"refused", "read"}
