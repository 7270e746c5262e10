import json
import os
from pathlib import Path

import click

from gpumon.cli import options
from gpumon.client.feed import snapshot
from gpumon.client.limits import parse_host_size
from gpumon.formats.origin import Origin, read_memory_csv
from gpumon.runlog.home import RUN_FILES, find_run
from gpumon.units import printable


def warn_of_damage(lines: int, of: str = "the journal") -> None:
    if lines:
        click.echo(f"gpumon: skipped {lines:,} damaged line(s) of {of}.", err=True)


def _is_another_tool_s(source: str) -> bool:
    path = Path(source)
    if os.path.lexists(source):
        return not path.is_dir() and path.name not in RUN_FILES
    return ".csv" in source.lower()


@click.command("report")
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option("--triton", is_flag=True, help="Print the winners as triton.Config lines.")
@click.option(
    "--max-total",
    metavar="SIZE",
    callback=options.parsed_by(parse_host_size),
    help="For a CSV: forecast when each leak reaches SIZE.",
)
def command(source: str, as_json: bool, triton: bool, max_total: int | None) -> None:
    """Show a run's findings, winners and failures, or judge a CSV of memory over time."""
    if as_json and triton:
        raise click.UsageError("Choose --json or --triton, not both.")
    if _is_another_tool_s(source):
        origin, state, skipped_lines = read_memory_csv(Path(source), max_total)
        warn_of_damage(skipped_lines, printable(origin.name))
    elif max_total:
        raise click.UsageError("--max-total is for a CSV. A run has its own limit.")
    else:
        folder = find_run(source)
        origin, (state, damaged_lines) = Origin.of(folder), snapshot(folder)
        warn_of_damage(damaged_lines)
    if as_json:
        from gpumon.formats.report import report

        click.echo(json.dumps(report(origin, state), indent=2))
    elif triton:
        from gpumon.formats.snippets import triton_configs

        click.echo(triton_configs(state.winners()) or "# No candidate has been timed.")
    else:
        from gpumon.cli.tables import print_result

        print_result(origin, state)
