"""A record as a row of a table, so that a field is defined in its record and nowhere else.

Each field is a column of the same name, and so is each field of a nested record. A nested record
that may be absent also has a flag, such as ``has_resources``.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from gpumon.protocol.values import Value

_KINDS: dict[type, type] = {
    inspect.BoolType: bool,
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.StrType: str,
    inspect.LiteralType: str,
    inspect.DictType: dict,
}
JSON_KINDS = (dict, object)

_Record = TypeVar("_Record", bound=Value)


@dataclass(frozen=True)
class RecordField:
    kind: Any
    """bool, int, float, str, a record's class, or one of ``JSON_KINDS``, which are held as text."""
    may_be_none: bool
    default: Any = None
    beside: tuple[str, ...] = ()
    """Inside a record that may be absent, these are the names of that record's columns."""

    @property
    def is_required(self) -> bool:
        return self.default is None and not self.may_be_none and not self.beside


def _described(field: msgspec.structs.FieldInfo) -> RecordField:
    whole = inspect.type_info(field.type)
    options = whole.types if isinstance(whole, inspect.UnionType) else (whole,)
    first, *others = (each for each in options if not isinstance(each, inspect.NoneType))
    kind = first.cls if isinstance(first, inspect.StructType) else _KINDS.get(type(first), object)
    default = field.default_factory() if callable(field.default_factory) else field.default
    may_be_none = inspect.NoneType() in options
    return RecordField(object if others else kind, may_be_none, None if field.required else default)


@functools.cache
def _fields_of(record: type[Value]) -> list[tuple[str, RecordField, dict[str, RecordField]]]:
    """Each field's name, the field, and its columns if it is a nested record."""
    fields = []
    for each in msgspec.structs.fields(record):
        field = _described(each)
        inner = columns_of(field.kind) if issubclass(field.kind, Value) else {}
        if inner and field.may_be_none:
            inner = {f"has_{each.name}": RecordField(bool, may_be_none=True), **inner}
            inner = {name: replace(c, beside=c.beside or tuple(inner)) for name, c in inner.items()}
        fields.append((each.name, field, inner))
    return fields


def columns_of(record: type[Value]) -> dict[str, RecordField]:
    columns: dict[str, RecordField] = {}
    for name, field, inner in _fields_of(record):
        added = inner or {name: field}
        if taken := columns.keys() & added.keys():
            raise TypeError(f"{record.__name__} has two fields named {min(taken)}. Rename one.")
        columns |= added
    return columns


def values_by_column(record: type[Value], records: Sequence[Any]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for name, field, inner in _fields_of(record):
        values = [getattr(each, name, None) for each in records]
        if inner and field.may_be_none:
            columns[f"has_{name}"] = [each is not None for each in values]
        if field.kind in JSON_KINDS:
            values = [None if each is None else msgspec.json.encode(each) for each in values]
        columns |= values_by_column(field.kind, values) if inner else {name: values}
    return columns


def record_of(record: type[_Record], row: Mapping[str, Any]) -> _Record:
    """Raises msgspec.ValidationError if the record cannot hold the row."""
    return msgspec.convert(_nested(record, row), record)


def _nested(record: type[Value], row: Mapping[str, Any]) -> dict[str, Any]:
    """A field takes its default if the row lacks it, or has a null that the field cannot hold."""
    values: dict[str, Any] = {}
    for name, field, inner in _fields_of(record):
        if not inner:
            if (value := row.get(name, field.default)) is not None or field.may_be_none:
                values[name] = value
        elif not field.may_be_none or _is_present(name, inner, row):
            values[name] = _nested(field.kind, row)
    return values


def _is_present(name: str, columns: Iterable[str], row: Mapping[str, Any]) -> bool:
    """Exports and older files have no flag for a nested record."""
    flag = row.get(f"has_{name}")
    return any(row.get(each) is not None for each in columns) if flag is None else bool(flag)
