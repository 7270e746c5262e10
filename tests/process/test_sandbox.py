"""The real commands inside a real gVisor sandbox."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support import GPUMON, MIB, Run, grid_spec, write_spec

from gpumon.protocol import metrics
from gpumon.protocol.events import ProcessStarted, Sample, Trial, WorkerChanged

# Each process has threads, and maps a file that is large but costs nothing.
THREADS_AND_A_FILE = """
    import mmap, threading
    for _ in range(6):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with open(HERE / "library", "rb") as file:
        KEPT.append(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
    KEPT[-1][:: 1 << 20]
"""
UNTIL_SAMPLED = """
    def sampled():
        def count():
            return sum(b'"pss_bytes"' in line for line in (HERE / "run/journal.jsonl").open("rb"))

        while not (HERE / "run/journal.jsonl").exists():
            time.sleep(0.02)
        enough = count() + 5
        while count() < enough:
            time.sleep(0.02)
"""
FORKS = """
    import multiprocessing

    def copy():
        inherited[::4096] = bytes(len(inherited) // 4096)

    inherited = bytearray(b"x") * (200 << 20)
    os.ftruncate(descriptor := os.memfd_create("shared"), 100 << 20)
    shared = [mmap.mmap(each, 100 << 20) for each in (-1, descriptor)]

    def touch():
        for each in shared:
            each[::4096] = bytes(len(each) // 4096)

    touch()
    with multiprocessing.get_context("fork").Pool(3, touch) as pool:
        pool.apply(copy)
        sampled()
"""


@pytest.fixture
def sandboxed(tmp_path):
    """Runs a shell script, which must leave a run in the folder "run"."""
    if not shutil.which("runsc"):
        pytest.skip("runsc is not installed")
    runsc = ["runsc", f"--root={tmp_path / 'runsc'}", "--network=none", "--ignore-cgroups"]
    runsc += [*(["--rootless"] if os.geteuid() else []), "do", "--force-overlay=false"]
    if subprocess.run([*runsc, "true"], capture_output=True, check=False).returncode:
        pytest.skip("runsc cannot start a sandbox here")
    with (tmp_path / "library").open("wb") as file:
        file.truncate(1000 * MIB)

    def run(script):
        names = {"GPUMON": shlex.join(GPUMON), "PYTHON": shlex.quote(sys.executable)}
        command = [*runsc, "sh", "-ec", script.format(**names)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return Run(tmp_path / "run")

    return run


def totals_mib(run):
    samples = (each.values.get(metrics.PSS, {}).get(metrics.JOB) for each in run.events(Sample))
    return [size / MIB for size in samples if size]


def test_a_sweep_s_threads_and_libraries_are_not_counted(tmp_path, sandboxed):
    once = "    leak(200 if len(KEPT) == 1 else 0)\n    sampled()"  # a finalist is set up again
    grid_spec(tmp_path, 1, THREADS_AND_A_FILE + UNTIL_SAMPLED + once)
    run = sandboxed("{GPUMON} tune spec.py --workers=1 --max-rss=500M --interval=0.1 --out=run")
    run.assert_each_once(1)
    assert "compiler" not in {each.role for each in run.events(ProcessStarted)}
    assert 200 < run.events(Trial)[0].rss_bytes / MIB < 260
    assert 220 < max(totals_mib(run)) < 350
    assert not run.state.findings


@pytest.mark.parametrize(
    "script",
    [
        "{GPUMON} run --interval=0.1 --out=run -- {PYTHON} job.py",
        # A larger program beside the job is no part of it.
        "{PYTHON} beside.py | (trap 'touch end' EXIT; read _; "
        "{PYTHON} job.py & {GPUMON} attach $! --interval=0.1 --out=run)",
    ],
    ids=["wrapped", "attached"],
)
def test_what_forks_share_counts_once_and_what_they_copy_again(tmp_path, sandboxed, script):
    write_spec(tmp_path, THREADS_AND_A_FILE + UNTIL_SAMPLED + FORKS, "job.py")
    write_spec(tmp_path, "leak(600); print(flush=True); wait_at('end')", "beside.py")
    run = sandboxed(script)
    assert 580 < max(totals_mib(run)) < 700
    assert len({each.source for each in run.events(WorkerChanged) if each.pool == "fork"}) == 3
    assert not run.state.findings


def test_a_probe_is_known_by_its_own_pid(tmp_path, sandboxed):
    write_spec(tmp_path, THREADS_AND_A_FILE + UNTIL_SAMPLED + FORKS, "job.py")
    run = sandboxed("{GPUMON} run --interval=0.1 --out=run -- {PYTHON} job.py")
    assert [each.name for each in run.events(ProcessStarted)] == ["job.py", *["worker"] * 3]
    assert len({each.source for each in run.events(WorkerChanged) if each.cooperative}) == 3


def test_a_pool_s_workers_are_replaced_from_their_keeper(tmp_path, sandboxed):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, random\ndef roll(_): return random.randrange(1000)\n"
        "with multiprocessing.get_context('fork').Pool(1, random.seed, [42]) as pool:\n"
        "    assert pool.map(roll, range(5), 1) == [654, 114, 25, 759, 281]\n"
    )
    run = sandboxed("{GPUMON} run --max-tasks=2 --out=run -- {PYTHON} job.py")
    assert len(run.notices("restart")) == 2
