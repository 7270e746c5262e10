"""``heartbeat``: how a backend is known to be alive where its lock cannot be seen.

On a shared file system ``flock`` may be local to each node, or missing. A backend therefore
rewrites this file for as long as it lives, and removes it at its end.
"""

import contextlib
import functools
import os
import socket
import time
from pathlib import Path

import msgspec

from gpumon.protocol.values import Value

FILE = "heartbeat"
EVERY_S = 2.0
SILENCE_S = 60.0
"""A backend that has been silent for this long is taken for dead."""
_MOST_SKEW_S = 900.0
_WATCH_S = 2.5 * EVERY_S
_WIDTH = 8192


class Heartbeat(Value, frozen=True):
    token: str
    """Of one backend."""
    machine: str
    path: str
    inode: int
    is_locked: bool
    unix_s: float

    @property
    def host(self) -> str:
        return self.machine.partition(" ")[0]

    @property
    def is_here(self) -> bool:
        return self.machine == _machine()

    @property
    def is_local(self) -> bool:
        """Whether the lock tells all."""
        return self.is_locked and self.is_here


_seen: dict[tuple[str, str], tuple[Heartbeat, float, bool]] = {}
"""Each backend's last beat, when this process first saw it, and whether it saw another before."""


@functools.cache
def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = ""
    return f"{socket.gethostname()} {boot}"


def _read(run: Path) -> tuple[Heartbeat, os.stat_result] | None:
    for _ in range(3):  # it is rewritten in place, since NFS clients cache names but not contents
        try:
            with (run / FILE).open("rb") as file:
                return msgspec.json.decode(file.read(_WIDTH), type=Heartbeat), os.fstat(
                    file.fileno()
                )
        except OSError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            time.sleep(0.01)
    return None


def read(run: Path) -> Heartbeat | None:
    """The last beat in this very folder. One that was copied here is not its own."""
    if (found := _read(run)) is None:
        return None
    (beat, status), path = found, os.path.realpath(run)
    if beat.path != path and beat.inode != status.st_ino:  # mounts differ in one or the other
        return None
    was, since_s, _ = _seen.get((beat.token, beat.path), (None, 0.0, False))
    if was != beat:
        now_s = time.monotonic()
        _seen[beat.token, beat.path] = beat, now_s, bool(was) and now_s - since_s < SILENCE_S
    return beat


def is_beating(run: Path) -> bool:
    """Whether a backend lives whose lock could be hidden from here. No clock is trusted alone."""
    if (beat := read(run)) is None or beat.is_local:
        return False
    _, since_s, has_changed = _seen[beat.token, beat.path]
    if time.monotonic() - since_s >= SILENCE_S:
        return False
    if has_changed or (age_s := _age_s(run, beat)) < SILENCE_S:
        return True
    while age_s < _MOST_SKEW_S and time.monotonic() - since_s < _WATCH_S:
        time.sleep(0.1)
        if (now := read(run)) != beat:
            return now is not None
    return False


def _age_s(run: Path, beat: Heartbeat) -> float:
    """The least that any pair of clocks makes it: the writer's, this machine's, the server's."""
    age_s = time.time() - beat.unix_s
    with contextlib.suppress(OSError):
        written_s = (run / FILE).stat().st_mtime
        age_s = min(age_s, time.time() - written_s)
        if age_s >= SILENCE_S:
            os.utime(run / "lock")
            age_s = min(age_s, (run / "lock").stat().st_mtime - written_s)
    return age_s


def _write(descriptor: int, run: Path, beat: Heartbeat) -> None:
    path = os.fsencode(os.path.realpath(run)).decode(errors="replace")  # it may have been moved
    content = msgspec.json.encode(msgspec.structs.replace(beat, path=path, unix_s=time.time()))
    os.write(descriptor, content.ljust(os.fstat(descriptor).st_size))  # over all of the last


def claim(run: Path, is_locked: bool) -> bool:
    """Write the first beat. False if a backend elsewhere lives, or claims it at the same time."""
    try:
        descriptor, is_contested = (
            os.open(run / FILE, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600),
            False,
        )
    except FileExistsError:
        if is_beating(run):
            return False
        last = read(run)
        descriptor = os.open(run / FILE, os.O_RDWR | os.O_CREAT, 0o600)
        is_contested = not (last and last.is_local)
    try:
        inode = os.fstat(descriptor).st_ino
        beat = Heartbeat(os.urandom(8).hex(), _machine(), "", inode, is_locked, 0)
        _write(descriptor, run, beat)
    finally:
        os.close(descriptor)
    if is_contested:
        time.sleep(0.3)
    return (last := read(run)) is not None and last.token == beat.token


def renew(run: Path, beat: Heartbeat) -> bool:
    """False if another backend has taken the folder over."""
    if (found := _read(run)) and found[0].token != beat.token:
        return False
    with contextlib.suppress(OSError):
        descriptor = os.open(run / FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _write(descriptor, run, beat)
        finally:
            os.close(descriptor)  # which is when NFS sends it
    return True


def release(run: Path, beat: Heartbeat | None) -> None:
    """Another backend's beat is left."""
    if (found := _read(run)) is None or (beat and found[0].token == beat.token):
        with contextlib.suppress(OSError):
            (run / FILE).unlink()
