"""Attaching to real processes that know nothing of gpumon."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GIB, GPUMON, LOGS, MIB, Run, gpumon, is_running, wait_for

from gpumon.errors import InputError
from gpumon.launch import jobs
from gpumon.views import output

POOL = """
import multiprocessing, subprocess, sys
if __name__ == "__main__":
    pools = [multiprocessing.get_context(how).Pool(1) for how in ("spawn", "fork")]
    compiler = subprocess.Popen(["cc", "-xc", "-E", "-"], stdin=subprocess.PIPE, stdout=-3)
    for pool in pools:
        pool.apply(print)
    open("ready", "w").close()
    sys.stdin.read()
"""


@pytest.fixture
def job(tmp_path):
    """Starts a script, which ends when its stdin is closed."""
    with contextlib.ExitStack() as stack:

        def begin(script="import sys; sys.stdin.read()", *arguments, **options):
            (tmp_path / "job.py").write_text(script)
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, **options}
            command = [sys.executable, "job.py", *arguments]
            process = subprocess.Popen(command, start_new_session=True, **options)
            stack.enter_context(process)
            stack.callback(
                lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL)
            )
            return process

        yield begin


def attach(pid, *options):
    gpumon("attach", pid, "--out", "run", "--interval", 0.1, "--detach", *options)
    return Run("run")


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def stopped(processes):
    return {each.status() == psutil.STATUS_STOPPED for each in processes}


def test_the_whole_tree_is_read_with_roles_and_left_untouched(job, drivers):
    process = job(POOL, "--token", "hunter2")
    wait_for(Path("ready").exists)
    everyone = family(process)
    drivers("gpu 0 used=3G", f"proc 0 pid={process.pid} mem=2G")
    run = attach(process.pid)
    state = run.until(
        lambda state: any(each.gpu_bytes == 2 * GIB for each in state.processes.alive.values())
    )
    assert {each.pid for each in state.processes.alive.values()} == {each.pid for each in everyone}
    roles = sorted(each["role"] for each in run.report()["processes"])
    assert roles == ["compiler", "compiler", "helper", "main", "worker", "worker"]
    assert {each.pool for each in state.processes.workers.values()} == {"multiprocessing", "fork"}
    for refused in (["restart-workers"], ["restart-job"], ["set", "--max-rss", "1G"]):
        assert "gpumon run" in run.ctl(*refused, expect=2).stderr
    assert "--force" in run.ctl("restart-workers", "--worker", 1, "--now", expect=2).stderr
    assert "Only detaching" in run.ctl("stop").stderr
    assert run.finish().state == "stopped" and all(map(is_running, everyone))
    assert not any(b"hunter2" in path.read_bytes() for path in run.path.iterdir())
    assert "Only a sweep" in gpumon("resume", run.path, expect=2).stderr


def test_the_end_of_a_deleted_log_and_what_it_gains_are_the_output(job, tmp_path):
    with Path("out.log").open("ab", 0) as log:
        log.write(b"old\n" * 500_000 + b"key hunter2-hunter2\n")
        script = "import sys; sys.stdin.read()"
        process = job(script, "--token", "hunter2-hunter2", stdout=log, stderr=subprocess.PIPE)
        Path("out.log").unlink()
        run = attach(process.pid)
        run.until(lambda state: state.log.outputs)
        log.write(b"10%\r20%\r\nlast")
    process.stdin.close()
    state = run.finish()
    text = "".join(each.text for _, each in state.log.outputs)
    assert text.endswith("old\nkey ***\n10%\n20%\nlast") and "bytes left out]" in text[:40]
    assert output.gaps(state) == "The job's stderr goes to a pipe, which gpumon cannot read."


def test_output_that_cannot_be_read_says_where_it_goes(job):
    ends = os.openpty()
    process = job(stderr=ends[1])
    state = attach(process.pid).until(output.gaps)
    assert output.why_empty(state).startswith(
        "The job's stdout goes to /dev/null, which keeps nothing. "
        "The job's stderr goes to a terminal, which gpumon cannot read. To see its output"
    )
    process.stdin.close()
    assert output.why_empty(Run("run").finish()) == output.why_empty(state)
    for end in ends:
        os.close(end)


def test_one_worker_is_ended_only_by_force_and_the_job_only_when_confirmed(job):
    process = job(POOL)
    wait_for(Path("ready").exists)
    run = attach(process.pid)
    worker = psutil.Process(
        run.until(lambda state: len(state.processes.workers) == 2).processes.workers[1].pid
    )
    run.ctl("restart-workers", "--worker", 1, "--force")
    wait_for(lambda: not is_running(worker))
    everyone = family(process)
    run.ctl("stop", "--yes")
    assert process.wait() == -signal.SIGTERM and run.finish().state == "stopped"
    assert not any(map(is_running, everyone))


@pytest.mark.parametrize("ending", ["continue", "detach", "kill -9"])
def test_a_paused_job_is_never_left_paused(job, ending):
    process = job(POOL)
    wait_for(Path("ready").exists)
    run, everyone = attach(process.pid), family(process)
    run.ctl("pause")
    wait_for(lambda: stopped(everyone) == {True})
    run.backend.kill() if ending == "kill -9" else run.ctl(ending)
    wait_for(lambda: stopped(everyone) == {False})
    assert all(map(is_running, everyone))


def test_its_own_output_file_is_read_from_the_start_and_through_a_rotation(job):
    shutil.copy(LOGS / "inductor-2.13-cpu.log", "out.log")
    with Path("out.log").open("ab") as log:
        process = job(stdout=log, stderr=log)
    command = [*GPUMON, "attach", str(process.pid), "--out", "run", "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        wait_for(Path("run/status.json").exists)
        run = Run("run")
        run.until(lambda state: len(state.trials.latest) == 12)
        Path("out.log").rename("out.log.1")
        shutil.copy(LOGS / "triton-forms.log", "out.log")
        process.stdin.close()
        assert "the tuner's choice" in watcher.stdout.read()
    report = run.report()
    assert (watcher.returncode, report["run"]["state"]) == (0, "finished")
    assert report["trials"]["total"] == 15 and report["best"][0]["time_ms"] == 0.1737
    assert [each["time_ms"] for each in report["best"]][-2:] == [None, None]


def test_steps_are_recorded_judged_and_exported(job):
    run = attach(job().pid, "--log", LOGS / "tinygrad-steps.log")
    run.until(lambda state: len(state.findings) == 2)
    report = run.report()
    assert {each["kind"]: each["active"] for each in report["findings"]} == {
        "host_bound": True,
        "non_finite_loss": True,
    }
    assert "Python takes 23.5 ms of a step, and the 6 devices 13.2 ms" in str(report["findings"])
    steps = report["steps"]
    assert (steps["total"], steps["compiling"], steps["run_ms"]) == (5, 1, 157.5)
    gpumon("export", run.path, "--table", "steps", "-o", "steps.jsonl")
    rows = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
    assert (rows[2]["python_ms"], rows[2]["devices"], rows[2]["used_bytes"]) == (20.75, 6, 64e8)
    assert (rows[4]["loss"], rows[4]["non_finite"]) == (None, True)


@pytest.mark.parametrize("action", ["alert", "pause", "stop"])
def test_max_total_acts_only_if_asked(job, action):
    process = job("import sys; input(); kept = b'x' * (150 << 20); sys.stdin.read()")
    run = attach(process.pid, "--max-total", "100M", "--on-limit", action)
    os.write(process.stdin.fileno(), b"\n")
    run.until(lambda state: ("pressure", "Total") in state.findings)
    if action == "stop":
        assert process.wait() == -signal.SIGTERM
    else:
        run.until(lambda state: state.host.total_bytes >= 100 * MIB)
        wait_for(lambda: stopped(family(process)) == {action == "pause"})
        assert process.poll() is None


def test_what_a_job_leaves_behind_is_an_orphan(job):
    process = job("import subprocess, sys; subprocess.Popen(['sleep', '600']); sys.stdin.read()")
    (sleeper,) = wait_for(lambda: psutil.Process(process.pid).children())
    try:
        run = attach(process.pid)
        run.until(lambda state: len(state.processes.alive) == 2)
        process.stdin.close()
        found = run.finish().findings["orphan", "Processes"].found
        assert found.active and found.evidence["pid"] == sleeper.pid and is_running(sleeper)
    finally:
        sleeper.kill()


def test_a_pid_that_is_gone_reused_or_another_s_is_refused(job):
    process = job()
    with pytest.raises(InputError, match="now belongs to"):
        jobs.describe_process(process.pid, 1, [])
    assert "no such log" in gpumon("attach", process.pid, "--log", "none", expect=2).stderr
    process.stdin.close()
    wait_for(lambda: not is_running(psutil.Process(process.pid)))
    assert "zombie" in gpumon("attach", process.pid, expect=2).stderr
    process.wait()
    assert "no process" in gpumon("attach", process.pid, expect=2).stderr
    with subprocess.Popen("cat", stdin=subprocess.PIPE, user=None if os.getuid() else 65534) as cat:
        assert "another user" in gpumon("attach", 1 if os.getuid() else cat.pid, expect=2).stderr
    assert gpumon("list", "--json").stdout.strip() == "[]"
