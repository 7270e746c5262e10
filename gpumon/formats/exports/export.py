"""Writing a run to a file, in the format that its name ends with: whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gpumon.errors import InputError
from gpumon.formats.exports.stretch import Excerpt, Stretch
from gpumon.formats.exports.tables import TABLES
from gpumon.runlog.contents import is_own
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.source import Source
from gpumon.units import format_clock, format_size

TABLE_ENDINGS = (".csv", ".jsonl", ".parquet")
PAGE, TRACE, ARCHIVE, PICTURE = ".html", ".trace.json", ".gpumon", ".png"
WHOLE_RUN = {PAGE: "a report", TRACE: "a trace", ARCHIVE: "an archive", PICTURE: "the plots"}

Progress = Callable[[float | None], None]
"""Is told often what share is done, if that is known. It cancels the export by raising."""


def ending_of(path: Path) -> str:
    name = path.name.lower()
    for ending in (*TABLE_ENDINGS, *WHOLE_RUN):
        if name.endswith(ending):
            return ending
    raise InputError(
        f"Cannot tell the format of {path}. For a table, end its name with .parquet, .csv or "
        f".jsonl. For the whole run: {', '.join(WHOLE_RUN)}."
    )


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".gpumon-{secrets.token_hex(4)}.part"
    try:
        if is_own(target):
            what = "journal" if target.name == "journal.jsonl" else "file"
            raise InputError(f"{path} is a run's own {what}. Choose another name.")
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not an ordinary file.")
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _duration_s(source: Source) -> float | None:
    """Where that is cheap to tell."""
    with contextlib.suppress(InputError):
        return RunFolder.open(source.path).summary().duration_s or None if source.path else None
    return None


def _excerpt(source: Source, stretch: Stretch | None, progress: Progress) -> Excerpt:
    start_s, duration_s = stretch[0] if stretch else 0.0, _duration_s(source)
    end_s = min(stretch[1], duration_s or stretch[1]) if stretch else duration_s
    is_over = source.own_folder is None or not source.own_folder.is_live()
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

    return Excerpt(source, stretch, reached)


def export(
    source: Source,
    table: str,
    path: Path,
    stretch: Stretch | None = None,
    progress: Progress = lambda _: None,
    svg_to_png: Callable[[str], bytes] | None = None,
) -> int:
    """Returns how many rows were written. ``table`` counts only for a table's formats."""
    ending, excerpt, rows = ending_of(path), _excerpt(source, stretch, progress), 0
    with contextlib.suppress(OSError):
        if path.samefile(source.origin.place):
            raise InputError(f"{path} is the file that is being read. Choose another name.")

    def counted() -> Iterator[Any]:
        nonlocal rows
        for part in TABLES[table].parts(excerpt):
            rows += len(part)
            yield part

    with replacing(path) as file:
        if ending in TABLE_ENDINGS:
            from gpumon.formats.exports.table_files import WRITERS

            WRITERS[ending](file, counted())
        elif ending == TRACE:
            from gpumon.formats.exports.trace import write_trace

            write_trace(file, excerpt)
        elif ending == ARCHIVE:
            from gpumon.formats.exports.archiving import write_archive

            write_archive(file, excerpt, progress, path.absolute().parent)
        elif ending == PAGE:
            from gpumon.formats.exports.page import page

            file.write(page(source.origin, excerpt.state(), stretch, source.damage).encode())
        else:
            from gpumon.formats.exports.charts import sheet

            assert svg_to_png, "only the window's code can draw"
            state = excerpt.state()
            file.write(svg_to_png(sheet(source.origin.name_in(state), state, stretch)))
        progress(1)
    return rows


def outcome(table: str, path: Path, rows: int) -> str:
    """What to tell the user when an export is done."""
    ending = ending_of(path)
    if ending in TABLE_ENDINGS:
        return f"Wrote {rows:,} row{'s' * (rows != 1)} of {table} to {path}"
    return f"Wrote {WHOLE_RUN[ending]} of {format_size(path.stat().st_size)} to {path}"
