import json

import click

from gpumon.client.feed import snapshot
from gpumon.runlog.home import find_run


def warn_of_damage(lines: int) -> None:
    if lines:
        click.echo(f"gpumon: skipped {lines:,} damaged line(s) of the journal.", err=True)


@click.command("report")
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option("--triton", is_flag=True, help="Print the winners as triton.Config lines.")
def command(source: str, as_json: bool, triton: bool) -> None:
    """Show the winners and failures of a live or finished run."""
    if as_json and triton:
        raise click.UsageError("Choose --json or --triton, not both.")
    folder = find_run(source)
    state, damaged_lines = snapshot(folder)
    warn_of_damage(damaged_lines)
    if as_json:
        from gpumon.formats.report import report

        click.echo(json.dumps(report(folder, state), indent=2))
    elif triton:
        from gpumon.formats.snippets import triton_configs

        click.echo(triton_configs(state.winners()) or "# No candidate has been timed.")
    else:
        from gpumon.cli.tables import print_result

        print_result(folder, state)
