"""A wrapped job's streams, environment, signals and exit status, beside the plain job's."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest
from support import GPUMON, Run, gpumon, is_running, reached, wait_for

WRAP = [*GPUMON, "run", "--out", "run", "--"]
WAITS = """
import os, sys, time
from pathlib import Path
Path("job.reached").write_text(str(os.getpid()))
while not Path("gate").exists():
    time.sleep(0.01)
"""
STEP = "{} 34.00 ms run, 20.75 ms python, 13.25 ms CUDA, 1.5 loss, 0.1 LR, 6.4 GB used, 5.5 GFLOPS"


def python(code):
    return [sys.executable, "-c", code]


def relay_of(wrapped):
    def find():
        children = psutil.Process(wrapped.pid).children()
        alive = filter(is_running, children)
        return next((each for each in alive if "relay.py" in " ".join(each.cmdline())), None)

    return wait_for(find)


def printed(run):
    return "".join(output.text for _, output in run.state.log.outputs)


def test_a_file_stays_a_file_and_is_still_read():
    code = f"""
import mmap, numpy, os, sys
print({STEP.format(1)!r}, flush=True)
numpy.save(sys.stdout.buffer, numpy.arange(9)); sys.stdout.flush()
os.fsync(1); os.pwrite(1, b"1", 0); print(os.lseek(1, 0, 1), os.path.samestat(os.fstat(1), os.stat(sys.argv[1])))
"""  # noqa: E501
    for name, prefix in (("plain", []), ("wrapped", WRAP)):
        with Path(name).open("wb") as file:
            subprocess.run([*prefix, *python(code), name], stdout=file, check=True)
    assert Path("wrapped").read_bytes() == Path("plain").read_bytes()
    assert Run("run").report()["steps"]["total"] == 1


def test_what_an_appended_file_held_before_is_not_the_job_s():
    Path("log").write_text(STEP.format(1) + "\n")
    with Path("log").open("a") as file:
        subprocess.run([*WRAP, "echo", STEP.format(2)], stdout=file, check=True)
    assert Run("run").report()["steps"]["total"] == 1


def test_discarded_output_can_seek_and_is_still_read():
    code = f"import numpy, sys; print({STEP.format(1)!r}); numpy.save(sys.stdout.buffer, [1])"
    subprocess.run([*WRAP, *python(code)], stdout=subprocess.DEVNULL, check=True)
    assert Run("run").report()["steps"]["total"] == 1


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", "2>&- >/dev/full", "<&-"])
def test_a_stream_that_fails_does_so_for_the_job(redirection):
    plain, wrapped = (
        subprocess.run(
            ["sh", "-c", f'"$@" {redirection}', "-", *prefix, "sh", "-c", "seq 9 && cat"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        for prefix in ([], WRAP)
    )
    assert wrapped.returncode == plain.returncode != 0
    assert plain.stderr in wrapped.stderr


def test_output_that_is_lost_after_the_job_has_ended_is_a_failure():
    unwritable, other_end = os.pipe()
    done = subprocess.run([*WRAP, "echo", "a"], stdout=unwritable, stderr=subprocess.PIPE)
    os.close(unwritable), os.close(other_end)
    assert done.returncode == 1 and b"could not be written: Bad file descriptor" in done.stderr


@pytest.mark.parametrize("given", [{}, {"LC_CTYPE": "C"}, {"LANG": "C.UTF-8", "A.b": "é"}], ids=str)
@pytest.mark.parametrize("options", [[], ["--detach"]], ids=["here", "detached"])
def test_the_job_has_the_caller_s_environment_and_the_documented_variables(given, options):
    given = {"PATH": os.environ["PATH"], "GPUMON_HOME": os.environ["GPUMON_HOME"], **given}
    copy = ["cp", "/proc/self/environ", "seen"]
    gpumon("run", "--out", "run", *options, "--", *copy, env=given)
    Run("run").finish()
    seen = dict(each.split("=", 1) for each in Path("seen").read_text().split("\0") if each)
    added = {f"GPUMON_{name}" for name in ("PROBE", "CONTROL", "REPLAY", "INTERVAL")}
    assert seen.keys() - given.keys() == added | {"PYTHONPATH"} and given.items() <= seen.items()


def test_an_empty_environment_gains_no_locale():
    code = "from gpumon.launch.starting import callers_environment as f; print(f())"
    assert subprocess.check_output(python(code), env={}) == b"{}\n"


def test_the_job_has_the_caller_s_descriptors_and_signal_settings():
    script = 'trap "" HUP; "$@" 7</dev/null'
    look = ["sh", "-c", "ls /proc/$$/fd; exec grep -E 'Sig(Ign|Blk)' /proc/self/status"]
    plain, wrapped = (
        subprocess.check_output(["sh", "-c", script, "-", *prefix, *look]) for prefix in ([], WRAP)
    )
    assert wrapped == plain


def test_a_detached_job_keeps_its_input():
    gpumon("run", "--out", "run", "--detach", "wc", "-l", input="line\n" * 500)
    Run("run").finish()
    assert "500\n" in Path("run/output.log").read_text()


def test_a_script_with_no_first_line_runs_as_in_a_shell():
    Path("job").write_text('echo "$1"')
    Path("job").chmod(0o755)
    assert gpumon("run", "./job", "a b").stdout == "a b\n"


@pytest.mark.parametrize("name", ["INT", "TERM", "SEGV", "KILL"])
def test_gpumon_dies_of_the_signal_that_the_job_died_of(name):
    gpumon("run", "sh", "-c", f"kill -{name} $$", expect=-signal.Signals[f"SIG{name}"])


@pytest.mark.parametrize("launcher", [[], ["timeout", "99"]], ids=["plain", "in its own group"])
def test_ctrl_c_ends_a_shell_s_loop(tmp_path, launcher):
    ours, theirs = pty.openpty()
    loop = 'for n in 1 2; do echo $n >> rounds; "$@"; done'
    with subprocess.Popen(
        ["bash", "-c", loop, "-", *GPUMON, "run", *launcher, *python(WAITS)],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as shell:
        reached(tmp_path, "job")
        os.write(ours, b"\x03")
    os.close(ours), os.close(theirs)
    assert (shell.returncode, Path("rounds").read_text()) == (-signal.SIGINT, "1\n")


def test_a_storm_of_signals_hangs_nothing(tmp_path):
    code = f"import signal; signal.signal(15, lambda *_: None){WAITS}exit(3)"
    with subprocess.Popen([*WRAP, *python(code)], start_new_session=True) as wrapped:
        reached(tmp_path, "job")
        for _ in range(3000):
            os.kill(wrapped.pid, signal.SIGTERM)
            os.killpg(wrapped.pid, signal.SIGTERM)
        Path("gate").touch()
    assert wrapped.returncode == 3


def test_a_killed_relay_is_replaced_and_nothing_is_lost(tmp_path):
    code = f"print('before', flush=True){WAITS}print('x' * 500_000)"
    with subprocess.Popen([*WRAP, *python(code)], stdout=subprocess.PIPE, text=True) as wrapped:
        assert wrapped.stdout.readline() == "before\n"
        Run("run").until(lambda state: state.log.outputs)
        for _ in range(2):
            (relay := relay_of(wrapped)).kill()
            wait_for(lambda relay=relay: not is_running(relay))
        Path("gate").touch()
        assert wrapped.stdout.read() == "x" * 500_000 + "\n"
    assert wrapped.returncode == 0


def test_a_relay_that_is_killed_with_output_in_hand_makes_the_command_fail(tmp_path):
    code = f"import os; os.write(1, bytes(150_000))\n{WAITS}"
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*WRAP, *python(code)], **pipes) as wrapped:
        reached(tmp_path, "job")
        (relay := relay_of(wrapped)).kill()
        wait_for(lambda: not is_running(relay))  # or it could still finish its write
        Path("gate").touch()
        output, errors = wrapped.communicate()
    assert len(output) < 150_000
    assert wrapped.returncode == 1 and b"output may be missing" in errors


def test_a_signal_ends_gpumon_though_nobody_reads_its_output(tmp_path):
    code = f"import os; os.write(1, bytes(150_000))\n{WAITS}"
    with subprocess.Popen([*WRAP, *python(code)], stdout=subprocess.PIPE) as wrapped:
        reached(tmp_path, "job")
        wrapped.terminate()
        assert wrapped.wait() == -signal.SIGTERM


BURST = f"""
import sys
for step in range(2000):
    sys.stdout.write(("chatter " * 12 + "\\n") * 400 + {STEP!r}.format(step) + "\\n")
