import sys

import click

from gpumon.cli import completion
from gpumon.cli.annotate import local_run
from gpumon.errors import InputError
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.deletion import check_deletable, delete_run
from gpumon.runlog.labels import name_of
from gpumon.units import format_size, printable


@click.command("delete")
@click.argument(
    "runs", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.sources
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
def command(runs: tuple[str, ...], yes: bool) -> None:
    """Delete runs that have ended. Files of your own in their folders are left."""
    folders = {folder.path: folder for folder in map(local_run, runs)}.values()
    for folder in folders:
        check_deletable(folder)
    sizes = [format_size(size_on_disk(folder.path)) for folder in folders]
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError("There is no terminal to ask on. To delete without asking, add --yes.")
        for folder, size in zip(folders, sizes, strict=True):
            click.echo(printable(f"{name_of(folder)}, {size}: {folder.path}"), err=True)
        click.confirm("Delete for good?", abort=True, err=True)
    for folder, size in zip(folders, sizes, strict=True):
        kept = "" if delete_run(folder) else f" Other files are left in {folder.path}."
        click.echo(printable(f"Deleted {folder.meta.id} ({size}).{kept}"), err=True)
