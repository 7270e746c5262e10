"""How each run ended, the alarm for a bad end, and --on-end."""

import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import GPU_0, GPUMON, Run, gpumon, grid_spec, reached, wait_for

HOOKS = [
    *("--on-alert", 'echo "$GPUMON_KIND $GPUMON_MESSAGE" >> alerts'),
    *("--on-end", 'echo "$GPUMON_CAUSE $GPUMON_MESSAGE" >> ends'),
]
WAITS = "import os, time; open('job.reached', 'w').write(str(os.getpid())); time.sleep(200)"
STEP = "7 34.00 ms run, 20.75 ms python, 13.25 ms CUDA, 1.5 loss, 0.1 LR, 6.4 GB used, 5.5 GFLOPS"


def wrap(code, *options):
    return ["run", "--out", "run", *HOOKS, *options, "--", sys.executable, "-c", code]


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def ended_by(cause, *words, is_alarm):
    """The report, --on-end and --on-alert all say the same."""
    wait_for(lambda: lines("ends") and (lines("alerts") or not is_alarm))
    report = Run("run").report()
    ending = report["run"]["ending"]
    assert ending["cause"] == cause and all(each in ending["message"] for each in words), ending
    assert lines("ends") == [f"{cause} {ending['message']}"]
    died = [line for line in lines("alerts") if line.startswith("died")]
    assert died == [f"died {ending['message']}"] * is_alarm
    assert [f["level"] for f in report["findings"] if f["kind"] == "died"] == ["alarm"] * is_alarm
    return ending


def test_a_job_that_finishes_raises_no_alarm():
    gpumon(*wrap("pass"))
    ended_by("finished", is_alarm=False)


def test_an_exception_is_named_with_the_last_step_and_the_memory():
    code = f"print({STEP!r}); b'1' * 2**26; {{}}['lr']"
    done = gpumon(*wrap(code, "--max-total=1G"), expect=1)
    words = ("code 1", "KeyError: 'lr'", "last step was 7", "of its 1 GiB limit")
    assert ended_by("exit_code", *words, is_alarm=True)["message"] in done.stderr
    assert gpumon("report", "run").stdout.count("exited with code 1") == 1


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGKILL", "SIGTERM"])
def test_a_signal_is_named(name):
    gpumon(*wrap(f"import os, signal; os.kill(os.getpid(), signal.{name})"), expect=None)
    ended_by("signal", name, is_alarm=True)


def test_a_job_that_cannot_be_started_has_failed():
    Path("job").write_text("#!/no/such/python\n")
    Path("job").chmod(0o755)
    gpumon("run", "--out=run", "--restarts=2", *HOOKS, "./job", expect=2)
    ended_by("failed", "Cannot run ./job", is_alarm=True)


def test_a_crash_that_a_restart_mends_is_no_death():
    gpumon(*wrap("import os; os.path.exists('a') or (os.mkdir('a'), os.abort())", "--restarts=1"))
    ended_by("finished", is_alarm=False)


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGINT, "stopped"), (signal.SIGHUP, "signal")], ids=["^C", "HUP"]
)
def test_ctrl_c_is_a_choice_and_a_lost_login_is_not(tmp_path, number, cause):
    with subprocess.Popen([*GPUMON, *wrap(WAITS)], start_new_session=True) as wrapped:
        reached(tmp_path, "job")
        os.killpg(wrapped.pid, number)
    ended_by(cause, is_alarm=cause == "signal")


def test_a_job_that_is_stopped_on_request_has_not_died(tmp_path):
    gpumon(*wrap(WAITS, "--detach"))
    reached(tmp_path, "job")
    assert Run("run").report()["run"]["ending"] is None
    Run("run").ctl("stop")
    ended_by("stopped", is_alarm=False)


def test_the_oom_killer_is_named(small_cgroup):
    code = "hoard = []\nwhile True: hoard.append(b'1' * 2**22)"
    gpumon(*wrap(code), preexec_fn=small_cgroup, expect=-signal.SIGKILL)
    ending = ended_by("oom_kill", "OOM killer", "of its 250 MiB limit", is_alarm=True)
    assert ending["total_bytes"] > 100 << 20


def test_children_that_are_left_holding_gpu_memory_are_named(tmp_path, drivers):
    drivers("gpu 0 name=H100 total=80G")
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WAITS!r}])"
    gpumon(*wrap(code, "--detach", "--interval=0.1"))
    child = psutil.Process(reached(tmp_path, "job"))
    try:
        drivers("gpu 0 name=H100 total=80G used=10G", f"proc 0 pid={child.pid} mem=10G")
        Run("run").until(lambda state: GPU_0 in state.gpus_in_use())
        child.parent().kill()
        ended_by("signal", f"(PID {child.pid}), 10 GiB", is_alarm=True)
    finally:
        child.kill()


