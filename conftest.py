import os
from pathlib import Path

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

from pyro_disco.segmentation.encoder import checkpoints
from pyro_disco.segmentation.encoder.checkpoints import find_backbone
from tests.short import leave_out_default_encoder, shorten_training

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


LONG_THROUGHOUT = ("tests/distributed", "tests/experiments", "tests/test_notebooks.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(LONG_THROUGHOUT):
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def _fresh_state():
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(autouse=True)
def _short_training(request, monkeypatch):
    if not {"full_training", "slow"} & {marker.name for marker in request.node.iter_markers()}:
        shorten_training(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def _no_default_encoder():
    with pytest.MonkeyPatch.context() as monkeypatch:
        leave_out_default_encoder(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _real_encoder(request, monkeypatch):
    if request.node.get_closest_marker("real_encoder"):
        monkeypatch.setattr(checkpoints, "find_backbone", find_backbone)


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("PYRO_DISCO_DATA"):
        pytest.skip("PYRO_DISCO_DATA does not name the folder of evaluation data")
    return Path(os.environ["PYRO_DISCO_DATA"])
