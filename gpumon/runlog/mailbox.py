"""``commands/``: how a command reaches a backend on another host, through the run's folder."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from gpumon.protocol.commands import Command, Follow, Reply, decode_from_backend, decode_from_viewer
from gpumon.protocol.events import encode
from gpumon.runlog.files import write_whole

FOLDER = "commands"
_MAX_BYTES = 1 << 16


def _names(box: Path) -> list[str]:
    """NFS remembers for a while that a file is missing, but lists a folder afresh."""
    try:
        return sorted(os.listdir(box))  # noqa: PTH208
    except OSError:
        return []


def open_box(run: Path) -> None:
    """What was left for an earlier backend is not for this one."""
    shutil.rmtree(run / FOLDER, ignore_errors=True)
    with contextlib.suppress(OSError):
        (run / FOLDER).mkdir(mode=0o700)


def close_box(run: Path) -> None:
    with contextlib.suppress(OSError):  # a reply may still be waiting for its sender
        (run / FOLDER).rmdir()


def answer(run: Path, obey: Callable[[Command], Reply]) -> None:
    """Carry out this user's waiting commands, each once."""
    for name in _names(run / FOLDER):
        if not name.endswith(".command"):
            continue
        path = run / FOLDER / name
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:  # noqa: PTH123
                is_ours = os.fstat(file.fileno()).st_uid == (run / FOLDER).stat().st_uid
                command = decode_from_viewer(file.read(_MAX_BYTES) or b"")
            path.unlink()  # fails if its sender has withdrawn it
        except OSError:
            continue
        if not is_ours:
            reply = Reply(False, "A run is controlled by its own user.")
        elif command is None or isinstance(command, Follow):
            reply = Reply(False, "The run's backend does not know this command.")
        else:
            reply = obey(command)
        with contextlib.suppress(OSError):
            write_whole(path.with_suffix(".reply"), encode(reply))


def ask(run: Path, command: Command, patience_s: float) -> Reply | None:
    """None if there is no answer. The command is then withdrawn, so that it never comes late."""
    path = run / FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}.command"
    reply, deadline_s = path.with_suffix(".reply"), time.monotonic() + patience_s
    try:
        write_whole(path, encode(command))
        while reply.name not in (names := _names(path.parent)):
            if time.monotonic() > deadline_s:
                if path.name not in names or not patience_s:
                    return None
                with contextlib.suppress(FileNotFoundError):
                    path.unlink()
                    return None
                deadline_s, patience_s = deadline_s + 2, 0  # it was taken just now
            time.sleep(0.1)
        message = decode_from_backend(reply.read_bytes())
        reply.unlink()
    except OSError:
        return None
    return message if isinstance(message, Reply) else None
