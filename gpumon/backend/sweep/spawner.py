"""Starting a worker with ``multiprocessing``'s spawn method, in any Python environment."""

import contextlib
import errno
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

import gpumon
from gpumon.backend.children import Children
from gpumon.backend.janitor import MARK_VARIABLE
from gpumon.backend.shortage import is_refusal, tells_of_refusal
from gpumon.backend.sweep.places import Places
from gpumon.errors import InputError
from gpumon.sensors.processes import child_pids
from gpumon.worker import entry

_SITE = Path(gpumon.__file__).parent / "worker" / "site"
_DESCRIBE = "import json, sys; print(); print(json.dumps([sys.version_info[:2], sys.path[1:]]))"


@dataclass(frozen=True)
class Spawned:
    process: BaseProcess
    pipe: int
    stdout: int
    stderr: int
    stacks: int


class Spawner:
    def __init__(self, python: str, children: Children, places: Places) -> None:
        self._python, self._children, self._places = python, children, places
        self._path: list[str] = []
        self._context = multiprocessing.get_context("spawn")

    def prepare(self) -> None:
        """Start what must come before any worker, unless that has been done."""
        if not self._path:
            path = [str(_SITE), *_search_path(self._python, self._children.worker_environment)]
            self._context.set_executable(self._python)
            resource_tracker.ensure_running()  # now, so that it does not inherit a worker's streams
            for pid in child_pids(os.getpid()):
                self._children.names.setdefault(pid, "resource tracker")
            self._path = path

    def spawn(self, environment: dict[str, str]) -> Spawned:
        self.prepare()
        python = self._places.file(self._python)
        self._context.set_executable(python)
        environment = self._children.worker_environment | environment
        environment[MARK_VARIABLE] = self._children.mark
        path = environment.get("PATH", os.environ.get("PATH", ""))
        if shutil.which(Path(python).name, path=path) != python:  # find its compilers too
            environment["PATH"] = f"{Path(python).parent}:{path}"
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def open_pipe() -> tuple[int, int]:
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                return reader, writer

            def open_connection(duplex: bool) -> tuple[int, object]:
                our_end, their_end = map(theirs.enter_context, self._context.Pipe(duplex))
                ours.callback(os.close, descriptor := os.dup(our_end.fileno()))
                return descriptor, their_end

            stdout, stderr = open_pipe(), open_pipe()
            pipe, their_pipe = open_connection(duplex=True)
            stacks, their_stacks = open_connection(duplex=False)
            process = self._context.Process(
                target=entry, args=(their_pipe, their_stacks, os.getpid()), name="gpumon worker"
            )
            with self._as_worker(environment, {1: stdout[1], 2: stderr[1]}):
                process.start()
            assert process.pid
            self._children.names[process.pid] = "worker"
            ours.pop_all()
            return Spawned(process, pipe, stdout[0], stderr[0], stacks)

    @contextlib.contextmanager
    def _as_worker(self, environment: dict[str, str], streams: dict[int, int]) -> Iterator[None]:
        """Spawn gives a child our path, environment and streams, and cannot be given others."""
        path, variables = sys.path, dict(os.environ)
        originals = {}
        try:
            sys.path = list(map(self._places.folder, self._path))
            os.environ.update(environment)
            for number, descriptor in streams.items():
                originals[number] = os.dup(number)
                os.dup2(descriptor, number)
            yield
        finally:
            sys.path = path
            for name in environment.keys() - variables.keys():
                os.environ.pop(name, None)
            os.environ.update(variables)
            for number, descriptor in originals.items():
                os.dup2(descriptor, number)
                os.close(descriptor)


def _search_path(python: str, variables: dict[str, str]) -> list[str]:
    command, environment = [python, "-c", _DESCRIBE], os.environ | variables
    try:
        answer = subprocess.run(command, capture_output=True, env=environment, timeout=60)
    except OSError as error:
        if is_refusal(error):
            raise
        raise InputError(f"Cannot run {python}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{python} did not start within a minute.") from None
    try:
        (major, minor), path = json.loads(answer.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        said = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if tells_of_refusal(said):  # it is a script, such as pyenv's
            raise BlockingIOError(errno.EAGAIN, said) from None
        raise InputError(f"{python} is not a working Python. {said[:200]}".strip()) from None
    if (major, minor) < (3, 10):
        raise InputError(f"{python} is Python {major}.{minor}. Workers need 3.10 or newer.")
    return list(path)
