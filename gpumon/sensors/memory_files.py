"""Opening other processes' memory, to read their stacks.

Where Yama is on, as in Ubuntu, only an ancestor may. A wrapped job's is its supervisor, which then
hands the descriptors to the backend.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from gpumon.sensors.processes import read_process

Targets = list[tuple[int, int]]
"""The PID and the start time of each."""
Opened = Iterator[tuple[int, int]]
"""The PID and a descriptor of each that could be opened. Taking the next one may block."""

_PATIENCE_S = 5.0
_MAX_DESCRIPTORS = 253


def open_each(targets: Targets) -> Opened:
    for pid, start_ticks in targets:
        try:
            descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except OSError:
            continue
        if (now := read_process(pid)) and now.start_ticks == start_ticks:
            yield pid, descriptor
        else:
            os.close(descriptor)


def hand_over(targets: Targets, address: str) -> None:
    opened = dict(open_each(targets))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.connect(address)
        socket.send_fds(link, [" ".join(map(str, opened)).encode()], list(opened.values()))
    for descriptor in opened.values():
        os.close(descriptor)


def await_handover(address: Path) -> Opened:
    """It listens from now on, and waits only when the first is taken."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def receive() -> Opened:
        with link:
            link.settimeout(_PATIENCE_S)
            pids, descriptors, _, _ = socket.recv_fds(link, 4096, _MAX_DESCRIPTORS)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        yield from zip(map(int, pids.split()), descriptors, strict=False)

    with contextlib.suppress(OSError):  # then nothing comes
        address.unlink(missing_ok=True)
        link.bind(str(address))
    return receive()
