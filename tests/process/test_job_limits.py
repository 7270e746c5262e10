"""When a restart can help a wrapped job, and what each of its caps is measured to have done."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GPUMON, MIB, Run, gpumon, grid_spec, reached, wait_for

PRELUDE = """
import multiprocessing, os, subprocess, sys, time
from pathlib import Path
hoard = []

def wait_at(gate):
    Path(f"{gate}.reached").write_text(str(os.getpid()))
    while not Path(gate).exists():
        time.sleep(0.01)

def crash_once():
    if not os.path.exists("once"):
        os.mkdir("once")
        os.abort()

def grow(mib):
    hoard.append(b"1" * (mib << 20))
"""


def job(code, *options):
    Path("job.py").write_text(f"{PRELUDE}\nif __name__ == '__main__':\n    {code}\n")
    return ["run", "--out", "run", "--interval", "0.1", *options, "--", sys.executable, "job.py"]


def begin(arguments, **options):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*GPUMON, *arguments], text=True, **pipes, **options)


def caps():
    return {cap["name"]: (cap["state"], cap["acted"]) for cap in Run("run").report()["caps"]}


@pytest.mark.parametrize("descriptor", [0, 7])
def test_a_restarted_job_reads_its_input_file_from_where_it_first_did(descriptor):
    Path("input").write_text("header\n" + "line\n" * 500)
    arguments = job(
        f"n = len(open({descriptor}).readlines()); crash_once(); print(n)", "--restarts=1"
    )
    script = f'{{ read _ <&{descriptor}; "$@"; }} {descriptor}<input'
    assert subprocess.check_output(["sh", "-c", script, "-", *GPUMON, *arguments]) == b"500\n"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize("is_stdin", [True, False], ids=["stdin", "another descriptor"])
def test_a_job_that_has_read_from_a_stream_is_not_restarted(tmp_path, kind, is_stdin):
    source, sink = os.pipe() if kind == "pipe" else (s.detach() for s in socket.socketpair())
    code = f"wait_at('gate'); os.read({0 if is_stdin else source}, 9); crash_once(); print('ran')"
    given = {"stdin": source} if is_stdin else {"pass_fds": [source]}
    with begin(job(code, "--restarts=3"), **given) as wrapped:
        reached(tmp_path, "gate")
        Path("gate").touch()
        os.write(sink, b"input")
        output, errors = wrapped.communicate()
    os.close(source), os.close(sink)
    assert (wrapped.returncode, output) == (-signal.SIGABRT, "")
    assert "cannot be replayed" in errors


def test_a_stream_that_the_job_never_read_is_no_obstacle_and_is_left_for_others():
    script = 'echo mine | { "$@"; cat; }'
    arguments = job("crash_once(); print('ran')", "--restarts=1")
    assert subprocess.check_output(["sh", "-c", script, "-", *GPUMON, *arguments]) == b"ran\nmine\n"


def test_a_job_whose_input_is_used_is_not_ended_for_a_restart(tmp_path):
    code = "input(); grow(80); wait_at('gate'); print('whole')"
    with begin(job(code, "--restarts=3", "--max-total=60M"), stdin=subprocess.PIPE) as wrapped:
        print(file=wrapped.stdin, flush=True)
        wait_for(lambda: Path("run/meta.json").exists() and reached(tmp_path, "gate"))
        Run("run").until(lambda state: ("cap", "--max-total") in state.findings)
        assert "cannot be replayed" in Run("run").ctl("restart-job", expect=2).stderr
        Path("gate").touch()
        assert wrapped.communicate()[0] == "whole\n"
    assert caps() == {"max_total": ("unenforced", 0)}


def test_the_same_error_at_start_up_is_tried_three_times():
    code = "print('began', os.getpid(), time.time(), object()); import absent"
    done = gpumon(*job(code, "--restarts=10"), expect=1)
    assert done.stdout.count("began") == 3 and "3 times, with no progress" in done.stderr


def test_a_job_that_gets_further_each_time_is_restarted_for_as_long_as_is_allowed():
    code = "n = len(os.listdir('.')); Path(str(n)).touch(); print('epoch', n); exit(1)"
    assert gpumon(*job(code, "--restarts=4"), expect=1).stdout.count("epoch") == 5


def test_a_job_that_never_fits_is_left_to_run_the_third_time(tmp_path):
    with begin(job("grow(80); wait_at('gate')", "--restarts=9", "--max-total=60M")) as wrapped:
        reached(tmp_path, "gate")
        wait_for(lambda: Run("run").notices("no_restart"))
        Run("run").until(lambda state: state.caps.known["max_total"].breach)
        Path("gate").touch()
    assert (wrapped.returncode, caps()) == (0, {"max_total": ("exceeded", 2)})


def test_a_job_that_grows_past_its_total_once_is_restarted_and_that_holds():
    code = "os.path.exists('once') or (os.mkdir('once'), grow(80), wait_at('never'))"
    gpumon(*job(code, "--restarts=3", "--max-total=60M"))
    assert caps() == {"max_total": ("held", 1)}


@pytest.mark.parametrize("action", ["--restarts=3", "--on-limit=stop"])
def test_mapped_files_do_not_count_towards_the_total(tmp_path, action):
    if subprocess.check_output(["stat", "-fc", "%T", "."]).strip() == b"tmpfs":
        pytest.skip("files here are memory")
    with Path("big").open("wb") as file:
        file.truncate(200 * MIB)
    code = """import mmap; m = mmap.mmap(os.open('big', 2), 0)
    Path('gate.reached').write_text(str(os.getpid()))
    while m[::4096] and not Path('gate').exists():  # again, since the kernel may drop the pages
        time.sleep(0.1)"""
    with begin(job(code, action, "--max-total=100M")) as wrapped:
        reached(tmp_path, "gate")
        seen_s = Run("run").until(lambda state: (state.host.total_bytes or 0) > 200 * MIB).time_s
        Run("run").until(lambda state: state.time_s > seen_s + 0.5)
        Path("gate").touch()
    assert (wrapped.returncode, caps()) == (0, {"max_total": ("idle", 0)})
    assert not Run("run").state.findings


def test_shared_memory_does_count_and_a_job_stopped_at_its_limit_does_not_succeed():
    code = (
        "import mmap, signal; signal.signal(15, lambda *_: exit(0)); m = mmap.mmap(-1, 200 << 20); "
        "m[::4096] = bytes(51200); wait_at('never')"
    )
    done = gpumon(*job(code, "--on-limit=stop", "--max-total=100M"), expect=1)
    assert "Stopping the job: it passed its limit of 100 MiB" in done.stderr
    assert (Run("run").state.state, caps()) == ("stopped", {"max_total": ("held", 1)})


def test_a_job_with_no_restart_left_is_paused_at_its_limit_if_that_was_asked(tmp_path):
    options = ("--restarts=1", "--on-limit=pause", "--max-total=60M")
    with begin(job("grow(80); wait_at('gate')", *options)) as wrapped:
        wait_for(Path("run/meta.json").exists)
        wait_for(lambda: Path("run/journal.jsonl").exists() and Run("run").state.state == "paused")
        Path("gate").touch()
        Run("run").ctl("continue")
        assert "Pausing the job" in wrapped.communicate()[1]
    assert (wrapped.returncode, len(Run("run").notices("restart_job"))) == (0, 1)


@pytest.mark.parametrize(
    "code",
    [
        "grow(80); wait_at('gate')",
        "subprocess.run([sys.executable, '-c', 'import job; job.grow(80); job.wait_at(\"gate\")'])",
        "multiprocessing.Process(target=lambda: (grow(80), wait_at('gate'))).start()",
    ],
    ids=["one process", "a plain child", "a fork"],
)
def test_a_cap_that_cannot_be_enforced_is_said_at_once(code):
    with begin(job(code, "--max-rss=50M")) as wrapped:
        said = next(line for line in wrapped.stderr if "Note:" in line)
        assert "--max-rss 50M cannot be enforced" in said and "--restarts N" in said
        assert caps() == {"max_rss": ("unenforced", 0)}
        Path("gate").touch()
    assert "unenforced" in gpumon("report", "run").stdout


def test_a_count_of_tasks_is_unenforced_with_no_probe():
    gpumon("run", "--out=run", "--max-tasks=2", sys.executable, "-Ic", "pass")
    assert caps() == {"max_tasks": ("unenforced", 0)}


def test_a_count_of_tasks_is_unenforced_for_workers_in_no_known_pool():
    code = "multiprocessing.Process(target=wait_at, args=['gate']).start()"
    with begin(job(code, "--max-tasks=2")) as wrapped:
        reached(".", "gate")
        wait_for(lambda: any(p.rss_bytes for p in Run("run").state.processes.workers.values()))
        Path("gate").touch()
        assert "--max-tasks cannot be enforced" in wrapped.stderr.read()
    assert caps() == {"max_tasks": ("unenforced", 0)}


def test_a_peak_between_two_samples_is_not_reported_as_idle():
    gpumon(*job("grow(80)", "--max-rss=50M", "--interval=60"))
    assert caps() == {"max_rss": ("unenforced", 0)}


@pytest.mark.parametrize(
    ("tasks", "state"),
    [("[1] * 3", "idle"), ("[8] * 20", "held"), ("[200, 1]", "exceeded")],
)
def test_a_pool_s_cap_is_as_measured(tasks, state):
    code = f"p = multiprocessing.Pool(1); p.map(grow, {tasks}, 1); p.close(); p.join()"
    gpumon(*job(code, "--max-rss=60M", "--max-tasks=100"))
    found = caps()
    assert found["max_rss"][0] == state and found["max_tasks"] == ("idle", 0)
    assert found["max_rss"][1] == len(Run("run").notices("restart"))


def test_a_sweep_s_caps_are_measured_too(tmp_path):
    spec = grid_spec(tmp_path, 8, "leak(20)")
    options = ("--device=cpu", "--workers=1", "--max-rss=90M", "--max-total=8G")
    gpumon("tune", spec, *options, "--out", "run")
    found = caps()
    assert found["max_rss"][0] == "held" and found["max_total"] == ("idle", 0)


def test_caps_and_restarts_outlive_the_cleaning_of_the_temp_folder(tmp_path):
    code = (
        "wait_at('gate'); crash_once(); "
        "print(len({*multiprocessing.Pool(1).starmap(os.getpid, [()] * 4, 1)}))"
    )
    arguments = job(code, "--restarts=1", "--max-tasks=1")
    with begin(arguments) as wrapped:
        probe = psutil.Process(reached(tmp_path, "gate")).environ()["GPUMON_PROBE"]
        Run("run").until(lambda state: state.host.total_bytes)
        shutil.rmtree(Path(probe).parent)
        Path("gate").touch()
        assert wrapped.communicate()[0] == "4\n"
    assert caps()["max_tasks"][0] == "held"
