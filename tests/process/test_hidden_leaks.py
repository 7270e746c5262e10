"""Leaks that RSS does not show, and the kind of memory that grows, through the real command."""

import subprocess
import sys
import time

from support import GPUMON, MIB, Run, grid_spec, wait_for, write_spec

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
    with subprocess.Popen([*GPUMON, *command, write_spec(tmp_path, LEAKS)]) as job:
        try:
            wait_for((tmp_path / "run" / "journal.jsonl").exists)
            run = Run(tmp_path / "run")
            patiently(lambda: sum(bool(f.found.region) for f in run.state.findings.values()) == 3)
            report = run.report()
        finally:
            (tmp_path / "end").touch()
    (pid,) = [each["pid"] for each in report["processes"]]
    assert job.returncode == 0
    assert {
        (f["kind"], f["series"], f["where"]["region"], f["pid"]) for f in report["findings"]
    } == {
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
    assert not run.notices("restart", "kill") and run.notices("trim")
    assert sum(each.footprint.trimmed_bytes or 0 for each in run.outcomes("i").values()) > 100 * MIB
    assert "of freed heap between candidates" in run.stdout


def test_the_guard_restarts_a_worker_before_it_runs_out_of_files(start, tmp_path):
    leaks = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        KEPT[:1] = KEPT[:1] or [time.monotonic()]
        while len(KEPT) < min(360, 10 * (time.monotonic() - KEPT[0])):
            KEPT.append(os.dup(1))
        time.sleep(0.2)
    """
    run = start(grid_spec(tmp_path, 10_000, leaks), "--workers", 1)
    (restart,) = patiently(lambda: run.notices("restart"))
    run.ctl("stop")
    state = run.finish()
    assert "limit of open files" in restart.message and set(state.trials.statuses) == {"ok"}
    assert state.findings["handle_leak", "Workers"].found.alarm_s
