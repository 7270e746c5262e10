"""Keeping secrets out of a run folder, which people copy and send."""

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import re
import secrets
from collections import UserDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import fields, replace

from gpumon import redact
from gpumon.protocol import events
from gpumon.protocol.records import Request

_FOLDER = "alerts"
_MAX_DEPTH = 32
_REFERENCE = re.compile(r"\(private: ([0-9a-f]{16})\)")
_TEXTS = frozenset(
    {"text", "message", "reason", "advice", "part", "problem", "note", "title", "name", "command"}
    | {"error", "stack", "stderr", "provenance", "evidence", "facts", "fields", "later"}
    | {"shape", "config", "values"}
)
"""The fields, of any record, that may hold what a user or a job wrote. Others name things."""
_PLAIN = frozenset({int, float, bool, type(None), events.Sample})

_Hide = Callable[[str], str]
_Hidden = TypeVar("_Hidden")


def without_secrets(value: _Hidden, hide: _Hide) -> _Hidden:
    """An event, a record or a state. What has no secret in it is not copied."""
    hidden: _Hidden = _in_record(value, hide)
    return hidden


def in_values(value: Any, hide: _Hide, keys: tuple[str, ...] = ()) -> Any:
    """A text, or plain dicts and lists. Whatever is nested too deep to be searched is left out."""
    if isinstance(value, str):
        is_secret = keys and redact.is_secret_item([*filter(None, keys)], value)
        return _unless_same(value, redact.HIDDEN if is_secret else hide(value))
    if not isinstance(value, dict | list):
        return _in_record(value, hide)
    if len(keys) > _MAX_DEPTH:
        return None
    if _PLAIN.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
        return value
    if isinstance(value, list):
        return _unless_same(value, [in_values(each, hide, (*keys, "")) for each in value])
    hidden = {key: in_values(each, hide, (*keys, str(key))) for key, each in value.items()}
    return _unless_same(value, hidden)


def _unless_same(before: Any, after: Any) -> Any:
    return before if after == before else after


def _in_record(value: Any, hide: _Hide) -> Any:
    if isinstance(value, str) or type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        items = [_in_record(each, hide) for each in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if isinstance(value, dict | UserDict):
        # A state's keys spell out shapes and configs. Those of a record are single words.
        pairs = [
            (hide(key) if _has_quotes(key) else key, _in_record(each, hide))
            for key, each in value.items()
        ]
        is_same = all(key in value and value[key] is each for key, each in pairs)
        return value if is_same else type(value)(pairs)
    if isinstance(value, Struct):
        changes = _changes(value, _fields_with_text(type(value)), hide)
        if isinstance(value, events.Planned) and value.device == "job":  # its spec is its command
            changes |= {"spec": spec} if (spec := hide(value.spec)) != value.spec else {}
        return replace(value, **changes) if changes else value
    if dataclasses.is_dataclass(value):
        changes = _changes(value, [each.name for each in dataclasses.fields(value)], hide)
        value = copy.copy(value) if changes else value
        for name, after in changes.items():
            object.__setattr__(value, name, after)
    return value


def _changes(record: Any, names: Iterable[str], hide: _Hide) -> dict[str, Any]:
    changes = {}
    for name in names:
        if type(before := getattr(record, name)) not in _PLAIN:
            after = (in_values if name in _TEXTS else _in_record)(before, hide)
            if after is not before:
                changes[name] = after
    return changes


@functools.cache
def _fields_with_text(kind: type[Struct]) -> list[str]:
    """Most of a trial is numbers, and the backend has thousands a second to record."""

    def may_hold_text(hint: Any) -> bool:
        if isinstance(hint, type) and not get_args(hint) and issubclass(hint, Struct):
            return bool(_fields_with_text(hint))
        return hint is Any or any(map(may_hold_text, get_args(hint)))

    return [each.name for each in fields(kind) if each.name in _TEXTS or may_hold_text(each.type)]


def _has_quotes(key: object) -> bool:
    return isinstance(key, str) and ('"' in key or "'" in key)


def alert_file(request: Request, home: Path) -> Path | None:
    reference = _REFERENCE.fullmatch(request.on_alert or "")
    return home / _FOLDER / reference[1] if reference else None


def holds_alert(request: Request) -> bool:
    """Whether it has the command itself, and no mere reference to it."""
    return bool(request.on_alert and not _REFERENCE.fullmatch(request.on_alert))


def set_alert_aside(request: Request, home: Path) -> Request:
    """Move ``--on-alert`` to a file outside the run: a hook's very address can be its password."""
    if not (request.on_alert and holds_alert(request)):
        return request
    path = home / _FOLDER / secrets.token_hex(8)
    with contextlib.suppress(OSError):  # with a read-only home, it stays in the private folder
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(request.on_alert.encode())
        return replace(request, on_alert=f"(private: {path.name})")
    return request
