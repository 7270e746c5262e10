"""The guard against memory that is not a plain leak."""

import subprocess
import sys

import pytest
from support import MIB, Run, gpumon, grid_spec, reached

from gpumon.findings.kinds import in_words

ONE = ("--workers", 1)


def test_what_a_worker_loads_once_is_no_reason_to_restart_it(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 10, "KEPT or leak(250)"), *ONE, "--max-total", "520M")
    run.assert_each_once(10)
    assert not run.notices("restart", "kill")


def test_candidates_wait_out_another_program_and_are_not_blamed(tmp_path, small_cgroup):
    spec = grid_spec(tmp_path, 6, "i == 2 and wait_at('gate'); i == 2 or b'x' * (70 << 20)")
    gpumon("tune", spec, *ONE, "--detach", "--out", "run", preexec_fn=small_cgroup)
    run, _ = Run("run"), reached(tmp_path, "gate")
    hog = [sys.executable, "-Sc", "kept = b'x' * (150 << 20); print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(hog, preexec_fn=small_cgroup, **pipes) as other:
        other.stdout.readline()
        (tmp_path / "gate").touch()
        run.until(lambda _: run.notices("waiting"))
        other.communicate(b"\n")
    run.finish()
    run.assert_each_once(6)


def test_memory_that_no_rss_shows_is_met_with_a_restart(tmp_path, small_cgroup):
    setup = "os.write(os.memfd_create('leak'), bytes(8 << 20)); time.sleep(0.02)"
    gpumon("tune", grid_spec(tmp_path, 60, setup), *ONE, "--out", "run", preexec_fn=small_cgroup)
    run = Run("run")
    run.assert_each_once(60)
    assert run.notices("restart") and run.report()["host"]["oom_kills"] == 0


def test_shared_memory_counts_in_full(tmp_path, tune):
    setup = "import mmap; KEPT.append(mmap.mmap(-1, 20 << 20)); KEPT[-1].write(b'x' * (20 << 20))"
    run = tune(grid_spec(tmp_path, 40, setup), "--workers", 2, "--max-total", "300M")
    run.assert_each_once(40)
    assert max(trial.rss_bytes for trial in run.state.trials.latest) < 280 * MIB


def test_pages_that_forks_copy_are_counted(tmp_path, start):
    setup = """
    data = bytearray(b"x" * (100 << 20))
    for _ in range(2):
        if not os.fork():
            wait_at("write")
            data[::4096] = bytes(len(data) // 4096)
            signal.pause()
    signal.pause()
    """
    run = start(grid_spec(tmp_path, 1, setup), *ONE)
    run.until(
        lambda state: sum(each.role == "compiler" for each in state.processes.alive.values()) == 2
    )
    (tmp_path / "write").touch()
    run.until(lambda state: state.host.total_bytes > 320 * MIB)


def test_reading_a_large_file_is_not_running_out_of_memory(tmp_path, tune):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(300 * MIB)
    setup = """
    import mmap
    with open(HERE / "big") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
        sum(pages[::4096])
        time.sleep(0.2)
    """
    tune(grid_spec(tmp_path, 1, setup), *ONE, "--max-total", "200M").assert_each_once(1)


def test_a_child_s_memory_is_in_its_trial_s_peak(tmp_path, tune):
    child = "import time; kept = b'x' * (100 << 20); time.sleep(1.5)"
    setup = f"KEPT or KEPT.append(subprocess.run([sys.executable, '-c', {child!r}]))"
    spec = grid_spec(tmp_path, 1, setup)
    (trial,) = tune(spec, *ONE, "--interval", 0.1).state.trials.latest
    assert trial.outcome.footprint.peak_bytes == pytest.approx(105 * MIB, rel=0.1)


def test_a_stall_names_the_worker_that_hangs_not_one_that_waits_for_it(tmp_path, start):
    setup = """
    if i == 1:
        wait_at("set-up")  # and nothing is timed beside a set-up
    while not (HERE / "set-up.reached").exists():
        time.sleep(0.01)
    """
    run = start(grid_spec(tmp_path, 2, setup), "--workers", 2, "--timeout", 8)
    assert (
        "i=1"
        in in_words(run.until(lambda state: state.findings).findings["stall", "k"].found).message
    )
