"""Asks the GPU sampler's process for readings, and replaces it when it hangs or dies."""

import asyncio
import contextlib
import os
import subprocess
import time

import msgspec

from gpumon.backend.children import Children
from gpumon.backend.monitor import Monitor
from gpumon.backend.recorder import Recorder
from gpumon.protocol import GpusFound, LineSplitter, Sample, decode
from gpumon.sensors.readings import GpuReadings

_FIRST_DEADLINE_S = 30.0  # initialising the driver can take seconds
_DEADLINE_S = 5.0
_MAX_PAUSE_S = 60.0
_decoder = msgspec.json.Decoder(GpuReadings)


class GpuWatch:
    def __init__(self, recorder: Recorder, children: Children, monitor: Monitor) -> None:
        self._recorder, self._children, self._monitor = recorder, children, monitor
        self._sampler: subprocess.Popen[bytes] | None = None
        self._lines = LineSplitter()
        self._deadline_s: float | None = None
        self._next_start_s = 0.0
        self._pause_s = 1.0
        self._found: GpusFound | None = None

    def sample(self) -> None:
        now_s = time.monotonic()
        if self._deadline_s is not None:
            if now_s > self._deadline_s:
                self._give_up("The GPU driver does not answer")
            return
        patience_s = _DEADLINE_S
        if self._sampler is None:
            if now_s < self._next_start_s:
                return
            self._start()
            patience_s = _FIRST_DEADLINE_S
        assert self._sampler and self._sampler.stdin
        with contextlib.suppress(OSError):  # its death shows as the end of its output
            self._sampler.stdin.write(b"\n")
        self._deadline_s = now_s + patience_s

    def close(self) -> None:
        sampler, self._sampler, self._deadline_s = self._sampler, None, None
        if sampler and sampler.stdin and sampler.stdout:
            asyncio.get_running_loop().remove_reader(sampler.stdout.fileno())
            sampler.stdin.close()
            sampler.stdout.close()
            sampler.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can outlast SIGKILL
                sampler.wait(0.05)
            del self._children.names[sampler.pid]

    def _start(self) -> None:
        module = "gpumon.sensors.gpu_sampler"
        self._sampler = self._children.start_helper("GPU sampler", module, str(os.getpid()))
        self._lines = LineSplitter()
        assert self._sampler.stdout
        descriptor = self._sampler.stdout.fileno()
        asyncio.get_running_loop().add_reader(descriptor, self._receive, descriptor)

    def _receive(self, descriptor: int) -> None:
        data = os.read(descriptor, 1 << 16)
        if not data:
            self._give_up("The GPU sampler crashed")
        for line in self._lines.feed(data):
            self._deadline_s = None
            if answer := decode(_decoder, line):
                self._record(answer)

    def _record(self, answer: GpuReadings) -> None:
        if not answer.readings:
            if answer.problem or (self._found and self._found.gpus):
                self._give_up(answer.problem or "The GPU driver is gone")
            else:  # no driver: nothing more to ask, ever
                self._recorder.record(GpusFound(self._recorder.now(), []))
                self._next_start_s = float("inf")
                self.close()
            return
        self._pause_s = 1.0
        self._note(GpusFound(0, [reading.gpu for reading in answer.readings], answer.problem))
        used: dict[str, int | float | None] = {}
        by_process: dict[str, int | float | None] = {}
        for reading in answer.readings:
            used[reading.gpu.uuid] = reading.used_bytes
            for pid, used_bytes in reading.used_bytes_by_pid.items():
                if source := self._monitor.source_of(pid):
                    by_process[source] = (by_process.get(source) or 0) + used_bytes
        values = {"gpu_used_bytes": used, "gpu_process_bytes": by_process}
        self._recorder.record(Sample(self._recorder.now(), values))

    def _give_up(self, problem: str) -> None:
        self.close()
        self._next_start_s = time.monotonic() + self._pause_s
        self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)
        gpus = self._found.gpus if self._found else []
        self._note(GpusFound(0, gpus, problem))
        if gpus:
            unknown = {gpu.uuid: None for gpu in gpus}
            self._recorder.record(
                Sample(
                    self._recorder.now(), {"gpu_used_bytes": {**unknown}, "gpu_process_bytes": {}}
                )
            )

    def _note(self, found: GpusFound) -> None:
        if found != self._found:
            self._found = found
            self._recorder.record(msgspec.structs.replace(found, time_s=self._recorder.now()))
            if found.problem:
                self._recorder.notice("sensor", f"{found.problem}. GPU readings have a gap.")
