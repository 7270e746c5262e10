"""Hosts' names, and the ``hosts`` file, which says what runs gpumon on each."""

import contextlib
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

import platformdirs

from gpumon.errors import InputError, explaining
from gpumon.runlog.files import write_whole
from gpumon.runlog.home import home

DEFAULT_COMMAND = "gpumon"
_HOST = re.compile(r"(\w[\w.@+-]*@)?(?:(\w[\w.+-]*)|\[([0-9a-fA-F:.]+(?:%\w+)?)\])", re.ASCII)
_MAX_NAME = 255
_CONFIGURED = re.compile(r"^[ \t]*host[ \t=]+([^#\n]*)", re.IGNORECASE | re.MULTILINE)


def destination(host: str) -> str:
    """As ssh takes it. ssh hands the name to a ProxyCommand's shell, so few characters pass."""
    match = _HOST.fullmatch(host) if len(host) <= _MAX_NAME else None
    if match is None:
        raise InputError(
            f"{host[:80]!r} is not a host. Write NAME, USER@NAME or [IPv6], "
            "and put a port or any other option in ~/.ssh/config."
        )
    return (match[1] or "") + (match[2] or match[3])


def hosts_file() -> Path:
    is_chosen = os.environ.get("GPUMON_HOME")
    return (home() if is_chosen else platformdirs.user_config_path("gpumon", False)) / "hosts"


def _lines() -> list[str]:
    try:
        return hosts_file().read_text("utf-8-sig").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"Cannot read {hosts_file()}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{hosts_file()} is not UTF-8.") from None


def _entries() -> list[tuple[str, str]]:
    words = (line.strip().split(None, 1) for line in _lines())
    return [
        (each[0].removesuffix(":"), each[1] if each[1:] else DEFAULT_COMMAND)
        for each in words
        if each and not each[0].startswith("#")
    ]


def command_for(host: str) -> str:
    """From the first line whose pattern matches the host, with or without its user."""
    names = (host, host.rpartition("@")[2])
    for pattern, command in _entries():
        if pattern in names or any(fnmatchcase(name, pattern) for name in names):
            return command
    return DEFAULT_COMMAND


def remember(host: str, command: str) -> None:
    """Give a host a line of its own, ahead of any pattern. Other lines stay as they are."""
    if command == command_for(host):
        return
    others = [line for line in _lines() if line.split()[:1] not in ([host], [f"{host}:"])]
    path = hosts_file().resolve()
    with explaining(f"write {path}"):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lines = [f"{host} {' '.join(command.splitlines())}", *others]
        write_whole(path, "".join(f"{line}\n" for line in lines).encode())


def known_hosts() -> list[str]:
    """To choose from: those that the ``hosts`` file and ~/.ssh/config name outright."""
    names = []
    with contextlib.suppress(InputError):
        names += [pattern for pattern, _ in _entries()]
    with contextlib.suppress(OSError, RuntimeError):
        config = (Path.home() / ".ssh" / "config").read_text(errors="replace")
        names += " ".join(_CONFIGURED.findall(config)).split()
    return [name for name in dict.fromkeys(names) if _HOST.fullmatch(name)]
