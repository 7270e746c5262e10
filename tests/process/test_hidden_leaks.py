"""Leaks that RSS does not show, and the kind of memory that grows, through the real command."""

import subprocess
import sys
import time

from support import GPUMON, MIB, Run, gpumon, grid_spec, wait_for, write_spec

LEAKS = """
began, ring, done = time.monotonic(), os.memfd_create("ring"), 0
while not (HERE / "end").exists():
    while done < 8 * (time.monotonic() - began):  # by the clock, however busy the machine is
        done += 1
        os.write(ring, bytes(1 << 19))
        KEPT.extend([os.dup(ring), *((n,) for n in range(5000))])
    time.sleep(0.05)
"""


def patiently(condition):
    """Each look reads the whole run."""
    return wait_for(condition, 100, lambda _: time.sleep(0.5))


def test_a_job_s_memfd_files_and_objects_each_get_a_finding_with_its_region(tmp_path):
    command = ["run", "--out", "run", "--interval", "0.2", "--", sys.executable]
    regions = {"python", "shared", "files"}
    with subprocess.Popen([*GPUMON, *command, write_spec(tmp_path, LEAKS)]) as job:
        try:
            wait_for((tmp_path / "run" / "journal.jsonl").exists)
            run = Run(tmp_path / "run")
            patiently(lambda: regions <= {f.found.region for f in run.state.findings.values()})
            report = run.report()
        finally:
            (tmp_path / "end").touch()
    (pid,) = [each["pid"] for each in report["processes"]]
    assert job.returncode == 0
    assert {
        (f["kind"], f["series"], f["where"]["region"], f["pid"]) for f in report["findings"]
    } >= {
        ("leak", "Main", "python", pid),
        ("leak", "memfd", "shared", pid),
        ("handle_leak", "Main", "files", pid),
    }
    assert {"open_files", "memfd_bytes"} <= {each["metric"] for each in report["verdicts"]}


def test_a_worker_trims_freed_heap_and_so_stays_under_its_cap(tune, tmp_path):
    holes = """
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        size = 60_000 + 4000 * i  # too large for the holes that earlier candidates left
        blocks = [(libc.malloc(size), libc.malloc(size // 2)) for _ in range(250)]
        for block, _ in blocks:
            libc.free(ctypes.memset(block, 1, size))
    """
    run = tune(grid_spec(tmp_path, 12, holes), "--workers", 1, "--max-rss", "100M")
    run.assert_each_once(12)
    assert not run.notices("restart", "kill")
    assert sum(each.footprint.trimmed_bytes or 0 for each in run.outcomes("i").values()) > 100 * MIB
    assert "of freed heap between candidates" in run.stdout


def test_the_guard_restarts_a_worker_before_it_runs_out_of_files(tune, tmp_path):
    leaks = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        KEPT.extend(os.dup(1) for _ in range(30))
    """
    run = tune(grid_spec(tmp_path, 9, leaks), "--workers", 1)
    assert run.state.trials.statuses == {"ok": 9}
    assert "limit of open files" in run.notices("restart")[0].message


def test_max_total_acts_on_pages_that_no_rss_shows(tmp_path):
    job = """
    if not (HERE / "began").exists():
        (HERE / "began").touch()
        os.posix_fallocate(os.memfd_create("ring"), 0, 160 << 20)
        time.sleep(100)
    """
    options = ["--out", "run", "--interval", "0.2", "--max-total", "120M", "--restarts", 1]
    gpumon("run", *options, "--", sys.executable, write_spec(tmp_path, job))
    assert Run(tmp_path / "run").report()["caps"] == [
        {"name": "max_total", "state": "held", "acted": 1}
    ]
    assert Run(tmp_path / "run").notices("restart_job")[0].freed_bytes > 110 * MIB
