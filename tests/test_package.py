import ast
import inspect
import re
import subprocess
import sys
import textwrap
from importlib.metadata import version
from typing import Any

import pytest

import pyro_disco
from pyro_disco import dissimilarities, plots
from pyro_disco.__main__ import main
from tests.released.record import own_members

IMPORTS = """
import os, random, sys, warnings, numpy, pyro, torch

def state():
    generators = random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()
    settings = torch.get_num_threads(), torch.get_default_dtype(), numpy.geterr()
    settings += (pyro.settings.get(),)
    return generators, settings, dict(os.environ), list(warnings.filters)

before, modules = state(), set(sys.modules)
import pyro_disco
assert set(sys.modules) - modules <= {"pyro_disco", "lazy_loader", "pyro_disco.moved_classes"}
assert state() == before
from pyro_disco import DiscoNet, EnergyScoreELBO
assert not {"arviz", "matplotlib", "numba", "sklearn"} & set(sys.modules)
assert state()[:2] == before[:2]
import sklearn.preprocessing  # it imports rich, which takes a number from Python's generator
before = state()
from pyro_disco import *
assert state()[:2] == before[:2]
load("tests/format_1/intensity.safetensors")
assert not [name for name in sys.modules if name.startswith("pyro_disco.trees.training")]
"""


def test_importing_loads_nothing_prints_nothing_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("option", "expected"), [("--version", version("pyro-disco")), ("--help", "reproduce")]
)
def test_the_command_describes_itself(option, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([option])
    assert expected in capsys.readouterr().out


NOT_MADE_BY_USERS = ("CalibrationReport", "Measurement", "PyroDiscoWarning", "Report", "Suggestion")


def public_callables():
    """Each public function and class, and each public method that is ours."""
    for module in (pyro_disco, dissimilarities, plots):
        for name in module.__all__:
            value = getattr(module, name)
            if name in NOT_MADE_BY_USERS:
                continue
            yield pytest.param(value, id=name)
            for member, method in own_members(value):
                if inspect.isroutine(method) and method.__module__.startswith("pyro_disco"):
                    yield pytest.param(method, id=f"{name}.{member}")


def written_docstring(value):
    """From the source, since a docstring can also be inherited, or made up by a dataclass."""
    source = textwrap.dedent(inspect.getsource(value))
    return ast.get_docstring(ast.parse(source).body[0])


@pytest.mark.parametrize("value", list(public_callables()))
def test_every_public_parameter_is_documented_and_has_a_real_type(value):
    docstring = written_docstring(value)
    assert docstring
    parameters = dict(inspect.signature(value).parameters)
    parameters = {
        name: parameter
        for name, parameter in parameters.items()
        if name not in ("self", "_instance")
    }
    assert set(re.findall(r":param (\w+):", docstring)) - {"_instance"} == parameters.keys()
    vague = (inspect.Parameter.empty, Any, "Any", Any | None)
    assert [name for name, parameter in parameters.items() if parameter.annotation in vague] == []
