"""The socket that the probes in a job's processes connect to."""

import asyncio
import functools
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpumon.backend.job.messages import FromProbe, ProbeHello, decode_from_probe
from gpumon.backend.sampling.allocators import ChosenGpu
from gpumon.backend.streams import LineSocket, accept_own

_MAX_LINE_BYTES = 1 << 20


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
        self._on_message = on_message
        self._links: dict[Probe, LineSocket] = {}
        self._listen(socket.socket(fileno=descriptor))

    def listen_again(self, path: Path) -> None:
        """The socket's file has been deleted."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        self._accept()
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        self._listen(listener)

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
            link.drain()

    def _listen(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept)

    def _accept(self) -> None:
        for descriptor, pid in accept_own(self._listener):
            probe = Probe(pid)
            on_line = functools.partial(self._on_line, probe)
            self._links[probe] = LineSocket(descriptor, on_line, line_limit_bytes=_MAX_LINE_BYTES)

    def _on_line(self, probe: Probe, line: bytes) -> None:
        if message := decode_from_probe(line):
            # gVisor gives the PID of whoever asks for the peer's.
            if isinstance(message, ProbeHello) and probe.pid == os.getpid():
                probe.pid = message.pid or probe.pid
            self._on_message(probe, message)
