"""Writing a run to a file, in the format that its name ends with: whole or not at all."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from gpumon.errors import InputError
from gpumon.formats.exports.destination import (
    check_is_no_input,
    check_is_no_other_script,
    check_is_no_recording,
    replacing,
)
from gpumon.formats.exports.losses import count_losses, verify
from gpumon.formats.exports.stretch import Stretch
from gpumon.formats.exports.tables import TABLES
from gpumon.formats.exports.whole_run import ExportJob, Progress
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import is_live, summary_of
from gpumon.runlog.source import Source
from gpumon.units import format_clock, format_size


@dataclass(frozen=True)
class ExportFormat:
    ending: str
    title: str
    writer: str
    """A function in this package, imported only when it is needed. A table's is given the file,
    an Arrow schema and the table's parts; a whole run's is given the file and an ``ExportJob``."""
    holds: str = ""
    """What the file is called in a sentence, if it holds a whole run rather than a table."""
    about: str = ""
    mode: int = 0o666
    """Of a new file, before the umask."""


ARCHIVE, PICTURE, MODULE = ".gpumon", ".png", ".py"
FORMATS = (
    ExportFormat(".csv", "CSV", "table_files:write_csv"),
    ExportFormat(".jsonl", "JSON Lines", "table_files:write_json_lines"),
    ExportFormat(".parquet", "Parquet", "table_files:write_parquet"),
    ExportFormat(
        ".html",
        "Report",
        "whole_run:write_page",
        holds="a report",
        about="One HTML page with the findings, plots, winners, failures and environment.",
    ),
    ExportFormat(
        ARCHIVE,
        "Archive",
        "archiving:write_archive",
        holds="an archive",
        about="The run in one file, which gpumon opens on any machine.",
        mode=0o600,
    ),
    ExportFormat(
        ".trace.json",
        "Perfetto trace",
        "trace:write_trace",
        holds="a trace",
        about="A track for each worker, and memory as counters.",
    ),
    ExportFormat(
        MODULE,
        "Winners as Python",
        "winners_module:write_module",
        holds="a module of winners",
        about="A module that looks winners up, and makes a program's Triton kernels use them.",
    ),
    ExportFormat(
        PICTURE,
        "Picture of the plots",
        "whole_run:write_picture",
        holds="the plots",
        about="The plots as they are on the screen.",
    ),
)
TABLE_ENDINGS = ", ".join(each.ending for each in FORMATS if not each.holds)
ENDINGS = f"A table: {TABLE_ENDINGS}. " + " ".join(
    f"{each.title}: {each.ending}." for each in FORMATS if each.holds
)


def format_of(path: Path) -> ExportFormat:
    if found := [each for each in FORMATS if path.name.lower().endswith(each.ending)]:
        return max(found, key=lambda each: len(each.ending))
    raise InputError(f"Cannot tell the format of {path} from how its name ends. {ENDINGS}")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _reached(
    source: Source, stretch: Stretch | None, progress: Progress
) -> Callable[[float | None], None]:
    start_s, duration_s = stretch[0] if stretch else 0.0, None
    if source.path:  # elsewhere, the duration is not cheap to tell
        with contextlib.suppress(InputError):
            duration_s = summary_of(RunFolder.open(source.path)).duration_s or None
    end_s = min(stretch[1], duration_s or stretch[1]) if stretch else duration_s
    is_over = source.own_folder is None or not is_live(source.own_folder)
    if duration_s and start_s > duration_s and is_over:
        raise InputError(
            f"The run lasted {format_clock(duration_s)}, so it has nothing from "
            f"{format_clock(start_s)} on."
        )

    def reached(time_s: float | None) -> None:
        if time_s is None or end_s is None or not start_s < end_s < float("inf"):
            progress(None)
        else:
            progress(min(1, max(0, (time_s - start_s) / (end_s - start_s))))

    return reached


def export(
    source: Source,
    table: str,
    path: Path,
    stretch: Stretch | None = None,
    progress: Progress = lambda _: None,
    svg_to_png: Callable[[str], bytes] | None = None,
    with_output: bool = False,
) -> int:
    """Returns how many rows were written. ``table`` counts only for a table's formats.

    What could not be read is in ``source.damage`` afterwards.
    """
    chosen, rows = format_of(path), 0
    reached = _reached(source, stretch, progress)
    job = ExportJob(
        source, stretch, reached, progress=progress, svg_to_png=svg_to_png, with_output=with_output
    )
    check_is_no_input(path, source)
    if not chosen.holds:
        check_is_no_recording(path)
    elif chosen.ending == MODULE:
        check_is_no_other_script(path, b"The configs that won a gpumon run", "module of winners")
    write = resolve_name(f"{__package__}.{chosen.writer}")
    with replacing(path, chosen.mode) as file:
        if chosen.holds:
            write(file, job)
        else:
            from gpumon.formats.exports.table_files import write_table

            rows = write_table(file, TABLES[table], job, write)
            verify(source)
        is_every_trial = not (chosen.holds or stretch) and table == "trials"
        count_losses(source, rows if is_every_trial else None)
        progress(1)
    return rows


def outcome(table: str, path: Path, rows: int) -> str:
    """What to tell the user when an export is done."""
    if holds := format_of(path).holds:
        return f"Wrote {holds} of {format_size(path.stat().st_size)} to {path}"
    return f"Wrote {rows:,} row{'s' * (rows != 1)} of {table} to {path}"
