"""Cutting a byte stream into lines."""

MAX_LINE_BYTES = 16 << 20


class LineSplitter:
    """Cuts a byte stream into lines. A line over the limit is never held, but replaced."""

    OVERLONG = b"(overlong)"

    def __init__(self, limit_bytes: int = MAX_LINE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._partial = bytearray()
        self._overlong = False

    @property
    def partial(self) -> bytes:
        """What has come since the last newline."""
        return bytes(self._partial)

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = self.OVERLONG if self._overlong else bytes(self._partial) + lines[0]
            self._partial.clear()
            self._overlong = False
        self._partial += rest
        if len(self._partial) > self._limit_bytes:
            self._partial.clear()
            self._overlong = True
        return [line if len(line) <= self._limit_bytes else self.OVERLONG for line in lines]