def test_a_killed_backend_is_told_of_with_what_was_in_flight(tmp_path):
    spec = grid_spec(tmp_path, 3, "i == 1 and wait_at('gate')")
    gpumon("tune", spec, "--device=cpu", "--workers=1", "--out=run", "--detach", *HOOKS)
    reached(tmp_path, "gate")
    Run("run").until(lambda state: state.done and state.processes.in_flight())
    Run("run").backend.kill()
    ended_by("lost", "backend died", "In flight: k", "i=1", is_alarm=True)
    for name in ("ends", "alerts"):
        Path(name).unlink()
    Path("gate").touch()
    gpumon("resume", "run")
    ended_by("finished", is_alarm=False)


def test_the_end_command_finds_the_run_ended_and_free(tmp_path):
    hook = f'{" ".join(GPUMON)} report "$GPUMON_RUN_PATH" --json > r.new; mv r.new r.json'
    gpumon("tune", grid_spec(tmp_path, 1), "--device=cpu", "--out=run", "--on-end", hook)
    wait_for(Path("r.json").exists)
    assert json.loads(Path("r.json").read_text())["run"]["ending"]["cause"] == "finished"
    assert (
        "r.json" not in Path("run/meta.json").read_text() + Path("run/provenance.json").read_text()
    )


def test_detaching_is_not_stopping(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WAITS]) as job:
        gpumon("attach", job.pid, "--out=run", "--detach", *HOOKS)
        Run("run").ctl("detach")
        job.kill()
    ended_by("detached", is_alarm=False)
    for said in (gpumon("report", "run").stdout, gpumon("list").stdout):
        assert "detached" in said and "stopped" not in said


def test_an_attached_job_s_crash_is_seen(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WAITS]) as job:
        gpumon("attach", job.pid, "--out=run", "--detach", *HOOKS)
        job.send_signal(signal.SIGSEGV)
        ended_by("signal", "SIGSEGV", is_alarm=True)  # as a zombie, which every Linux shows
    assert "died" in gpumon("list").stdout


def test_the_manual_s_webhook_recipe_delivers_any_text(monkeypatch):
    bodies = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    page = (Path(__file__).parents[2] / "docs/alerts.md").read_text()
    recipe = re.search(r"```sh\n(phone=.*?)```", page, re.DOTALL)[1]
    Path("train.py").write_text("""raise ValueError('a "b" $(touch owned) \\\\ é @f')""")
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("PHONE", "CHAT"):
            monkeypatch.setenv(f"{name}_WEBHOOK", f"http://127.0.0.1:{server.server_port}/{name}")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        subprocess.run(["sh", "-c", recipe], check=False)
        wait_for(lambda: len(bodies) == 2)
        server.shutdown()
    said = 'ValueError: a "b" $(touch owned) \\ é @f'
    assert said in dict(bodies)["/PHONE"].decode()
    assert said in json.loads(dict(bodies)["/CHAT"])["text"] and not Path("owned").exists()


def test_what_a_job_leaves_on_a_gpu_is_an_orphan_and_is_said(tmp_path, drivers):
    drivers("gpu 0 name=H100 total=80G")
    code = (
        f"import os, subprocess, sys, time; subprocess.Popen([sys.executable, '-c', {WAITS!r}])\n"
        "while not os.path.exists('go'): time.sleep(0.02)"
    )
    with (tmp_path / "said").open("w") as said:
        job = subprocess.Popen([*GPUMON, *wrap(code, "--interval=0.1")], stderr=said)
    child = psutil.Process(reached(tmp_path, "job"))
    try:
        drivers("gpu 0 name=H100 total=80G used=10G", f"proc 0 pid={child.pid} mem=10G")
        Run("run").until(lambda state: GPU_0 in state.gpus_in_use())
        (tmp_path / "go").touch()
        assert job.wait() == 0
        (orphan,) = (each for each in Run("run").report()["findings"] if each["kind"] == "orphan")
        assert orphan["pid"] == child.pid and f"(PID {child.pid}), 10 GiB" in orphan["message"]
        assert f"(PID {child.pid}), 10 GiB" in (tmp_path / "said").read_text()
    finally:
        child.kill()
