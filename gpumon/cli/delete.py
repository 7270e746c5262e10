import os
import sys
from pathlib import Path

import click

from gpumon.cli import completion
from gpumon.cli.annotate import local_run
from gpumon.errors import InputError
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.deletion import check_deletable, delete_run
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.labels import name_of
from gpumon.units import format_size, printable


def _meant(name: str) -> RunFolder:
    """A folder that holds no run, perhaps since it was deleted, must not cost its namesake."""
    folder = local_run(name)
    if os.path.isdir(name) and not Path(name, "meta.json").exists():  # noqa: PTH112
        raise InputError(
            f"{name!r} is a folder with no run in it, and also names run {folder.meta.id}. "
            "To delete that run, give its id."
        )
    return folder


@click.command("delete")
@click.argument(
    "runs", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.sources
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
def command(runs: tuple[str, ...], yes: bool) -> None:
    """Delete runs that have ended. Files of your own in their folders are left."""
    folders = {folder.path: folder for folder in map(_meant, runs)}.values()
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
