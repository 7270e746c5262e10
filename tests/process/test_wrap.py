"""`gpumon run`: what passes through, and what happens when gpumon itself dies."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GPUMON, LOGS, Run, gpumon, is_running, reached, wait_for

WRAP = [*GPUMON, "run", "--out", "run", "--interval", "0.1"]
WAITS = """
import os, sys, time
from pathlib import Path
Path("job.reached").write_text(str(os.getpid()))
while not Path("gate").exists():
    time.sleep(0.01)
"""


def test_streams_and_the_exit_code_pass_through():
    script = "import sys; sys.stdout.write(input()[::-1]); print('oops', file=sys.stderr); exit(7)"
    done = gpumon("run", "--out", "run", sys.executable, "-c", script, input="abc\n", expect=7)
    assert done.stdout == "cba"
    assert [line for line in done.stderr.splitlines() if not line.startswith("gpumon:")] == ["oops"]
    run = Run("run")
    report = run.report()
    assert (report["run"]["state"], report["run"]["exit_code"]) == ("failed", 7)
    assert [finding["kind"] for finding in report["findings"]] == ["died"]
    assert "oops" in "".join(output.text for _, output in run.state.log.outputs)


def test_much_binary_output_is_passed_on_whole_and_a_closed_pipe_is_felt():
    data = os.urandom(5 << 20)
    Path("data").write_bytes(data)
    assert subprocess.run([*WRAP, "cat", "data"], capture_output=True, check=True).stdout == data
    with subprocess.Popen([*GPUMON, "run", "yes"], stdout=subprocess.PIPE) as wrapped:
        wrapped.stdout.readline()
        wrapped.stdout.close()
    assert wrapped.returncode == -signal.SIGPIPE


def test_a_terminal_stays_a_terminal():
    ours, theirs = pty.openpty()
    script = "import os; print('\\x1b[31m', [*map(os.isatty, (0, 1, 2))], os.get_terminal_size())"
    subprocess.run(["stty", "rows", "33", "cols", "111"], stdin=theirs, check=True)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    subprocess.run([*WRAP, sys.executable, "-c", script], check=True, **streams)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"\x1b[31m [True, True, True] os.terminal_size(columns=111, lines=33)\r\n" in shown


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once_and_is_no_reason_to_restart(tmp_path, send):
    script = (
        f"import signal; signal.signal(15, lambda *_: open('got', 'a').write('x')){WAITS}exit(3)"
    )
    command = [*WRAP, "--restarts=2", sys.executable, "-c", script]
    with subprocess.Popen(command, start_new_session=True) as wrapped:
        reached(tmp_path, "job")
        send(wrapped.pid, signal.SIGTERM)
        wait_for(Path("got").exists)
        Run("run").until(lambda state: state.time_s > 1)
        Path("gate").touch()
    assert (wrapped.returncode, Path("got").read_text()) == (3, "x")
    assert Run("run").state.state == "stopped" and not Run("run").notices("restart_job")


@pytest.mark.parametrize("victims", [["backend"], ["command"], ["backend", "command"]], ids=str)
def test_if_gpumon_dies_the_job_goes_on(tmp_path, victims):
    script = f"{WAITS}\nprint('x' * 1_000_000); print('done'); exit(4)"
    with subprocess.Popen([*WRAP, sys.executable, "-c", script], stdout=subprocess.PIPE) as wrapped:
        reached(tmp_path, "job")
        run = Run("run")
        run.until(lambda state: state.host.total_bytes)
        for victim in [
            run.backend if name == "backend" else psutil.Process(wrapped.pid) for name in victims
        ]:
            victim.kill()
            wait_for(lambda victim=victim: not is_running(victim))
        Path("gate").touch()
        assert wrapped.stdout.read().endswith(b"xx\ndone\n")
    assert wrapped.returncode == (-9 if "command" in victims else 4)
    # Before Linux 6.15, only the job's parent can learn its exit code.
    assert (run.finish().state, run.state.exit_code) in [("interrupted", None), ("failed", 4)]


def test_with_no_hello_the_log_is_read_and_that_is_said():
    done = gpumon("run", "--out", "run", "cat", LOGS / "inductor-2.13-cpu.log")
    assert "No probe has said hello" in done.stderr
    assert Run("run").report()["trials"] == {"total": 12, "ok": 12}


def test_an_unknown_tuner_version_is_read_from_its_log(tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").write_text("__version__ = '9.0'")
    (tmp_path / "triton/runtime/__init__.py").touch()
    (tmp_path / "triton/runtime/autotuner.py").write_text("class Autotuner: pass")
    script = f"import triton.runtime.autotuner; print(open('{LOGS}/triton-forms.log').read())"
    done = gpumon("run", "--out", "run", sys.executable, "-c", script)
    assert "does not fit the autotuner of Triton 9.0" in done.stderr
    assert len(Run("run").state.trials.latest) == 3


def test_a_detached_job_is_restarted_on_request_with_the_new_worker_count_and_stopped(tmp_path):
    script = f"import os; print('workers', os.environ['PARALLEL'], flush=True)\n{WAITS}"
    gpumon("run", "--out", "run", "--detach", "--workers", 3, "--", sys.executable, "-c", script)
    run, first = Run("run"), psutil.Process(reached(tmp_path, "job"))
    Path("job.reached").unlink()
    run.ctl("set", "--workers", 2)
    run.ctl("restart-job")
    second = psutil.Process(reached(tmp_path, "job"))
    run.ctl("stop")
    assert run.finish().state == "stopped" and not is_running(first) and not is_running(second)
    assert Path("run/output.log").read_text().count("workers") == 2
    assert "workers 2" in Path("run/output.log").read_text()


@pytest.mark.parametrize(
    ("command", "words"), [("absent", "no such program"), ("x.py", "python x.py"), ("A=1", "env")]
)
def test_a_command_that_cannot_run_is_refused(command, words):
    assert words in gpumon("run", "--", command, expect=2).stderr
    assert gpumon("list", "--json").stdout.strip() == "[]"
