"""A copy of what a wrapped job prints: read for tuners' lines, and its tail kept."""

from collections.abc import Callable

from gpumon.backend.capture import MAX_OUTPUT_BYTES, Capture
from gpumon.backend.recorder import Recorder
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.protocol.events import Output

_LAST_LINES = 20


class JobOutput:
    def __init__(
        self,
        descriptors: list[int],
        on_entries: Callable[[list[Entry]], None],
        on_output: Callable[[], None],
    ) -> None:
        self.is_waiting = False
        """There is output that has not been recorded."""
        self._recorded_bytes = 0
        self._on_entries, self._on_output = on_entries, on_output
        self._parsers = [TunerLogParser() for _ in descriptors]
        self._captures = list(map(self._capture, descriptors, self._parsers))

    def drain(self) -> None:
        """For when the job has ended. Its pipes stay open, for the job's next start."""
        for capture, parser in zip(self._captures, self._parsers, strict=True):
            capture.drain()
            self._on_entries(parser.close())

    def tail(self) -> str | None:
        return "\n".join(self._captures[-1].tail().splitlines()[-_LAST_LINES:]) or None

    def record(self, recorder: Recorder, source: str) -> None:
        text, self.is_waiting = "".join(capture.take() for capture in self._captures), False
        if text and self._recorded_bytes < MAX_OUTPUT_BYTES:
            self._recorded_bytes += len(text)
            recorder.record(Output(recorder.now(), source, text))

    def _capture(self, descriptor: int, parser: TunerLogParser) -> Capture:
        def on_data(data: bytes) -> None:
            self._on_entries(parser.feed(data) if data else parser.close())
            if not self.is_waiting:
                self.is_waiting = True
                self._on_output()

        return Capture(descriptor, on_data)
