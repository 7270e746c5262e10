"""A copy of what a wrapped job prints: read for tuners' lines, and its tail kept."""

from collections.abc import Callable

from gpumon.backend.capture import PipeReader
from gpumon.backend.context import RunContext
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.reader import TunerLogParser


class JobStream(PipeReader):
    def __init__(
        self, descriptor: int, context: RunContext, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        super().__init__(descriptor, context.step_soon, self._parse)
        self._parser, self._on_entries = TunerLogParser(), on_entries

    def finish(self) -> None:
        """For when the job has ended. The pipe stays open, for the job's next start."""
        self.drain()
        self._parse(b"")

    def _parse(self, data: bytes) -> None:
        self._on_entries(self._parser.feed(data) if data else self._parser.close())
