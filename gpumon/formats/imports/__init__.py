"""Another tool's file, as a run's events. What it is shows in its content, never in its name."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumon.errors import InputError
from gpumon.formats.imports import exported, exported_rows, helion, memory, nvidia_smi
from gpumon.formats.imports.kernel_tuner import is_kernel_tuner, read_kernel_tuner
from gpumon.formats.imports.reading import Reading
from gpumon.formats.imports.rows import Rows, possible_headers
from gpumon.formats.imports.tuner_log import NoTunerError, read_tuner_log, starts_as_tuner_log
from gpumon.formats.imports.wide_csv import NoHeaderError
from gpumon.formats.text import TextFile, first_bytes
from gpumon.protocol.events import Event, StateChanged
from gpumon.protocol.records import Request

_RECORDERS = (
    (nvidia_smi.is_nvidia_smi, nvidia_smi.read_nvidia_smi),
    (memory.is_psrecord, memory.read_psrecord),
)
_NUMBER_CELL = re.compile(r'(?:^|[,;\t|])[" ]{0,20}[\d.]{1,30}[" ]{0,20}(?:[,;\t|]|$)')
_FEW_LINES = 20
_KNOWN = (
    "It reads logs of Triton, Inductor and tinygrad, the files of nvidia-smi --query-gpu, "
    "psrecord, Helion and Kernel Tuner, its own exports, and a CSV headed like time_s,rss."
)


@dataclass(frozen=True)
class Imported:
    request: Request
    events: Iterable[Event]
    """In order of time, to the ``StateChanged`` that ends the run."""
    warnings: list[str]
    """Complete once the events have been read. Each reads on from ``gpumon: ``."""


def read_log(path: Path, limit_bytes: int | None) -> Imported:
    """Raises InputError, as may reading the events."""
    reading = Reading(path, limit_bytes)
    if first_bytes(path, len(exported_rows.PARQUET)) == exported_rows.PARQUET:
        table = exported_rows.from_parquet(reading)
        if not exported.is_exported(table.names):
            raise InputError(
                f"{path} is a Parquet file, but none of the tables that gpumon exports."
            )
        file, events = None, _begun(exported.read_exported(table, reading))
    else:
        file = TextFile(path)
        events = _read_text(file, reading)
    return Imported(reading.request, _ended(events, reading, file), reading.warnings)


def _begun(events: Iterator[Event]) -> Iterator[Event]:
    """By its first event, a reader knows whether the file is one of its own."""
    return itertools.chain([next(events)], events)


def _read_text(file: TextFile, reading: Reading) -> Iterator[Event]:
    # These come first, since their cells may quote a tuner's lines.
    if is_kernel_tuner(file):
        return _begun(read_kernel_tuner(file, reading))
    if (table := exported_rows.from_json_lines(file, reading)) and exported.is_exported(
        table.names
    ):
        return _begun(exported.read_exported(table, reading))
    headers = possible_headers(file)
    for header in headers:
        if exported.is_exported(header.names):
            table = exported_rows.from_csv(
                Rows(file, header, exported.is_exported, reading), reading
            )
            return _begun(exported.read_exported(table, reading))
        if helion.is_helion(header.names):
            return _begun(
                helion.read_helion(Rows(file, header, helion.is_helion, reading), reading)
            )
    if starts_as_tuner_log(file):
        return _begun(read_tuner_log(file, reading))

    for header, (accepts, read) in itertools.product(headers, _RECORDERS):
        if accepts(header.names):
            rows = Rows(file, header, accepts, reading)
            # A job's script may print the GPUs before hours of other output.
            log = None if rows.fill_the_start() else _as_tuner_log(file, reading)
            return log or _begun(read(rows, reading))
    if any(nvidia_smi.is_compute_apps(header.names) for header in headers):
        raise InputError(
            f"{file.path} lists the processes on GPUs. gpumon reads nvidia-smi --query-gpu."
        )
    is_table = _is_mostly_numbers(file)
    if not is_table and (log := _as_tuner_log(file, reading)):
        return log
    try:
        return _begun(memory.read_columns(file, reading))
    except InputError as error:
        if is_table and (log := _as_tuner_log(file, reading)):
            return log
        raise _refusal(file, error) from None


def _is_mostly_numbers(file: TextFile) -> bool:
    lines = list(filter(str.strip, file.first_lines))
    return 2 * sum(bool(_NUMBER_CELL.search(line)) for line in lines) >= len(lines)


def _as_tuner_log(file: TextFile, reading: Reading) -> Iterator[Event] | None:
    with contextlib.suppress(NoTunerError):
        return _begun(read_tuner_log(file, reading))
    reading.warnings.clear()
    return None


def _refusal(file: TextFile, as_table: InputError) -> InputError:
    """A table's fault is named only where the file looks like one."""
    lines = list(filter(str.strip, file.first_lines))
    is_headed = not isinstance(as_table, NoHeaderError)
    if not is_headed and nvidia_smi.lacks_header(lines):
        return InputError(
            f"{file.path} looks like nvidia-smi's CSV without its header. Leave out noheader, or "
            "add a first line that names the columns, such as: timestamp, index, memory.used"
        )
    if _is_mostly_numbers(file) or (is_headed and len(lines) < _FEW_LINES):
        return as_table
    return InputError(f"{file.path} holds nothing that gpumon knows.\n{_KNOWN}")


def _ended(events: Iterator[Event], reading: Reading, file: TextFile | None) -> Iterator[Event]:
    for event in events:
        yield event
    if not isinstance(event, StateChanged):
        yield StateChanged(event.time_s, "finished")
    reading.finish()
    if file and file.is_incomplete:
        reading.warnings.append(f"{reading.name} is an incomplete gzip file. Its start was read.")
