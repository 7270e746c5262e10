"""Uses an installed gpumon as its user would: a wheel, an sdist, a git URL's or the bundle.

    xvfb-run -a python3 tests/installed.py PATH/TO/gpumon

It needs xdotool and nothing from PyPI, and works in a temporary folder, away from the clone.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

LOG = Path(__file__).resolve().parent / "data" / "logs" / "tinygrad-steps.log"
TELL = """\
import json, os, sys

def tell(name):
    seen = {"python": sys.executable, "flags": str(sys.flags), "modules": list(sys.modules)}
    with open(name, "w") as file:
        json.dump({**seen, "environment": dict(os.environ)}, file)
"""
SPEC = f"""{TELL}
import gpumon

@gpumon.kernel(space={{"n": [10, 100_000]}})
def total(config, shape, device):
    tell("worker.json")
    return lambda: sum(range(config["n"]))
"""


def gpumon(*arguments, expect=0):
    done = subprocess.run([GPUMON, *arguments], capture_output=True, text=True, timeout=200)
    said = done.stdout + done.stderr
    assert done.returncode == expect and "Traceback" not in said, f"{arguments}: {said}"
    return done.stdout


def report(source):
    return json.loads(gpumon("report", source, "--json"))


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.2)


def told(name, added):
    """What a process saw, once it is known to have the user's own Python and environment."""
    seen = json.loads(Path(name).read_text())
    flags = subprocess.check_output([PYTHON, "-c", "import sys; print(sys.flags)"], text=True)
    assert (seen["python"], seen["flags"]) == (PYTHON, flags.strip())
    changed = {key for key, _ in seen["environment"].items() ^ os.environ.items()}
    assert not {key for key in changed if not key.startswith(added)}, changed
    return seen


def open_window(source, title):
    with started(GPUMON, "open", source, stderr=subprocess.PIPE, text=True) as app:
        search = f"xdotool search --all --onlyvisible --pid {app.pid} --name '{title}.*gpumon'"
        wait_for(lambda: app.poll() is not None or subprocess.getstatusoutput(search)[0] == 0)
        was_open = app.poll() is None
        app.kill()
        said = app.communicate()[1]
        assert was_open and "Traceback" not in said and "qt.svg" not in said, said


def check_help():
    assert gpumon("--version").startswith("gpumon, version ")
    assert "Examples:" in gpumon("--help")


def check_sweep():
    assert subprocess.run([PYTHON, "-c", "import gpumon"], capture_output=True).returncode
    Path("spec.py").write_text(SPEC)
    gpumon("tune", "spec.py", "--out", "default")
    gpumon("tune", "spec.py", "--out", "sweep", "--python", "own", "--max-tasks", "1")
    told("worker.json", ("GPUMON_", "PATH"))
    for run in ("default", "sweep"):
        assert [best["config"] for best in report(run)["best"]] == [{"n": 10}]
    gpumon("reproduce", "sweep", "1", "-o", "again.py")
    subprocess.run([PYTHON, "again.py"], check=True, stdout=subprocess.DEVNULL)


def check_run():
    job = f"{TELL}tell('job.json'); print('hello'); sys.exit(3)"
    assert gpumon("run", "--out", "job", "--", PYTHON, "-c", job, expect=3) == "hello\n"
    assert "_gpumon_probe" in told("job.json", ("GPUMON_", "PYTHONPATH"))["modules"]
    gpumon("run", "--detach", "--out", "detached", "--", PYTHON, "-c", "print('hello')")
    wait_for(lambda: report("detached")["run"]["state"] == "finished")
    assert "hello" in Path("detached/output.log").read_text()


def check_attach():
    with started(PYTHON, "-c", "input()", stdin=subprocess.PIPE) as job:
        gpumon("attach", str(job.pid), "--out", "attached", "--detach", "--interval", "0.1")
        wait_for(lambda: any(each["peak_rss_bytes"] for each in report("attached")["processes"]))
        gpumon("ctl", "attached", "detach")
        assert job.poll() is None


def check_exports():
    for ending in ("csv", "html", "parquet", "trace.json", "png", "gpumon"):
        gpumon("export", "sweep", "-o", f"sweep.{ending}")
    for ending in ("csv", "html", "trace.json"):
        assert "total" in Path(f"sweep.{ending}").read_text("utf-8")
    assert Path("sweep.png").read_bytes().startswith(b"\x89PNG")
    for ending in ("parquet", "gpumon"):
        assert report(f"sweep.{ending}")["trials"]["ok"] == 2
    assert "total" in gpumon("compare", "default", "sweep.gpumon")
    assert len(json.loads(gpumon("list", "--json"))) == 5


def check_watch():
    assert "Winners" in gpumon("watch", "sweep", "--once")
    screen, terminal = os.openpty()
    with started(GPUMON, "watch", "sweep", stdin=terminal, stdout=terminal, stderr=terminal) as app:
        os.close(terminal)
        shown = b""
        while b"Winners" not in shown:
            assert select.select([screen], [], [], 120)[0], shown
            shown += os.read(screen, 1 << 16)
        os.write(screen, b"q")
        with contextlib.suppress(OSError):  # it has left
            while select.select([screen], [], [], 120)[0] and os.read(screen, 1 << 16):
                pass
        assert app.wait(120) == 0


def check_window():
    open_window("sweep.gpumon", "s[pw]e")
    open_window(LOG, LOG.stem)


def check_desktop():
    gpumon("desktop")
    assert GPUMON in Path("data/applications/gpumon.desktop").read_text()
    assert Path("data/icons/hicolor/scalable/apps/gpumon.svg").exists()


def check_doctor():
    checks = json.loads(gpumon("doctor", "--json", "--python", "own"))["checks"]
    states = {each["name"]: each["status"] for each in checks}
    assert states["spawn"] == states["Qt"] == states["NVIDIA bindings"] == "ok", checks
    assert "problem" not in states.values(), checks


def check_backends_had_no_trouble():
    logs = list(Path().glob("*/backend.log"))
    assert len(logs) == 5
    for log in logs:
        assert "Traceback" not in log.read_text(), log.read_text()


if __name__ == "__main__":
    GPUMON = str(Path(sys.argv[1]).absolute())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        venv.create("own", symlinks=True)
        PYTHON = str(Path("own/bin/python").absolute())
        os.environ |= {"VIRTUAL_ENV": f"{folder}/own", "TERM": "xterm"}
        for name in ("PYTHONPATH", "QT_QPA_PLATFORM", "WAYLAND_DISPLAY"):
            os.environ.pop(name, None)
        for name, place in (
            ("GPUMON_HOME", "home"),
            ("XDG_DATA_HOME", "data"),
            ("XDG_CONFIG_HOME", "config"),
        ):
            os.environ[name] = f"{folder}/{place}"
        for name, check in list(globals().items()):
            if name.startswith("check_"):
                check()
                print("ok:", name.removeprefix("check_").replace("_", " "), flush=True)
