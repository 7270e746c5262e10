"""The run's clock, and the one way into its journal."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpumon import redact
from gpumon.protocol.events import Event, Notice, Output, ProcessStarted, Sample
from gpumon.runlog.journal import JournalWriter
from gpumon.runlog.privacy import without_secrets
from gpumon.sensors.processes import read_arguments, read_variables
from gpumon.units import format_size

MAX_OUTPUT_BYTES = 16 << 20
"""For a whole run."""
_LAST_OUTPUT_BYTES = 16 << 10


@dataclass(frozen=True)
class Freed:
    """What processes held just before their end."""

    host_bytes: int | None
    gpu_bytes: int | None = None
    gpu: str = "the GPU"


class Recorder:
    def __init__(self, journal: JournalWriter, on_event: Callable[[Event], None]) -> None:
        self.journal, self.listeners = journal, [on_event]
        """They see every event, even one that a full disk leaves out."""
        self.on_recorded: Callable[[], None] = lambda: None
        self.dropped = 0
        """Samples and output left out while the disk was full. Results are held instead."""
        self.secrets = redact.Secrets(environment=os.environ)
        self._output_bytes = self._unkept_bytes = 0
        self._unkept_tail = ""

    def start_clock(self, start_s: float) -> None:
        self._origin = time.monotonic() - start_s

    def now(self) -> float:
        return round(time.monotonic() - self._origin, 4)

    def record(self, event: Event) -> None:
        if isinstance(event, ProcessStarted) and event.role == "main" and event.pid:
            self.learn_secrets_of(event.pid)
        event = without_secrets(event, self.secrets.hide)
        for listener in self.listeners:
            listener(event)
        if self.journal.problem and isinstance(event, Sample | Output):
            self.dropped += 1
            return
        self.journal.append(event)
        self.on_recorded()

    def output(self, source: str, text: str) -> bool:
        """Record what a process printed. Returns whether that is the last that will be kept."""
        if not text:
            return False
        if self._output_bytes >= MAX_OUTPUT_BYTES:
            self._unkept_bytes += len(text)
            self._unkept_tail = (self._unkept_tail + text)[-_LAST_OUTPUT_BYTES:]
            return False
        self.record(Output(self.now(), source, text))
        self._output_bytes += len(text)
        return self._output_bytes >= MAX_OUTPUT_BYTES

    @property
    def printed_bytes(self) -> int:
        return self._output_bytes + self._unkept_bytes

    def last_output(self, source: str) -> None:
        """A job has ended. Its last lines are kept even if there was no more room for output."""
        if self._unkept_tail:
            left_out = f"[{self._unkept_bytes - len(self._unkept_tail):,} bytes left out]\n"
            self.record(Output(self.now(), source, left_out + self._unkept_tail))
        self._unkept_bytes, self._unkept_tail = 0, ""

    def notice(
        self,
        kind: str,
        message: str,
        reason: str | None = None,
        worker: int | None = None,
        freed: Freed | None = None,
        code: str | None = None,
    ) -> None:
        freed = freed or Freed(None)
        gpu_bytes = freed.gpu_bytes
        if freed_bytes := (freed.host_bytes or 0) + (gpu_bytes or 0) or None:
            on_gpu = f", {format_size(gpu_bytes)} of it on {freed.gpu}" if gpu_bytes else ""
            message += f" Freed {format_size(freed_bytes)}{on_gpu}."
        self.record(
            Notice(self.now(), kind, message, reason, worker, freed_bytes, None, gpu_bytes, code)
        )

    def learn_secrets_of(self, pid: int) -> None:
        self.secrets.learn(read_arguments(pid), read_variables(pid))
