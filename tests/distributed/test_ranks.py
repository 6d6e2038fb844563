import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from pyro_disco.runtime.ranks import training_device
from tests.distributed import worker
from tests.distributed.launch import LOOPBACK, free_port, torchrun
from tests.trees.toys import BLOCKS_FILL_WINDOWS, blocks, quick_field


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, worker.__name__, folder, "elbo_gradients", "field_gradient", "fields", "complaints")
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("job", ["elbo_gradients", "field_gradient"])
def test_two_ranks_on_half_the_data_have_the_gradient_of_one_on_all(ranks, job):
    for results in ranks:
        assert_close(results[job], getattr(worker, job)(0, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
def test_two_ranks_fit_one_field_that_is_as_good_as_one_ranks(ranks):
    images, labels = blocks(40, 3, seed=2)
    for name, alone in worker.fields(0, 1).items():
        first, second = (results["fields"][name] for results in ranks)
        assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
        assert (first.predict(images) == labels).mean() > (
            alone.predict(images) == labels
        ).mean() - 0.03
        if name == "convex":
            assert_close(first.state_dict(), alone.state_dict(), rtol=0, atol=0.03)


def test_all_ranks_hear_of_one_ranks_mistake(ranks):
    for results in ranks:
        bad_image, other_settings, no_choice = results["complaints"]
        assert "images[0] holds 768 infinite" in bad_image
        assert "different settings" in other_settings
        assert "Pass distributed=True" in no_choice


@pytest.mark.parametrize("job", ["die_while_fitting", "die_while_stepping"])
def test_a_rank_that_dies_makes_the_other_fail_promptly(job, tmp_path):
    """Without torchrun, which would stop the survivor itself."""
    shared = (
        os.environ
        | LOOPBACK
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    )
    command = [sys.executable, "-m", worker.__name__, tmp_path, job]
    survivor, victim = (
        subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    )
    try:
        victim.communicate(timeout=300)
        errors = survivor.communicate(timeout=30)[1]  # gloo's own timeout is half an hour
    finally:
        survivor.kill()
        victim.kill()
    assert (survivor.returncode, victim.returncode) == (1, 9)
    assert b"Connection" in errors


def test_a_distributed_fit_needs_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        quick_field().fit(*blocks(2), distributed=True)


@pytest.mark.parametrize(
    ("variables", "num_gpus", "chosen", "expected"),
    [
        ({}, 4, 0, 0),
        ({"LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, 4, 0, 2),
        ({"SLURM_LOCALID": "3"}, 4, 0, 3),
        ({"LOCAL_RANK": "3"}, 1, 0, 0),
        ({"LOCAL_RANK": "3"}, 2, 0, 1),
        ({"LOCAL_RANK": "1"}, 4, 3, 3),
    ],
)
def test_each_rank_trains_on_its_own_gpu(variables, num_gpus, chosen, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    assert training_device() == torch.device("cuda", expected)
