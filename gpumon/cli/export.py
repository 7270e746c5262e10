import contextlib
import math
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from gpumon.cli import completion
from gpumon.cli.report import warn_of_damage
from gpumon.errors import GpumonError, InputError
from gpumon.formats.exports.export import (
    ARCHIVE,
    ENDINGS,
    PICTURE,
    TABLE_ENDINGS,
    export,
    format_of,
    outcome,
)
from gpumon.formats.exports.tables import TABLES
from gpumon.formats.exports.whole_run import Progress
from gpumon.sources.opening import open_sources
from gpumon.units import parse_duration, printable

_CLOCK = re.compile(r"(?:([0-9]{1,6}):)?([0-9]{1,6}):([0-5][0-9](?:\.[0-9]*)?)")
_QUIET_S, _EVERY_S = 0.5, 0.1


def _parse_time(_context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """A duration, or a time as the plots show it."""
    if text is None:
        return None
    if clock := _CLOCK.fullmatch(text.strip()):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3])
    if re.fullmatch(r"0+(\.0*)?\s*[smhd]?", text.strip()):
        return 0.0
    try:
        return parse_duration(text)
    except InputError:
        hint = "Write it like 90, 10m, 1h30m or 1:30:00."
        raise click.BadParameter(f"{text!r} is not a time into the run. {hint}") from None


@contextlib.contextmanager
def _progress_line() -> Iterator[Progress]:
    """On a terminal only, and only once the export has proved slow."""
    due_s, width = time.monotonic() + _QUIET_S, 0

    def show(share: float | None) -> None:
        nonlocal due_s, width
        if time.monotonic() >= due_s and sys.stderr and sys.stderr.isatty():
            text = f"Exporting{'…' if share is None else f': {share:.0%}'}  (Ctrl-C cancels)"
            due_s, width = time.monotonic() + _EVERY_S, max(width, len(text))
            click.echo(f"\r{text:{width}}", err=True, nl=False)

    try:
        yield show
    finally:
        if width:
            click.echo(f"\r{'':{width + 2}}\r", err=True, nl=False)


def _painter() -> Callable[[str], bytes]:
    try:
        from gpumon.gui.pictures import svg_to_png
    except ImportError as error:
        raise GpumonError(f"A .png needs Qt: {error}. An .html report does not.") from None
    return svg_to_png


@click.command("export")
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, shell_complete=completion.sources
)
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help=ENDINGS
)
@click.option("--table", type=click.Choice(list(TABLES)), help="Which table.  [default: trials]")
@click.option("--from", "start_s", metavar="TIME", callback=_parse_time, help="From this far in.")
@click.option("--to", "end_s", metavar="TIME", callback=_parse_time, help="Up to this far in.")
@click.option(
    "--with-output", is_flag=True, help="Put what the job or the workers printed in the archive."
)
def command(
    sources: tuple[str, ...],
    output: Path,
    table: str | None,
    start_s: float | None,
    end_s: float | None,
    with_output: bool,
) -> None:
    """Write a live or finished run to a file, in the format that its name ends with.

    If the run is damaged, this writes what can be saved, says what is missing, and exits with 1.
    """
    ending = format_of(output).ending
    if table and format_of(output).holds:
        raise click.UsageError(f"--table is for {TABLE_ENDINGS}, and not for {ending}.")
    if with_output and ending != ARCHIVE:
        raise click.UsageError(f"--with-output is for {ARCHIVE}, and not for {ending}.")
    stretch = (start_s or 0.0, math.inf if end_s is None else end_s)
    if stretch[0] >= stretch[1]:
        raise click.UsageError("--to must be later than --from, and than the run's start.")
    svg_to_png = _painter() if ending == PICTURE else None
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # so that they too leave no draft
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    table, chosen = table or "trials", None if stretch == (0, math.inf) else stretch
    try:
        with contextlib.closing(open_sources(sources)) as source, _progress_line() as progress:
            rows = export(source, table, output, chosen, progress, svg_to_png, with_output)
    except KeyboardInterrupt:
        raise GpumonError(f"Cancelled. {output} was not written.") from None
    warn_of_damage(source)
    click.echo(printable(outcome(table, output, rows)), err=True)
    if source.damage.losses:
        raise GpumonError(f"The run is damaged, so {output} has only what could be read.")
