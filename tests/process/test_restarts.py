"""When a wrapped job is started again, and whom that blames, with the probe's own reporting."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GPUMON, Run, gpumon, reached, wait_for

# A tuner of four configs that reports and replays as the real hooks do, and starts in no time.
TUNER = """
import multiprocessing, os, signal, sys, time
from pathlib import Path
from _gpumon_probe import replay
from _gpumon_probe.candidate import RunningCandidate, label

def wait_at(gate):
    Path(f"{gate}.reached").write_text(str(os.getpid()))
    while not Path(gate).exists():
        time.sleep(0.01)

def bench(n):
    if (answer := replay.answer(str(n))) is not None:
        return 9 if answer is replay.SKIP else answer
    candidate = RunningCandidate(label("triton", str(n), "k", {}, {"n": n}, "cpu"))
    try:
        act(n)
    except BaseException as error:
        candidate.raised(error)
        raise
    candidate.timed(1.0 + abs(n - 2), 1.0 + abs(n - 2))
    return 1.0 + abs(n - 2)

def tune(each=map):
    times = list(each(bench, range(4)))
    print("winner", times.index(min(times)))
"""
PYTHON = f"{sys.executable} job.py"


def job(act, main="tune()"):
    Path("job.py").write_text(f"{TUNER}\ndef act(n):\n    {act}\n\n{main}\n")
    return ["run", "--out", "run", "--restarts", "3"]


def begin(arguments, *command):
    return subprocess.Popen([*GPUMON, *arguments, *command], stdout=subprocess.PIPE, text=True)


def statuses():
    return [outcome.status for _, outcome in sorted(Run("run").outcomes("n").items())]


def test_time_spent_stopped_is_no_timeout(tmp_path):
    with begin(job("n == 2 and wait_at('gate')"), "--timeout=3", *PYTHON.split()) as wrapped:
        python = psutil.Process(reached(tmp_path, "gate"))
        python.suspend()
        stopped_s = Run("run").until(lambda state: state.host.total_bytes).time_s
        Run("run").until(lambda state: state.time_s > stopped_s + 4)
        Path("gate").touch()
        python.resume()
        assert wrapped.stdout.read() == "winner 2\n"
    assert statuses() == ["ok"] * 4


def test_a_restart_on_request_blames_nobody_even_after_a_signal_that_was_survived(tmp_path):
    handlers = (
        "signal.signal(1, lambda *_: Path('hup').touch()); signal.signal(15, lambda *_: exit(1))"
    )
    arguments = job("n == 2 and wait_at('gate'); n == 3 and os.abort()", f"{handlers}; tune()")
    with begin(arguments, *PYTHON.split()) as wrapped:
        first = reached(tmp_path, "gate")
        wrapped.send_signal(signal.SIGHUP)
        wait_for(Path("hup").exists)
        Run("run").ctl("restart-job")
        wait_for(lambda: reached(tmp_path, "gate") != first)
        Path("gate").touch()
        assert wrapped.stdout.read() == "winner 2\n"
    assert statuses() == ["ok", "ok", "ok", "crashed"]


def test_a_kill_from_outside_is_blamed_only_the_second_time_behind_a_shell_too(tmp_path):
    with begin(job("n == 2 and wait_at('gate')"), "sh", "-c", f"{PYTHON}; exit $?") as wrapped:
        first = reached(tmp_path, "gate")
        psutil.Process(first).kill()
        wait_for(lambda: reached(tmp_path, "gate") != first)
        Path("gate").touch()
        assert wrapped.stdout.read() == "winner 2\n"
    assert {each.role for each in Run("run").state.processes.known.values()} == {"main"}


@pytest.mark.parametrize(
    ("main", "command"),
    [
        ("tune()", f"{PYTHON} | cat"),
        ("tune(multiprocessing.get_context('fork').Pool(1).imap)", PYTHON),
    ],
    ids=["behind a pipe", "in a pool's worker"],
)
def test_a_crash_that_the_exit_code_does_not_show_is_rescued(main, command):
    done = gpumon(*job("n == 1 and os.abort()", main), "sh", "-c", command)
    assert (done.stdout, statuses()) == ("winner 2\n", ["ok", "crashed", "ok", "ok"])


def test_with_nobody_to_restart_it_a_slow_job_is_left_alone(tmp_path):
    with begin(job("n == 2 and wait_at('gate')"), "--timeout=2", *PYTHON.split()) as wrapped:
        reached(tmp_path, "gate")
        wrapped.kill()
        Run("run").until(lambda state: state.time_s > 4)
        Path("gate").touch()
        assert wrapped.stdout.read() == "winner 2\n"


def test_a_stop_gives_a_shell_s_child_time_to_save(tmp_path):
    save = "signal.signal(15, lambda *_: (time.sleep(0.5), print('saved'), exit())); tune()"
    with begin(job("wait_at('gate')", save), "sh", "-c", f"{PYTHON}; exit $?") as wrapped:
        reached(tmp_path, "gate")
        Run("run").ctl("stop")
        assert wrapped.stdout.read() == "saved\n"


def test_a_job_that_somebody_ends_is_not_started_again(tmp_path):
    with begin(job("wait_at('gate')"), *PYTHON.split()) as wrapped:
        os.kill(reached(tmp_path, "gate"), signal.SIGTERM)
    assert (wrapped.returncode, Run("run").state.state, statuses()) == (-15, "stopped", [])


def test_closed_streams_are_no_error():
    script = f"{' '.join(GPUMON)} run -- sh -c 'exit 5' >&- 2>&- <&-"
    assert subprocess.run(["sh", "-c", script], check=False).returncode == 5
