"""Keeping secrets out of a run folder, which people copy and send."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gpumon import redact
from gpumon.protocol import events
from gpumon.protocol.events import Event
from gpumon.protocol.records import Request
from gpumon.protocol.values import Value

_FOLDER = "alerts"
_MAX_DEPTH = 32
_REFERENCE = re.compile(r"\(private: ([0-9a-f]{16})\)")

_Part = TypeVar("_Part", bound=Value)


def _with_hidden(part: _Part, hide: Callable[[str], str], *names: str) -> _Part:
    changes = {name: hide(text) for name in names if (text := getattr(part, name))}
    is_same = all(text == getattr(part, name) for name, text in changes.items())
    return part if is_same else replace(part, **changes)


def _hidden_within(value: Any, hide: Callable[[str], str], name: str = "", depth: int = 0) -> Any:
    """Whatever is nested too deep to be searched is left out."""
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return {key: _hidden_within(each, hide, key, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_hidden_within(each, hide, name, depth + 1) for each in value]
    if isinstance(value, str):
        return redact.HIDDEN if redact.is_named(name, value) else hide(value)
    return value


def without_secrets(event: Event, hide: Callable[[str], str]) -> Event:
    """The same object, if none of its free text has any."""
    match event:
        case events.TrialStarted() | events.Sample():  # most events, so they leave first
            return event
        case events.Trial(outcome=outcome) if outcome.error or outcome.stack or outcome.stderr:
            outcome = _with_hidden(event.outcome, hide, "error", "stack", "stderr")
            return event if outcome is event.outcome else replace(event, outcome=outcome)
        case events.Output():
            return _with_hidden(event, hide, "text")
        case events.Notice():
            return _with_hidden(event, hide, "message", "reason")
        case events.StateChanged():
            return _with_hidden(event, hide, "reason")
        case events.Found():
            evidence, facts = _hidden_within([event.evidence, event.facts], hide)
            if (evidence, facts) != (event.evidence, event.facts):
                event = replace(event, evidence=evidence, facts=facts)
            return _with_hidden(event, hide, "message", "advice", "part")
        case events.Retimed():
            finalists = [_with_hidden(each, hide, "error") for each in event.finalists]
            return event if finalists == event.finalists else replace(event, finalists=finalists)
        case events.LaterEvent():  # nothing is known of it, so any of its texts may hold a secret
            fields = _hidden_within(event.fields, hide)
            return event if fields == event.fields else replace(event, fields=fields)
    return event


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
