"""The copy of what a wrapped job prints, which is kept in part and read whole for tuners' lines."""

from collections.abc import Callable

from gpumon.backend.context import RunContext
from gpumon.backend.streams import PipeReader
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.units import format_size

_HEADER_BYTES = 8
_CONTROLS = bytes(code for code in range(32) if code not in b"\a\b\t\n\r\x1b")
_SAMPLE_BYTES = 256


def _is_binary(data: bytes) -> bool:
    """Looking for lines in a stream of data would slow the job that writes it."""
    ends = (data[:_SAMPLE_BYTES], data[-_SAMPLE_BYTES:]) if len(data) > 16 * _SAMPLE_BYTES else ()
    return bool(ends) and all(len(end.translate(None, _CONTROLS)) < 0.96 * len(end) for end in ends)


class JobOutput(PipeReader):
    """Each message from the relay begins with a count of the bytes that it had to leave out."""

    def __init__(
        self, descriptor: int, context: RunContext, on_entries: Callable[[list[Entry]], None]
    ) -> None:
        super().__init__(descriptor, context.step_soon, secrets=context.recorder.secrets)
        self._parser, self._on_entries = TunerLogParser(), on_entries
        self._recorder, self._unread_bytes = context.recorder, 0
        """Those that came too fast to be read at all."""

    def finish(self) -> None:
        """For when the job has ended. The socket stays open, for the job's next start."""
        self.drain()
        self._on_entries(self._parser.close())
        self.is_whole = True
        if self._unread_bytes:
            message = f"{format_size(self._unread_bytes)} of output came too fast to be read."
            self._recorder.notice("dropped", f"{message} Any steps or timings in it are missing.")
            self._unread_bytes = 0

    def _take_in(self, message: bytes) -> None:
        data = message[_HEADER_BYTES:]
        if gap_bytes := int.from_bytes(message[:_HEADER_BYTES], "big"):
            self._on_entries(self._parser.close())
            self._unread_bytes += gap_bytes
            self._leave_out(gap_bytes)
        is_text = bool(message) and not _is_binary(data)
        self._on_entries(self._parser.feed(data) if is_text else self._parser.close())
        super()._take_in(data)
