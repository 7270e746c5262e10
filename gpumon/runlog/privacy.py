"""Keeping secrets out of a run folder, which people copy and send."""

import copy
import dataclasses
import functools
import operator
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import fields, replace

from gpumon import redact
from gpumon.protocol import events

_MAX_DEPTH = 32
_TEXTS = frozenset(
    {"text", "message", "reason", "advice", "part", "problem", "note", "title", "name", "command"}
    | {"error", "stack", "stderr", "provenance", "evidence", "facts", "fields", "later"}
    | {"shape", "config", "values", "arguments", "as_python", "value_counts", "file", "function"}
)
"""The fields, of any record, that may hold what a user or a job wrote. Others name things."""
_NAMED_BY_USER = frozenset({"shape", "config", "value_counts"})
"""Elsewhere keys are gpumon's own words, which must stay even if a password is one of them."""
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
    if isinstance(value, dict) and not _NAMED_BY_USER.isdisjoint(keys):
        value = _with_keys_hidden(value, hide)
    if _PLAIN.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
        return value
    if isinstance(value, list):
        return _unless_same(value, [in_values(each, hide, (*keys, "")) for each in value])
    hidden = {key: in_values(each, hide, (*keys, str(key))) for key, each in value.items()}
    return _unless_same(value, hidden)


def _with_keys_hidden(value: dict[Any, Any], hide: _Hide) -> dict[Any, Any]:
    hidden: dict[Any, Any] = {}
    for key, each in value.items():
        name = hide(key) if isinstance(key, str) else key
        while name != key and (name in hidden or name in value):  # two secrets stay two items
            name += "*"
        hidden[name] = each
    return value if hidden.keys() == value.keys() else hidden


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
        kernel = getattr(value, "kernel", None)  # a function's name stays: results are kept by it
        if isinstance(kernel, str) and not kernel.isidentifier() and hide(kernel) != kernel:
            changes["kernel"] = hide(kernel)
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
            keys = (name,) if name in _NAMED_BY_USER else ()
            after = in_values(before, hide, keys) if name in _TEXTS else _in_record(before, hide)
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
