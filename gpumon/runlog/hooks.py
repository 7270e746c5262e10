"""A run's ``--on-alert`` and ``--on-end``. They are kept in gpumon's home, outside the run.

A webhook's very address can be its password, and people copy and send run folders.
"""

import contextlib
import os
import re
from pathlib import Path

from msgspec.structs import replace

from gpumon.errors import InputError
from gpumon.protocol.records import Request

_FIELDS = ("on_alert", "on_end")
_FOLDER = "alerts"
_REFERENCE = re.compile(r"\(private: ([0-9a-f]{16})\)")


def _file(text: str | None, home: Path) -> Path | None:
    reference = _REFERENCE.fullmatch(text or "")
    return home / _FOLDER / reference[1] if reference else None


def _commands(request: Request) -> dict[str, str]:
    """Those that it has itself, and no mere reference to."""
    texts = {name: getattr(request, name) for name in _FIELDS}
    return {name: text for name, text in texts.items() if text and not _REFERENCE.fullmatch(text)}


def has_commands(request: Request) -> bool:
    return bool(_commands(request))


def without_hooks(request: Request) -> Request:
    return replace(request, **dict.fromkeys(_FIELDS))


def set_aside(request: Request, home: Path) -> Request:
    for name, command in _commands(request).items():
        path = home / _FOLDER / os.urandom(8).hex()
        with contextlib.suppress(OSError):  # with a read-only home, it stays in the private folder
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(
                os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.write(command.encode())
            request = replace(request, **{name: f"(private: {path.name})"})
    return request


def restored(request: Request, home: Path) -> Request:
    """With the commands themselves. Raises ``InputError`` if they are in another home."""
    for name in _FIELDS:
        if path := _file(getattr(request, name), home):
            try:
                request = replace(request, **{name: path.read_text(encoding="utf-8")})
            except (OSError, ValueError):
                message = f"This run's alert command is off: {path} cannot be read."
                raise InputError(message) from None
    return request


def forget(request: Request, home: Path, unless_in: Request | None = None) -> None:
    for name in _FIELDS:
        text = getattr(request, name)
        if (path := _file(text, home)) and text != getattr(unless_in, name, None):
            path.unlink(missing_ok=True)
