import json

import click

from gpumon.cli import completion, options
from gpumon.protocol.limits import LIMITS
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_sources
from gpumon.units import printable


def warn_of_damage(source: Source) -> None:
    for warning in source.damage.warnings:
        click.echo(f"gpumon: {printable(warning)}", err=True)


@click.command("report")
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, shell_complete=completion.sources
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option("--triton", is_flag=True, help="Print the winners as triton.Config lines.")
@click.option(
    "--max-total",
    type=options.limit_type(LIMITS["max_total_bytes"]),
    help="For another tool's log: forecast when each leak reaches SIZE.",
)
def command(sources: tuple[str, ...], as_json: bool, triton: bool, max_total: int | None) -> None:
    """Sum a run up: its ending, findings, winners and failures.

    A SOURCE is a run, an archive or another tool's log. Several are read as one run.
    """
    if as_json and triton:
        raise click.UsageError("Choose --json or --triton, not both.")
    source = open_sources(sources, max_total)
    state = source.snapshot()
    warn_of_damage(source)
    if as_json:
        from gpumon.views.report import report

        click.echo(json.dumps(report(source.origin, state), indent=2))
    elif triton:
        from gpumon.views.snippets import triton_configs

        click.echo(triton_configs(source.origin, state) or "# No candidate has been timed.")
    else:
        from gpumon.cli.tables import print_result

        print_result(source.origin, state)
