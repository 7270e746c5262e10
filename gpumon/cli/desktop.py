import click

from gpumon.launch import desktop
from gpumon.units import printable


@click.command("desktop")
@click.option("--remove", is_flag=True, help="Undo it. Your runs are kept.")
def command(remove: bool) -> None:
    """Add gpumon to your applications menu, and open .gpumon files with it."""
    paths = desktop.remove() if remove else desktop.install()
    for path in paths:
        click.echo(f"{'Removed' if remove else 'Wrote'} {printable(str(path))}")
    if not paths:
        click.echo("There was nothing to remove.")
    elif problems := desktop.refresh():
        click.echo("\n".join(f"gpumon: {printable(each)}" for each in problems), err=True)
