import json

import click

from gpumon.runlog.home import list_runs


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(as_json: bool) -> None:
    """List live and recent runs."""
    runs = list_runs()
    if as_json:
        rows = [
            {
                "id": folder.meta.id,
                "name": summary.name or folder.name,
                "state": summary.state,
                "done": summary.done,
                "candidates": summary.total,
                "created_unix_s": folder.meta.created_unix_s,
                "duration_s": summary.duration_s,
                "backend_pid": summary.pid,
                "path": str(folder.path),
            }
            for folder, summary in runs
        ]
        click.echo(json.dumps(rows, indent=2))
    elif runs:
        from gpumon.cli.tables import print_runs

        print_runs(runs)
    else:
        click.echo("No runs yet. Start one with: gpumon tune", err=True)
