"""What a worker prints. It is always read, so the worker never blocks, but only so much is kept."""

import asyncio
import os
from collections.abc import Callable

from gpumon.units import printable

MAX_OUTPUT_BYTES = 16 << 20
"""For a whole run."""
_KEPT_BYTES = 4096
_MAX_DRAIN_BYTES = 1 << 20


class PipeReader:
    """``on_output`` sees all that comes, and then ``b""`` at the end."""

    def __init__(
        self, descriptor: int, on_output: Callable[[bytes], None], keep_start: bool = False
    ) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor
        self._on_output, self._keep_start = on_output, keep_start
        self._tail = b""
        self._unreported = b""
        self._dropped_bytes = 0
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def drain(self) -> None:
        for _ in range(_MAX_DRAIN_BYTES >> 16):
            if not self._read():
                break

    def tail(self) -> str:
        """The last lines since ``forget``."""
        return printable(self._tail.decode(errors="replace")).strip()

    def forget(self) -> None:
        self.drain()
        self._tail = b""

    def take(self) -> str:
        """What has not been taken yet. The start of a flood is replaced by its size."""
        text = printable(self._unreported.decode(errors="replace"))
        if self._dropped_bytes:
            text = f"[{self._dropped_bytes:,} bytes left out]\n{text}"
        self._unreported, self._dropped_bytes = b"", 0
        return text

    def close(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return False
        self._on_output(data)
        if not data:
            self.close()
            return False
        tail, unreported = self._tail + data, self._unreported + data
        self._tail = tail[: 2 * _KEPT_BYTES] if self._keep_start else tail[-_KEPT_BYTES:]
        self._dropped_bytes += max(0, len(unreported) - _KEPT_BYTES)
        self._unreported = unreported[-_KEPT_BYTES:]
        return True


Capture = PipeReader