sys.stdout.flush()
raise ValueError("the last words")
"""


@pytest.mark.parametrize("target", ["pipe", "file", "null"])
def test_a_burst_loses_no_step_and_keeps_the_last_lines(target):
    with Path("out" if target == "file" else os.devnull).open("wb") as file:
        stdout = subprocess.PIPE if target == "pipe" else file
        subprocess.run([*WRAP, *python(BURST)], stdout=stdout, stderr=subprocess.STDOUT)
    Path("out").unlink(missing_ok=True)
    run = Run("run")
    assert len(run.state.steps) == 2000 and not run.notices("dropped")
    assert "ValueError: the last words" in printed(run) and "bytes left out]" in printed(run)


def test_a_backend_that_stands_still_does_not_hold_the_job_and_the_loss_is_counted(tmp_path):
    code = f"{WAITS}try: exec({BURST!r})\nfinally: Path('done').touch()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*WRAP, *python(code)], **pipes) as wrapped:
        reached(tmp_path, "job")
        (backend := Run("run").backend).suspend()
        Path("gate").touch()
        while not Path("done").exists():
            wrapped.stdout.read1(1 << 20)
        backend.resume()
        said = wrapped.stdout.read()
    assert b"of output came too fast to be read" in said
    assert "ValueError: the last words" in printed(Run("run"))


SECRET = "made-up-Zq8x7Lm2Pv9Tk4"


@pytest.mark.parametrize("options", [[], ["--detach"]], ids=["here", "detached"])
def test_no_part_of_a_secret_is_stored_however_it_is_printed(options):
    code = """
import os, sys, time
token = os.environ["MY_TOKEN"]
print("one", token[:9], end="", flush=True); time.sleep(0.5); print(token[9:], "two", sys.argv[2])
print("x" * 100_000, token * 2000, "three", token[:-2], end="")
"""
    other = SECRET[::-1]
    command = [*python(code), "--token", other]
    gpumon("run", "--out", "run", *options, *command, env={**os.environ, "MY_TOKEN": SECRET})
    Run("run").finish()
    stored = b"".join(each.read_bytes() for each in Path("run").rglob("*") if each.is_file())
    pieces = [each[at : at + 7] for each in (SECRET, other) for at in range(len(each) - 6)]
    assert [piece for piece in pieces if piece.encode() in stored] == []
    assert "three ***" in printed(Run("run"))
    assert not options or "one *** two ***\n" in Path("run/output.log").read_text()


def test_a_secret_argument_is_known_though_the_job_ends_at_once():
    gpumon("run", "--out", "run", "sh", "-c", 'echo "got $2"', "-", "--token", SECRET)
    assert printed(Run("run")) == "got ***\n"
