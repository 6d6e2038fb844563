import subprocess
import sys
from importlib.metadata import version

import pytest

import pyro_disco
from pyro_disco import dissimilarities, plots
from pyro_disco.__main__ import main

IMPORTS = """
import os, random, sys, warnings, numpy, pyro, torch

def state():
    generators = random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()
    settings = torch.get_num_threads(), torch.get_default_dtype(), numpy.geterr(), pyro.settings.get()
    return generators, settings, dict(os.environ), list(warnings.filters)

before, modules = state(), set(sys.modules)
import pyro_disco
assert set(sys.modules) - modules == {"pyro_disco"}
assert state() == before
from pyro_disco import DiscoNet, EnergyScoreELBO
assert not {"arviz", "matplotlib", "numba", "sklearn"} & set(sys.modules)
from pyro_disco import *
assert state()[:2] == before[:2]
"""


def test_importing_loads_nothing_prints_nothing_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("module", [pyro_disco, dissimilarities, plots])
def test_every_public_name_loads_and_has_a_docstring(module):
    assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize(
    ("option", "expected"), [("--version", version("pyro-disco")), ("--help", "reproduce")]
)
def test_the_command_describes_itself(option, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([option])
    assert expected in capsys.readouterr().out
