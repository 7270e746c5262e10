import json

import click
import msgspec

from gpumon.runlog.listing import listed_runs


@click.command("list")
@click.argument("host", metavar="[HOST:]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(host: str | None, as_json: bool) -> None:
    """List runs and their health, here or on another host."""
    if host is None:
        runs = listed_runs()
    else:
        from gpumon.launch.remote_machine import list_remote

        runs = list_remote(host)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(runs), indent=2))
    elif runs:
        from gpumon.cli.tables import print_runs

        print_runs(runs, f"{host.removesuffix(':')}:" if host else "")
    else:
        click.echo("No runs yet. Start one with: gpumon tune", err=True)
