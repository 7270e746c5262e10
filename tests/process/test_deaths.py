"""Each way of dying costs one candidate, and leaves no process behind."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import MIB, Run, gpumon, grid_spec, is_running, reached, wait_for, write_spec

from gpumon.findings.kinds import in_words
from gpumon.protocol.events import encode
from gpumon.sources.folder import FolderSource

DEATHS = """
def abort():
    print("last words", file=sys.stderr)
    os.abort()

def segfault():
    ctypes.string_at(0)

def close_descriptors():
    os.closerange(3, 1000)

def python_exit():
    os._exit(3)

def c_exit():
    ctypes.CDLL(None).exit(1)

def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)

def hang_in_c():
    ctypes.PyDLL(None).pthread_spin_lock(ctypes.byref(ctypes.c_int(-1)))

def hang_deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(600)

def hold_the_pipe():
    if os.fork() == 0:
        time.sleep(600)
    os.abort()

def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)

def raises():
    raise ValueError("bad \\udcff \\x1b[31mconfig")

def system_exit():
    sys.exit(5)

def memory_error():
    bytearray(1 << 60)

def fine():
    pass

BAD = [abort, segfault, python_exit, c_exit, hang, hang_in_c, hold_the_pipe, sigkill, raises,
       system_exit, memory_error, close_descriptors, hang_deaf]

@gpumon.kernel(space=[{"i": i, "do": do} for i, do in enumerate(d for b in BAD for d in (fine, b))])
def k(config, shape, device):
    return config["do"]
"""


def test_each_death_is_one_row_and_no_neighbour_is_blamed(tmp_path, tune):
    run = tune(write_spec(tmp_path, DEATHS), "--workers", 3, "--timeout", 3)
    assert len(run.outcomes("i")) == 26
    trials = run.state.trials.latest
    assert [t.outcome.status for t in trials if t.candidate.config["do"] == "fine"] == ["ok"] * 13
    by_name = {trial.candidate.config["do"]: trial.outcome for trial in trials}
    assert {name: (each.status, each.signal) for name, each in by_name.items()} == {
        "fine": ("ok", None),
        "abort": ("crashed", "SIGABRT"),
        "segfault": ("crashed", "SIGSEGV"),
        "python_exit": ("crashed", None),
        "c_exit": ("crashed", None),
        "close_descriptors": ("crashed", None),
        "hang_deaf": ("timeout", None),
        "hang": ("timeout", None),
        "hang_in_c": ("timeout", None),
        "hold_the_pipe": ("crashed", "SIGABRT"),
        "sigkill": ("crashed", "SIGKILL"),
        "raises": ("failed", None),
        "system_exit": ("failed", None),
        "memory_error": ("out_of_memory", None),
    }
    for name in by_name.keys() - {"fine", "sigkill", "close_descriptors", "hang_deaf"}:
        assert f"in {name}" in by_name[name].stack
        assert by_name[name].time_ms is None
    assert by_name["abort"].stderr == "last words"
    assert by_name["python_exit"].error == "exited with code 3"
    assert "\x1b" not in run.stdout + run.stderr


def test_a_death_that_an_earlier_candidate_caused_is_not_blamed_on_the_next(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 3, "if KEPT: os.abort()\nif i == 0: leak(1)"), "--workers", 1)
    run.assert_each_once(3)
    assert "i=1 will be tried again in a fresh worker" in run.notices("retry")[0].message


def test_waiting_for_a_turn_does_not_count_towards_the_timeout(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"i": range(4)})
    def k(config, shape, device):
        calls = []
        def run():
            calls.append(1)
            if config["i"] < 2 and len(calls) == 2:
                time.sleep(600)
        return run
    """
    run = tune(write_spec(tmp_path, body), "--workers", 4, "--timeout", 2)
    statuses = {i: outcome.status for i, outcome in run.outcomes("i").items()}
    assert statuses == {0: "timeout", 1: "timeout", 2: "ok", 3: "ok"}


def test_what_a_worker_prints_is_bounded_and_cannot_corrupt_the_pipe(tmp_path, tune):
    setup = """
    for _ in range(20):
        os.write(1, b'{"type":"measured"}\\n\\xff' * 50_000)
        os.write(2, os.urandom(1 << 20))
    if i == 1 and os.fork() == 0:
        return work
    print("the end")
    """
    run = tune(grid_spec(tmp_path, 3, setup), "--workers", 1)
    run.assert_each_once(3)
    assert sum(len(encode(each)) for each in FolderSource(run.folder).events()) < 4 * MIB
    printed = "".join(output.text for _, output in run.state.log.outputs)
    assert "the end" in printed
    assert "bytes left out" in printed


