"""Samples the RSS of every process in the run's tree, and keeps their names in the journal."""

import itertools
import os
from dataclasses import dataclass

from gpumon.backend.children import Children
from gpumon.backend.recorder import Recorder
from gpumon.protocol import ProcessEnded, ProcessStarted, Role, Sample
from gpumon.sensors.processes import descendant_pids, read_process, read_rss_bytes


@dataclass
class _Tracked:
    source: str
    start_ticks: int | None
    is_worker: bool


class Monitor:
    def __init__(self, recorder: Recorder, children: Children, processes_so_far: int) -> None:
        self._recorder, self._children = recorder, children
        self._serials = itertools.count(processes_so_far + 1)
        self._tracked: dict[int, _Tracked] = {}
        self.track(os.getpid(), "backend")

    def track(self, pid: int, role: Role, name: str | None = None) -> str:
        self.untrack(pid)
        process = read_process(pid)
        source = f"p{next(self._serials)}"
        is_worker = role in ("worker", "spare")
        self._tracked[pid] = _Tracked(source, process.start_ticks if process else None, is_worker)
        if process:
            self._children.tell_janitor(pid, process.start_ticks, alive=True)
        self._recorder.record(ProcessStarted(self._recorder.now(), source, pid, role, name or role))
        return source

    def untrack(self, pid: int) -> None:
        if tracked := self._tracked.pop(pid, None):
            self._children.tell_janitor(pid, tracked.start_ticks or 0, alive=False)
            self._recorder.record(ProcessEnded(self._recorder.now(), tracked.source))

    def source_of(self, pid: int) -> str | None:
        tracked = self._tracked.get(pid)
        return tracked.source if tracked else None

    def sample_host(self) -> None:
        readings: dict[str, int | float | None] = {}
        for pid in (os.getpid(), *descendant_pids(os.getpid())):
            process, rss_bytes = read_process(pid), read_rss_bytes(pid)
            if process is None or rss_bytes is None:
                continue
            tracked = self._tracked.get(pid)
            if tracked is None or tracked.start_ticks != process.start_ticks:
                helper = self._children.names.get(pid)
                self.track(pid, "helper" if helper else "compiler", helper or process.name)
                tracked = self._tracked[pid]
            readings[tracked.source] = rss_bytes
        for pid, tracked in list(self._tracked.items()):
            if tracked.source not in readings and not tracked.is_worker:  # the pool ends those
                self.untrack(pid)
        self._recorder.record(Sample(self._recorder.now(), {"rss_bytes": readings}))

    def close(self) -> None:
        for pid in list(self._tracked):
            self.untrack(pid)
