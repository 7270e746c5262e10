"""gpumon's side of the probe's contract, small enough to test the probe alone."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
from packaging.version import Version

from gpumon.probe import SITE_FOLDER

JOBS = Path(__file__).parent / "jobs"

PRELUDE = """\
import os, sys, time
from pathlib import Path

def wait_at(gate):
    Path(gate + ".reached").touch()
    while not Path(gate).exists():
        time.sleep(0.005)

"""


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def needs(module, program="sh"):
    is_missing = not (importlib.util.find_spec(module) and shutil.which(program))
    return pytest.mark.skipif(is_missing, reason=f"needs {module} and {program}")


def needs_version(library, least):
    found = importlib.util.find_spec(library) and Version(importlib.metadata.version(library))
    return pytest.mark.skipif(
        not found or found < Version(least), reason=f"needs {library} {least}"
    )


def other_pythons():
    """The oldest and the newest that pyenv has, of those that the probe supports."""
    found = Path.home().glob(".pyenv/versions/3.*.*/bin/python")
    by_minor = {int(path.parts[-3].split(".")[1]): str(path) for path in found}
    minors = sorted(minor for minor in by_minor if minor >= 9)
    return [by_minor[minor] for minor in dict.fromkeys(minors[:1] + minors[-1:])]


every_python = pytest.mark.parametrize(
    "python", [sys.executable, *other_pythons()], ids=lambda path: Path(path).parts[-3]
)


class Listener:
    """Reads only while a test waits, so a test can also play a gpumon that has stalled."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.messages = []  # each with its sender's PID, as "from"
        self._short = tempfile.TemporaryDirectory()  # a socket's path holds 107 bytes
        self.path = f"{self._short.name}/probe"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(self.path)
        self._server.listen(128)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._jobs = []

    def environment(self, **more):
        path = [str(SITE_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(path),
            "GPUMON_PROBE": self.path,
            "GPUMON_CONTROL": str(self.folder / "control.json"),
            "GPUMON_REPLAY": str(self.folder / "replay.jsonl"),
            "GPUMON_INTERVAL": "0.02",
            **more,
        }

    def script(self, body, name="job.py"):
        path = self.folder / name
        path.write_text(PRELUDE + textwrap.dedent(body))
        return path

    def start(self, script, *arguments, python=sys.executable, **variables):
        if isinstance(script, str):
            script = self.script(script)
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            job = subprocess.Popen(
                [python, script, *map(str, arguments)],
                env=self.environment(**variables),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._jobs.append(job)
        return job

    def finish(self, job, expect=0):
        """The job's output."""
        self.until(lambda: job.poll() is not None)
        while self.read(0):
            pass
        assert job.returncode == expect, self.errors
        return (self.folder / "out").read_text()

    def run(self, script, *arguments, expect=0, **options):
        self.messages = []
        return self.finish(self.start(script, *arguments, **options), expect)

    @property
    def errors(self):
        return (self.folder / "err").read_text()

    def until(self, condition, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline, f"timed out\n{self.errors}"
            self.read(0.01)
        return value

    def read(self, timeout_s):
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            if key.fileobj is self._server:
                link = self._server.accept()[0]
                credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                peer = {"pid": struct.unpack("iII", credentials)[0], "rest": b"", "lines": 0}
                self._selector.register(link, selectors.EVENT_READ, peer)
            elif data := key.fileobj.recv(1 << 20):
                self._take(key.data, data)
            else:
                assert not key.data["rest"], "the stream ended within a line"
                self._selector.unregister(key.fileobj)
                key.fileobj.close()
        return bool(ready)

    def _take(self, peer, data):
        *lines, peer["rest"] = (peer["rest"] + data).split(b"\n")
        for line in lines:
            message = json.loads(line, parse_constant=_refuse)
            assert (message["type"] == "hello") == (peer["lines"] == 0)
            peer["lines"] += 1
            if message["type"] != "variable":  # these depend on who runs the tests
                self.messages.append({**message, "from": peer["pid"]})

    def of(self, kind):
        return [message for message in self.messages if message["type"] == kind]

    def misfits(self):
        """The problem of each hook that has one, by the hook's name."""
        return {each["tuner"]: each["problem"] for each in self.of("hooked") if each["problem"]}

    def candidates(self):
        """Each start, merged with its end if it has one."""
        found = {(start["from"], start["id"]): start for start in self.of("start")}
        assert len(found) == len(self.of("start")), "an id was used twice"
        for end in self.of("end"):
            found[end["from"], end["id"]] = {**found[end["from"], end["id"]], **end}
        return list(found.values())

    def control(self, **wishes):
        nothing = {"max_rss_bytes": None, "max_tasks": None, "retire_all_before": None}
        nothing["capped"] = bool(wishes.get("max_rss_bytes") or wishes.get("max_tasks"))
        (self.folder / "control.new").write_text(json.dumps({**nothing, "retire": {}, **wishes}))
        (self.folder / "control.new").replace(self.folder / "control.json")

    def remember(self, skip=()):
        """Add the last run to the replay file, as a restart does."""
        with (self.folder / "replay.jsonl").open("a") as file:
            for each in self.candidates():
                if each in skip or "status" not in each or each.get("fatal"):
                    print(json.dumps({"key": each["key"], "skip": True}), file=file)
                elif "result" in each:
                    print(json.dumps({"key": each["key"], "result": each["result"]}), file=file)

    def reached(self, gate):
        return (self.folder / f"{gate}.reached").exists()

    def release(self, gate):
        (self.folder / gate).touch()

    def die(self):
        for key in list(self._selector.get_map().values()):
            self._selector.unregister(key.fileobj)
            key.fileobj.close()

    def close(self):
        for job in self._jobs:
            if job.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        self.die()
        self._selector.close()
        self._short.cleanup()


@pytest.fixture(name="probe")
def probe_fixture(tmp_path):
    with contextlib.closing(Listener(tmp_path)) as listener:
        yield listener
