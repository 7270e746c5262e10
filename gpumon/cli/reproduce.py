from pathlib import Path

import click

from gpumon.cli import completion
from gpumon.cli.report import warn_of_damage
from gpumon.errors import InputError
from gpumon.formats.exports.cleaning import Cleaner
from gpumon.formats.exports.destination import check_is_no_input, check_is_no_other_script
from gpumon.formats.exports.export import write_text
from gpumon.sources.opening import open_source


@click.command("reproduce")
@click.argument("run", shell_complete=completion.sources)
@click.argument("trial", type=click.IntRange(1))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the script here, not to stdout. It replaces only another such script.",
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
    found = source.trial(trial)
    warn_of_damage(source)
    if state.plan is None or found is None:
        if trial <= state.done:
            raise InputError(f"Trial {trial} is in a part of the run that is damaged.")
        raise InputError(f"There is no trial {trial}: the run has {state.done:,}.")
    found = Cleaner(source.request, source.origin).clean(found)
    script = reproducer(state.request, state.plan, found)
    if output is None:
        click.echo(script, nl=False)
    else:
        check_is_no_input(output, source)
        check_is_no_other_script(output, b"from gpumon.reproduce import", "reproducer")
        write_text(output, script)
        click.echo(f"Run it with: {state.request.python} {output}", err=True)
