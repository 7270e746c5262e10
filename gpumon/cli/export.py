from pathlib import Path

import click

from gpumon.cli.report import warn_of_damage
from gpumon.client.sources import open_source
from gpumon.formats.export import export
from gpumon.formats.tables import TABLES


@click.command("export")
@click.argument("source")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv or .jsonl file.",
)
@click.option("--table", type=click.Choice(list(TABLES)), default="trials", show_default=True)
def command(source: str, output: Path, table: str) -> None:
    """Write one table of a live or finished run."""
    opened = open_source(source)
    rows = export(opened, table, output)
    warn_of_damage(opened)
    click.echo(f"Wrote {rows:,} rows of {table} to {output}", err=True)
