"""Host readings of real process trees."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GPUMON, MIB, Run, grid_spec, reached, wait_for, write_spec

from gpumon.findings.kinds import in_words
from gpumon.protocol import metrics
from gpumon.protocol.events import Sample
from gpumon.sensors import processes, pss, tree
from gpumon.sensors.tree import Tree

FORKS = """
import os, sys
kept = b"x" * (100 << 20)
for _ in range(4):
    if not os.fork():
        break
else:
    print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def started(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdout.readline()
        watched = Tree()
        watched.add_root(process.pid)
        try:
            yield process, watched
        finally:
            watched.close()


def pids(watched):
    watched.read()
    return set(watched.members)


def true_pss(watched):
    return sum(psutil.Process(pid).memory_full_info().pss for pid in watched.members)


def test_the_total_counts_shared_pages_once_even_before_pss_is_read():
    with started(sys.executable, "-c", FORKS) as (_, watched):
        assert len(pids(watched)) == 5
        total = pss.Total(watched.members)
        assert sum(member.rss_bytes for member in watched.members.values()) > 500 * MIB
        assert total.total_bytes() == pytest.approx(true_pss(watched), rel=0.15)
        total.refresh()
        wait_for(lambda: total.swap_bytes() is not None)
        assert total.total_bytes() == pytest.approx(true_pss(watched), rel=0.1)


def test_pss_is_not_read_beyond_its_budget(monkeypatch):
    with started(sys.executable, "-c", FORKS) as (_, watched):
        pids(watched)
        monkeypatch.setattr(pss, "_BURST_S", 1e-9)
        monkeypatch.setattr(pss, "_SETTLED_EVERY_S", 0)
        monkeypatch.setattr(pss, "BUDGET", 0)
        monkeypatch.setattr(pss, "_COPYING_BUDGET", 0)
        read = []
        monkeypatch.setattr(
            pss, "_measure", lambda each, real=pss._measure: read.append(real(each))
        )
        total = pss.Total(watched.members)
        for _ in range(20):
            total.refresh()
            total._reader.join()
        assert len(read) == 5


def test_a_process_whose_pss_is_refused_counts_by_its_rss(monkeypatch):
    monkeypatch.setattr(pss, "read_bytes", lambda path: b"")
    with started(sys.executable, "-c", "print(flush=True); input()") as (process, watched):
        pids(watched)
        total = pss.Total(watched.members)
        total.refresh()
        total._reader.join()
        assert total.total_bytes() == watched.members[process.pid].rss_bytes
        assert total.swap_bytes() is None
        process.stdin.write(b"\n")


@pytest.mark.parametrize("how", ["new pids", "children files", "all of proc", "no open files"])
def test_children_come_and_go_and_outlive_their_parents(monkeypatch, how):
    if how != "new pids":
        monkeypatch.setattr(tree, "_MAX_NEW_PIDS", -1)
    monkeypatch.setattr(processes, "_KERNEL_LISTS_CHILDREN", how != "all of proc")
    script = """
import os, sys, threading
print(flush=True); input()
threading.Thread(target=threading.Event().wait, daemon=True).start()
if not os.fork():
    if not os.fork():
        print(os.getppid(), os.getpid(), flush=True)
        sys.stdin.read()
        os._exit(0)
    threading.Event().wait()
sys.stdin.read()
"""
    with started(sys.executable, "-W", "ignore", "-c", script) as (root, watched):
        watched._max_kept_open *= how != "no open files"
        assert pids(watched) == {root.pid}
        root.stdin.write(b"\n")
        child, grandchild = map(int, root.stdout.readline().split())
        assert pids(watched) == {root.pid, child, grandchild}, "and no thread"
        psutil.Process(child).kill()
        wait_for(lambda: psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
        assert pids(watched) == {root.pid, grandchild}
        assert watched.members[grandchild].branch == child


def test_a_reused_pid_is_not_mistaken_for_the_process_that_had_it():
    last_pid = Path("/proc/sys/kernel/ns_last_pid")
    script = "import subprocess as s; p = s.Popen('cat'); print(flush=True); p.wait(); input()"
    with started(sys.executable, "-c", script) as (root, watched):
        (cat,) = pids(watched) - {root.pid}
        psutil.Process(cat).kill()
        wait_for(lambda: not psutil.pid_exists(cat))
        try:
            last_pid.write_text(str(cat - 1))
        except OSError:
            root.stdin.write(b"\n")
            pytest.skip("this user cannot choose the next PID")
        with subprocess.Popen("cat", stdin=subprocess.PIPE) as stranger:
            members = pids(watched)
        root.stdin.write(b"\n")
        if stranger.pid != cat:
            pytest.skip("another process took the PID")
        assert members == {root.pid}


def test_a_run_records_cpu_and_a_total_that_counts_forks_once(tmp_path, start):
    setup = """
    leak(150)
    for _ in range(3):
        if not os.fork():
            signal.pause()
    while not (HERE / "gate").exists():
        pass
    """
    run = start(grid_spec(tmp_path, 1, setup), "--workers", 1)
    state = run.until(
        lambda state: (
            sum(each.role == "compiler" for each in state.processes.alive.values()) == 3
            and (state.processes.workers[1].cpu_percent or 0) > 20
        )
    )
    assert sum(each.rss_bytes or 0 for each in state.processes.alive.values()) > 600 * MIB
    assert 170 * MIB < state.host.peak_total_bytes < 300 * MIB
    host = run.report()["host"]
    assert host["oom_kills"] == 0 and host["available_bytes"] < host["limit_bytes"]


@pytest.mark.parametrize("how", ["tune", "run", "attach"])
def test_memory_that_reads_as_0_is_unknown_and_a_finding_for_that_long(tmp_path, how):
    """A file is mounted over one process's statm, where only the backend sees it."""
    (statm := tmp_path / "statm").write_text("0 0 0 0 0 0 0\n")
    trial = ["unshare", "--mount", "mount", "--bind", statm, f"/proc/{os.getpid()}/statm"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        pytest.skip("this user cannot mount")
    setup = """
    wait_at("begin")
    KEPT.append(subprocess.Popen("true"))  # it stays a zombie
    KEPT.append(subprocess.Popen("cat", stdin=subprocess.PIPE))
    note("cat.reached", KEPT[-1].pid)
    wait_at("end")
    """
    script = write_spec(tmp_path, setup, "job.py")
    with contextlib.ExitStack() as stack:
        if how == "attach":
            subject = [str(stack.enter_context(subprocess.Popen([sys.executable, script])).pid)]
        elif how == "run":
            subject = ["--", sys.executable, script]
        else:
            subject = [grid_spec(tmp_path, 1, setup), "--workers=1"]
        for gate in ("begin", "end"):
            stack.callback((tmp_path / gate).touch)
        options = ["--detach", "--interval=0.1", "--out=run"]
        subprocess.run(["unshare", "--mount", *GPUMON, how, *options, *subject], check=True)
        reached(tmp_path, "begin")
        backend = (run := Run("run")).backend
        backend.suspend()  # or it would open the real file first, and keep it
        try:
            (tmp_path / "begin").touch()
            cat = reached(tmp_path, "cat")
            mount = ["mount", "--bind", statm, f"/proc/{cat}/statm"]
            subprocess.run(["nsenter", f"--target={backend.pid}", "--mount", *mount], check=True)
        finally:
            backend.resume()

        key = "sensor", "Process memory"
        state = run.until(lambda state: key in state.findings)
        assert in_words(state.findings[key].found).message == (
            f"The memory of cat (PID {cat}) reads as 0, "
            "so totals, caps and the guard cannot see it."
        )
        (source,) = [each.source for each in state.processes.alive.values() if each.pid == cat]
        samples = (each.values.get(metrics.RSS, {}) for each in run.events(Sample))
        assert {each[source] for each in samples if source in each} == {None}
        statm.write_text("900 256 0 0 0 0 0\n")
        state = run.until(lambda state: not state.findings[key].found.active)
        assert state.processes.alive[source].rss_bytes == 256 * tree.PAGE_BYTES
        assert len([each for each in run.notices("sensor") if "reads as 0" in each.message]) == 1
    run.finish()


def test_time_for_which_the_whole_job_was_frozen_is_no_timeout(tmp_path, start):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--workers", 1, "--timeout", 3)
    job = [psutil.Process(reached(tmp_path, "gate")), run.backend]
    for process in job:
        process.send_signal(signal.SIGSTOP)
    thaw_at = os.times().elapsed + 3.5
    wait_for(lambda: os.times().elapsed > thaw_at)
    for process in job:
        process.send_signal(signal.SIGCONT)
    (tmp_path / "gate").touch()
    run.finish()
    run.assert_each_once(1)
    assert len(run.notices("frozen")) == 1