def test_memory_or_a_lock_that_an_earlier_candidate_kept_is_not_blamed_on_the_next(tmp_path, tune):
    setup = """
    if i == 0 and not (HERE / "once").exists(): (HERE / "once").touch(); KEPT.append("memory")
    if i == 2: KEPT.append("lock"); raise ValueError
    if i == 1 and "memory" in KEPT: raise MemoryError
    if i == 3 and "lock" in KEPT: wait_at("never")
    """
    run = tune(grid_spec(tmp_path, 4, setup), "--workers", 1, "--timeout", 2)
    assert [trial.outcome.status for trial in run.state.trials.latest] == [
        "ok",
        "ok",
        "failed",
        "ok",
    ]
    assert len(run.notices("retry")) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_from_outside_is_not_the_candidate_s_fault(tmp_path, start, number):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--workers", 1)
    psutil.Process(reached(tmp_path, "gate")).send_signal(number)
    wait_for(lambda: run.notices("retry"))
    (tmp_path / "gate").touch()
    run.finish()
    run.assert_each_once(1)


def test_a_reproducer_runs_only_its_candidate(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"f": [int, os.abort], "text": ["'''\\n\\"\\\\"]}, shapes=[{"n": (1, 2)}])
    def k(config, shape, device):
        assert shape == {"n": (1, 2)}
        note("began", config["f"].__name__)
        return config["f"]
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1)
    assert "no trial 3" in gpumon("reproduce", run.path, 3, expect=2).stderr
    (tmp_path / "began").unlink()
    for number, code in ((1, 0), (2, -signal.SIGABRT)):
        gpumon("reproduce", run.path, number, "-o", "one.py")
        assert subprocess.run([sys.executable, "one.py"], check=False).returncode == code
    assert (tmp_path / "began").read_text().split() == ["int", "abort"]


COMPILERS = """
AWAY, BARE = {"start_new_session": True}, {"env": {}}
for options in ({}, AWAY, BARE, AWAY | BARE):
    note("pids", subprocess.Popen(["/bin/sleep", "600"], **options).pid)
daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
note("pids", int(daemon))
wait_at("gate")
"""


@pytest.mark.parametrize("ending", ["kill -9", "SIGTERM", "stop", "restart", "worker dies"])
def test_no_worker_or_compiler_is_left_behind(tmp_path, start, ending):
    run = start(grid_spec(tmp_path, 1, COMPILERS), "--workers", 1)
    worker = psutil.Process(reached(tmp_path, "gate"))
    doomed = [worker, *(psutil.Process(int(n)) for n in (tmp_path / "pids").read_text().split())]
    pids = {process.pid for process in doomed}
    run.until(lambda state: pids <= {process.pid for process in state.processes.alive.values()})
    scratch, whole_run = (
        Path(run.folder.status().socket).parent,
        ending in ("kill -9", "SIGTERM", "stop"),
    )
    if whole_run:
        doomed += [run.backend, *run.backend.children(recursive=True)]
    with subprocess.Popen(["sleep", "600"]) as bystander:
        {
            "kill -9": run.backend.kill,
            "SIGTERM": run.backend.terminate,
            "stop": lambda: run.ctl("stop"),
            "restart": lambda: run.ctl("restart-workers", "--now"),
            "worker dies": worker.kill,
        }[ending]()
        wait_for(lambda: not any(map(is_running, doomed)), timeout_s=20)
        assert bystander.poll() is None
        bystander.kill()
    assert scratch.exists() != whole_run


def test_the_oom_killer_costs_only_its_candidate(tmp_path, small_cgroup):
    spec = grid_spec(tmp_path, 3, "while i == 1: leak(20)")
    gpumon("tune", spec, "--workers", 1, "--no-guard", "--out", "run", preexec_fn=small_cgroup)
    run = Run("run")
    outcomes = run.outcomes("i")
    assert [outcomes[i].status for i in range(3)] == ["ok", "out_of_memory", "ok"]
    assert (outcomes[1].signal, "OOM killer" in outcomes[1].error) == ("SIGKILL", True)
    assert run.state.began.memory_bytes == 250 * MIB
    found = run.state.findings["oom_kill", "Host"].found
    assert found.evidence["kills"] >= 2 and "worker 1" in in_words(found).message


def test_a_janitor_spares_a_session_that_is_not_its_backend_s(tmp_path):
    shell = """
import subprocess, sys
command = [sys.executable, "-m", "gpumon.backend.janitor", "1", "no run"]
janitor = subprocess.Popen(command, stdin=subprocess.PIPE)
bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
janitor.communicate(b"mark " + sys.argv[1].encode())
bystander.communicate()
sys.exit(bystander.returncode)
"""
    (scratch := tmp_path / "scratch").mkdir()
    subprocess.run([sys.executable, "-c", shell, scratch], start_new_session=True, check=True)
    assert not scratch.exists()
