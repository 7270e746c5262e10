"""What a worker prints. It is always read, so the worker never blocks, but only so much is kept."""

import asyncio
import os
from collections.abc import Callable

from gpumon.units import printable

_LAST_LINES = 20
_KEPT_BYTES = 4096
_MAX_DRAIN_BYTES = 1 << 20


class PipeReader:
    """``on_news`` is told when there is something to take. ``on_data`` sees all, then ``b""``."""

    def __init__(
        self,
        descriptor: int,
        on_news: Callable[[], None],
        on_data: Callable[[bytes], None] = lambda _: None,
        keep_start: bool = False,
    ) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor
        self._on_news, self._on_data, self._keep_start = on_news, on_data, keep_start
        self._tail = b""
        self.unreported = b""
        self._dropped_bytes = 0
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def drain(self) -> None:
        for _ in range(_MAX_DRAIN_BYTES >> 16):
            if not self._read():
                break

    def tail(self) -> str:
        """The last lines since ``forget``."""
        return printable(self._tail.decode(errors="replace")).strip()

    def last_lines(self) -> str | None:
        self.drain()
        return "\n".join(self.tail().splitlines()[-_LAST_LINES:]) or None

    def forget(self) -> None:
        self.drain()
        self._tail = b""

    def take(self) -> str:
        """What has not been taken yet. The start of a flood is replaced by its size."""
        text = printable(self.unreported.decode(errors="replace"))
        if self._dropped_bytes:
            text = f"[{self._dropped_bytes:,} bytes left out]\n{text}"
        self.unreported, self._dropped_bytes = b"", 0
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
        self._on_data(data)
        if not data:
            self.close()
            return False
        if not self.unreported:
            self._on_news()
        tail, unreported = self._tail + data, self.unreported + data
        self._tail = tail[: 2 * _KEPT_BYTES] if self._keep_start else tail[-_KEPT_BYTES:]
        self._dropped_bytes += max(0, len(unreported) - _KEPT_BYTES)
        self.unreported = unreported[-_KEPT_BYTES:]
        return True
