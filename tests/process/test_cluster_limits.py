"""The guard under the limits that clusters set, on copies of a cgroup's files."""

import shlex
import subprocess

import pytest
from support import GPUMON, MIB, Run, grid_spec

LIMIT = 300 * MIB


def tune_under(tmp_path, files):
    """In a mount namespace of its own, where /sys/fs/cgroup holds only these files."""
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/sys/fs/cgroup"]
    ).returncode:
        pytest.skip("this user cannot make a mount namespace")
    (tmp_path / "cgroup").mkdir()
    (tmp_path / "cgroup/memory").symlink_to(".")  # where version 1 is mounted
    for name, value in files.items():
        (tmp_path / "cgroup" / name).write_text(f"{value}\n")
    spec = grid_spec(tmp_path, 40, "leak(10)")
    tune = [*GPUMON, "tune", str(spec), "--workers=1", "--out=run", "--inspect=off"]
    script = f"mount --bind cgroup /sys/fs/cgroup && exec {shlex.join(tune)}"
    subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True)
    run = Run("run")
    assert run.report()["trials"]["ok"] == 40 and run.state.limit_bytes == LIMIT
    return {notice.reason for notice in run.notices("restart")}


def test_the_guard_keeps_a_sweep_under_memory_high(tmp_path):
    assert tune_under(tmp_path, {"memory.high": LIMIT}) == {"the job neared its limit of 300 MiB"}


def test_the_guard_keeps_a_wider_margin_where_a_kill_takes_the_container(tmp_path):
    files = {"memory.max": LIMIT, "memory.limit_in_bytes": LIMIT, "memory.oom.group": 1}
    assert tune_under(tmp_path, files) == {"the job neared its limit of 270 MiB"}
