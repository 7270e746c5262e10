"""What the dialogs and a viewer elsewhere ask of a machine. Paths are as the user typed them."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Generator
from pathlib import Path

import msgspec

from gpumon.errors import GpumonError, InputError
from gpumon.launch import jobs, resuming, starting
from gpumon.launch.environments import likely_pythons
from gpumon.protocol.events import Began
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import LIVE_STATES, Attachment, Request
from gpumon.protocol.values import Value
from gpumon.runlog.home import find_run
from gpumon.runlog.listing import ListedRun, listed_runs
from gpumon.runlog.source import Source
from gpumon.sensors import memory
from gpumon.sources.opening import open_source

_SURVEY_EVERY_S = 2.0
_POLL_S = 0.1
_MAX_PATHS = 200
_MAX_ENTRIES = 20_000


class Facts(Value, frozen=True):
    cwd: str
    pythons: list[str]
    memory_bytes: int | None


class Survey(Value, frozen=True):
    """What there is to attach to."""

    runs: list[ListedRun]
    processes: list[jobs.Attachable]
    gpu_bytes: dict[int, int]
    """By PID, for each process that a driver lists."""


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user


class Machine:
    """This one. ``RemoteMachine`` has the same done on another."""

    name = ""

    def facts(self) -> Facts:
        return Facts(str(Path.cwd()), likely_pythons(), memory.host().read().limit_bytes)

    def runs(self) -> list[ListedRun]:
        return listed_runs()

    def surveys(self) -> Generator[Survey | None, None, None]:
        """One every few seconds, for good, and None in between. One thread must read them all."""
        from gpumon.sensors.gpu_sampler import VENDORS
        from gpumon.sensors.gpu_source import GpuSource

        is_linux = sys.platform == "linux"
        drivers, due_s = [GpuSource(vendor) for vendor in VENDORS if is_linux], 0.0
        survey = Survey([], [], {})
        try:
            while True:
                if is_due := time.monotonic() >= due_s:
                    runs = [run for run in self.runs() if run.state in LIVE_STATES]
                    survey = Survey(runs, jobs.attachable() if is_linux else [], survey.gpu_bytes)
                    due_s = time.monotonic() + _SURVEY_EVERY_S
                sizes: dict[int, int] = {}
                for driver in drivers:
                    driver.ask() if is_due else driver.receive()
                    for reading in driver.latest.readings if driver.latest else ():
                        for pid, size_bytes in (reading.by_pid or {}).items():
                            sizes[pid] = sizes.get(pid, 0) + (size_bytes or 0)
                is_news = is_due or sizes != survey.gpu_bytes
                survey = msgspec.structs.replace(survey, gpu_bytes=sizes)
                yield survey if is_news else None
                time.sleep(_POLL_S)
        finally:
            for driver in drivers:
                driver.close()

    def paths_like(self, typed: str) -> list[str]:
        """The ways in which a half-typed path goes on. A folder's ends in a slash."""
        folder, slash, start = typed.rpartition("/")
        found = []
        place = _expanded(folder + slash) or "."
        with contextlib.suppress(OSError, ValueError), os.scandir(place) as entries:
            for entry in itertools.islice(entries, _MAX_ENTRIES):
                is_hidden = entry.name.startswith(".") and not start
                if entry.name.startswith(start) and entry.name.isprintable() and not is_hidden:
                    found.append(folder + slash + entry.name + "/" * entry.is_dir())
        return sorted(found)[:_MAX_PATHS]

    def open(self, name: str, limit_bytes: int | None = None) -> Source:
        return open_source(_expanded(name), limit_bytes)

    def resume(self, name: str, allow_changes: bool) -> Source:
        """Returns once the new backend has begun, or once Slurm has the shards."""
        folder = find_run(_expanded(name))
        if (here := resuming.to_resume_here(folder)) is None:
            return resuming.resume(folder, allow_changes)
        launched = starting.resume_run(here, allow_changes)
        for batch in launched.feed.batches():
            began = [batch.state.began] if batch.state else []
            if any(isinstance(e, Began) and e.pid == launched.pid for e in (*began, *batch.events)):
                return launched.feed
        raise GpumonError(f"The backend could not start. See {launched.feed.folder.backend_log}")

    def check(self, request: Request, command: list[str]) -> Request:
        """With its paths found. A job needs only its ``restarts``: ``command`` gives the rest."""
        if request.job is None:
            spec, python = starting.find_spec(request.spec), starting.find_python(request.python)
            request = starting.check_search(request)
            reuse, here = starting.find_earlier_sweep(request.reuse), str(Path.cwd())
            return msgspec.structs.replace(request, spec=spec, python=python, reuse=reuse, cwd=here)
        cwd = Path(_expanded(request.cwd)).absolute()
        if not os.path.isdir(cwd):  # noqa: PTH112 - Path's raises on a name that is too long
            raise InputError(f"Folder: {cwd} is not one.")
        job = jobs.describe_command(command, cwd, request.job.restarts)
        return msgspec.structs.replace(request, cwd=str(cwd), job=job)

    def start(self, request: Request, command: list[str]) -> Source:
        request = self.check(request, command)
        if request.job:
            return starting.start_wrapped(request, command)
        return starting.start_run(request).feed

    def attach(self, chosen: Attachment) -> Source:
        logs = [Path(_expanded(chosen.log))] if chosen.log else []
        job = jobs.describe_process(chosen.pid, chosen.start_ticks, logs)
        job = msgspec.structs.replace(job, on_limit=chosen.on_limit)
        limits = Limits(max_total_bytes=chosen.max_total_bytes)
        request = Request(None, "", str(Path.cwd()), limits=limits, job=job, kind="attached")
        return starting.start_run(request).feed

    def close(self) -> None:
        """Let go of any link. The sources that it gave keep theirs."""
