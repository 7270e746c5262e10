import click

from gpumon.launch import desktop
from gpumon.units import printable


@click.command("desktop")
@click.option(
    "--remove", is_flag=True, help="Take gpumon out of the menu again. Your runs are kept."
)
def command(remove: bool) -> None:
    """Add gpumon to your applications menu.

    Your desktop then also opens .gpumon files with gpumon.
    """
    paths = desktop.remove() if remove else desktop.install()
    for path in paths:
        click.echo(f"{'Removed' if remove else 'Wrote'} {printable(str(path))}")
    if not paths:
        click.echo("There was nothing to remove.")
    elif problems := desktop.refresh():
        click.echo("\n".join(f"gpumon: {printable(each)}" for each in problems), err=True)
