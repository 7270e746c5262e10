"""Writing a table to a file. The file appears whole or not at all."""

import contextlib
import csv
import json
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from gpumon.errors import InputError
from gpumon.formats.tables import TABLES, Row
from gpumon.runlog.source import Source

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        value = value.replace("\0", "")
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value  # stays text in Excel
    return value


def _write_csv(file: TextIO, columns: list[str], rows: Iterable[Row]) -> int:
    writer, count = csv.writer(file), 0
    writer.writerow(columns)
    for row in rows:
        writer.writerow(map(_cell, row))
        count += 1
    return count


def _write_json_lines(file: TextIO, columns: list[str], rows: Iterable[Row]) -> int:
    count = 0
    for row in rows:
        file.write(json.dumps(dict(zip(columns, row, strict=True))) + "\n")
        count += 1
    return count


_WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines}


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of ``path`` once it is complete."""
    if path.name == "journal.jsonl" and path.with_name("meta.json").exists():
        raise InputError(f"{path} is a run's own journal. Choose another name.")
    draft = path.parent / f".gpumon-{secrets.token_hex(4)}.part"
    try:
        with draft.open("x", encoding="utf-8", newline="") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with _replacing(path) as file:
        file.write(text)


def export(source: Source, table: str, path: Path) -> int:
    """Write one table of a run, and return how many rows it has."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise InputError(f"Cannot tell the format of {path}. End its name with .csv or .jsonl.")
    with _replacing(path) as file:
        return write(file, TABLES[table].columns, TABLES[table].rows(source.events()))
