from pathlib import Path

import click

from gpumon.cli.report import warn_of_damage
from gpumon.formats.export import export
from gpumon.formats.tables import TABLES
from gpumon.runlog.home import find_run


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
    rows, damaged_lines = export(find_run(source), table, output)
    warn_of_damage(damaged_lines)
    click.echo(f"Wrote {rows:,} rows of {table} to {output}", err=True)
