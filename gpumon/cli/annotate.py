import click

from gpumon.cli import completion
from gpumon.errors import InputError
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import find_run
from gpumon.runlog.labels import annotate, label_of, name_of
from gpumon.sources import remote
from gpumon.units import printable


def local_run(name: str) -> RunFolder:
    if remote.is_remote(name):
        raise InputError(f"{name} is on another host. Run this command there.")
    return find_run(name)


@click.command("annotate")
@click.argument("run", shell_complete=completion.sources)
@click.option("--name", metavar="TEXT", help="What to call the run in lists, reports and the app.")
@click.option(
    "--note", metavar="TEXT", help="A note to keep with the run. An empty text clears the note."
)
def command(run: str, name: str | None, note: str | None) -> None:
    """Give a live or finished run a name and a note.

    With neither option, this shows the run's name and note.
    """
    folder = local_run(run)
    label = label_of(folder) if name is None and note is None else annotate(folder, name, note)
    click.echo(printable(f"Name: {name_of(folder)}"))
    click.echo(f"Note: {label.note or 'none'}")
