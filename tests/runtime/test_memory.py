"""The limits that Docker, Slurm and systemd set, in copies of the files that show them."""

import psutil
import pytest

from pyro_disco.runtime import memory

UNLIMITED = 9223372036854771712  # as version 1 writes it
LIMIT = 10**9
V1 = "40 36 0:36 {root} {folder} rw,relatime shared:9 - cgroup cgroup rw,memory"
V2 = "46 36 0:42 {root} {folder} rw,relatime - cgroup2 cgroup2 rw"
CASES = {
    "slurm, version 1": (
        "5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        (V1, "/"),
        {"": UNLIMITED, "slurm/job_7": LIMIT, "slurm/job_7/step_0": UNLIMITED, "other": 1},
    ),
    "slurm, version 2": (
        "0::/system.slice/job_7/step_0/task_0",
        (V2, "/"),
        {"system.slice/job_7": LIMIT, "system.slice/job_7/step_0": "max", "system.slice/job_8": 1},
    ),
    "systemd": (
        "0::/user.slice/run:1.scope",
        (V2, "/"),
        {"user.slice": 2 * LIMIT, "user.slice/run:1.scope": LIMIT},
    ),
    "docker, version 1": ("4:cpu,memory:/docker/abc", (V1, "/docker/abc"), {"": LIMIT}),
    "docker, version 2": ("0::/", (V2, "/"), {"": LIMIT}),
    "inside a container": ("4:memory:/pod/job", (V1, "/pod"), {"": UNLIMITED, "job": LIMIT}),
}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has cgroups")
@pytest.mark.parametrize(("groups", "mount", "limits"), CASES.values(), ids=CASES)
def test_the_tightest_limit_above_the_process_counts(groups, mount, limits, tmp_path, monkeypatch):
    line, root = mount
    folder = tmp_path / "c groups"
    for group, limit in limits.items():
        (folder / group).mkdir(parents=True, exist_ok=True)
        name = "memory.limit_in_bytes" if line == V1 else "memory.max"
        (folder / group / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(groups + "\n")
    line = line.format(root=root, folder=str(folder).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n{line}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    assert memory._container_limit() == LIMIT
    with pytest.raises(MemoryError, match=r"1\.0 GB"):
        memory.check_fits(LIMIT, "This", "Ask for less.")


def test_a_system_without_cgroups_has_its_whole_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    assert memory._container_limit() > psutil.virtual_memory().total
