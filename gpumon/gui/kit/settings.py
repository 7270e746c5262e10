"""What the window remembers. It is kept beside the runs, so $GPUMON_HOME moves it too."""

import contextlib

import msgspec
from PySide6.QtCore import QByteArray, QSettings

from gpumon.runlog.home import home

_MAX_RECENT = 10


def _store() -> QSettings:
    return QSettings(str(home() / "window.ini"), QSettings.Format.IniFormat)


def remember(key: str, value: str | QByteArray) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs the memory
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
    _store().setValue(key, value)


def text(key: str) -> str:
    value = _store().value(key)
    return value if isinstance(value, str) else ""


def layout(key: str) -> QByteArray:
    value = _store().value(key)
    return value if isinstance(value, QByteArray) else QByteArray()


def recent() -> list[list[str]]:
    """Newest first. Each is the names that were read as one run."""
    try:
        return [*filter(None, msgspec.json.decode(text("recent"), type=list[list[str]]))]
    except (msgspec.DecodeError, UnicodeError):
        return []


def set_recent(entries: list[list[str]]) -> None:
    with contextlib.suppress(UnicodeError):  # a file's name that is not UTF-8
        remember("recent", msgspec.json.encode(entries[:_MAX_RECENT]).decode())


def add_recent(names: list[str]) -> None:
    set_recent([names, *(each for each in recent() if each != names)])
