"""The socket that the probes in a job's processes connect to."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from gpumon.backend.job.messages import FromProbe, ProbeHello, decode_from_probe
from gpumon.backend.line_socket import LineSocket
from gpumon.backend.messages import ChosenGpu

_MAX_LINE_BYTES = 1 << 20
_MAX_DRAIN_READS = 64


@dataclass(eq=False)
class Probe:
    pid: int
    source: str = ""
    gpus: dict[int, ChosenGpu] = field(default_factory=dict)
    allocators: dict[int, dict[str, int | None]] = field(default_factory=dict)
    is_worker: bool = False
    first_rss_bytes: int | None = None
    is_opening: bool = False
    device: str | None = None
    """The name of the one that its latest candidate runs on."""

    def gpu_at(self, ordinal: int) -> ChosenGpu | None:
        return self.gpus.get(ordinal)


class Probes:
    def __init__(self, descriptor: int, on_message: Callable[[Probe, FromProbe], None]) -> None:
        self._listener = socket.socket(fileno=descriptor)
        self._listener.setblocking(False)
        self._on_message = on_message
        self._links: dict[Probe, LineSocket] = {}
        asyncio.get_running_loop().add_reader(descriptor, self._accept)

    @property
    def connected(self) -> list[Probe]:
        return [probe for probe, link in self._links.items() if not link.closed]

    def take_gone(self) -> list[Probe]:
        gone = [probe for probe, link in self._links.items() if link.closed]
        for probe in gone:
            del self._links[probe]
        return gone

    def drain(self) -> None:
        """Take in all that has been said so far."""
        self._accept()
        for link in list(self._links.values()):
            for _ in range(_MAX_DRAIN_READS):
                if not link.receive():
                    break

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, user, _ = struct.unpack("iII", credentials)
            if user != os.geteuid():
                connection.close()
                continue
            probe = Probe(pid)

            def on_line(line: bytes, probe: Probe = probe) -> None:
                if message := decode_from_probe(line):
                    # gVisor gives the PID of whoever asks for the peer's.
                    if isinstance(message, ProbeHello) and probe.pid == os.getpid():
                        probe.pid = message.pid or probe.pid
                    self._on_message(probe, message)

            self._links[probe] = LineSocket(connection, on_line, line_limit_bytes=_MAX_LINE_BYTES)
