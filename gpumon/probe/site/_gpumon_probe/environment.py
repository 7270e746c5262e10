"""Tells gpumon of the variables that may be secrets, so that it can hide them in what it stores.

It could not see those that the job sets itself, or those of a process that is soon gone.
"""

from __future__ import annotations

import os

from . import channel

_HINTS = b"TOKEN SECRET PASS PWD CRED HOOK KEY PAT AUTH COOKIE SIG LOGIN".split()
_SHORTEST, _LONGEST = 6, 1 << 17
_LINE = b'{"type":"variable","entry_hex":"%b"}\n'  # importing json would slow every Python's start
_told: dict[bytes, bytes] = {}


def watch() -> None:
    original = os.putenv

    def putenv(name: str | bytes, value: str | bytes, /) -> None:
        original(name, value)
        _tell({os.fsencode(name): os.fsencode(value)})

    putenv.__module__, putenv.__qualname__ = "os", "putenv"  # so that it can still be pickled
    putenv.__doc__ = original.__doc__
    os.putenv = putenv  # type: ignore[assignment]  # os.environ calls it by this name
    _tell(vars(os.environ)["_data"])


def _may_be_secret(name: bytes, value: bytes) -> bool:
    """Loosely, since gpumon decides. An address or JSON may have a password in it."""
    if not _SHORTEST <= len(value) <= _LONGEST or name in (b"PWD", b"OLDPWD"):
        return False
    words = name.upper().replace(b"PATH", b"")
    return any(map(words.count, _HINTS)) or b"://" in value or b'":' in value


def _tell(variables: dict[bytes, bytes]) -> None:
    new = [each for each in variables.items() if _may_be_secret(*each)]
    new = [(name, value) for name, value in new if _told.get(name) != value]
    if new and channel.is_own_users():
        _told.update(new)
        channel.send_lines(b"".join(_LINE % b"=".join(each).hex().encode() for each in new))
