"""Another tool's file, as a run's events. What it is shows in its content, never in its name."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumon.errors import InputError
from gpumon.formats.imports import (
    compute_apps,
    exported,
    helion,
    kernel_tuner,
    memory_csv,
    mprof,
    nvidia_smi,
    psrecord,
    tuner_log,
)
from gpumon.formats.imports.reading import Reading
from gpumon.protocol.events import Event, StateChanged
from gpumon.protocol.records import Request

# Each reader is asked in turn, and gives None for a file that is not its own. Those above the
# tuners' logs have cells that may quote a tuner's lines. Those below may be printed within a log.
FORMATS: dict[str, Callable[[Reading], Iterator[Event] | None]] = {
    "its own exports": exported.read,
    "Kernel Tuner's cache and T4 results": kernel_tuner.read,
    "Helion's CSV": helion.read,
    "the logs of Triton, Inductor and tinygrad": tuner_log.read,
    "nvidia-smi's --query-gpu and dmon": nvidia_smi.read,
    "nvidia-smi's --query-compute-apps and pmon": compute_apps.read,
    "mprof's .dat": mprof.read,
    "psrecord's log": psrecord.read,
    "a CSV headed like time_s,rss": memory_csv.read,
}


@dataclass(frozen=True)
class Imported:
    request: Request
    events: Iterable[Event]
    """In order of time, to the ``StateChanged`` that ends the run."""
    warnings: list[str]
    """Complete once the events have been read. Each reads on from ``gpumon: ``."""
    losses: list[str]
    """Those of the warnings that tell of damage."""


def read_log(path: Path, limit_bytes: int | None) -> Imported:
    """Raises InputError, as may reading the events."""
    reading = Reading(path, limit_bytes)
    for read in FORMATS.values():
        if events := read(reading):
            return Imported(
                reading.request, _ended(events, reading), reading.warnings, reading.losses
            )
    if "\0" in reading.text.head:
        raise InputError(
            f"{path} has zero bytes in its text, as UTF-32 has, and UTF-16 without a byte order "
            "mark. Save it as UTF-8."
        )
    raise InputError(f"{path} holds nothing that gpumon knows.\nIt reads {'; '.join(FORMATS)}.")


def tool_of(path: Path) -> str | None:
    """What another tool's file reads as. None for any other file, such as an exported table."""
    reading = Reading(path, None)
    with contextlib.suppress(InputError):
        for name, read in FORMATS.items():
            if read(reading):
                return None if read is exported.read else name
    return None


def _ended(events: Iterator[Event], reading: Reading) -> Iterator[Event]:
    for event in events:
        yield event
    if not isinstance(event, StateChanged):
        yield StateChanged(event.time_s, "finished")
    reading.finish()
