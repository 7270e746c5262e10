from pathlib import Path

import click

from gpumon.cli import completion
from gpumon.errors import InputError
from gpumon.formats.exports.export import write_text
from gpumon.sources.opening import open_source


@click.command("reproduce")
@click.argument("run", shell_complete=completion.sources)
@click.argument("trial", type=click.IntRange(1))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the script here, not to stdout.",
)
def command(run: str, trial: int, output: Path | None) -> None:
    """Write a script that runs one trial of a sweep.

    TRIAL is the trial's number, as a report or an export shows it.
    """
    from gpumon.views.snippets import reproducer

    source = open_source(run)
    state = source.snapshot()
    if state.request.job:
        raise InputError("Only a sweep's trials can be run alone: this is another program's job.")
    if state.plan is None or (found := source.trial(trial)) is None:
        raise InputError(f"There is no trial {trial}: the run has {state.done:,}.")
    script = reproducer(state.request, state.plan, found)
    if output is None:
        click.echo(script, nl=False)
    else:
        write_text(output, script)
        click.echo(f"Run it with: {state.request.python} {output}", err=True)
