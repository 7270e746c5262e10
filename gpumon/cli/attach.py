from pathlib import Path
from typing import Any

import click
import msgspec

from gpumon.cli import completion, options
from gpumon.launch import starting
from gpumon.protocol.limits import Limits


@click.command("attach")
@click.argument("pid", type=click.IntRange(1, 2**31 - 1), shell_complete=completion.jobs)
@click.option(
    "--log",
    "logs",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Read timings from this file. The default is the file that the job's output goes to.",
)
@options.limit_options("attached")
@click.option(
    "--on-limit",
    type=click.Choice(["alert", "pause", "stop"]),
    default="alert",
    help="What to do when the job passes --max-total. The default is only to alert.",
)
@options.recording_options
@options.viewer_options
def command(pid: int, logs: tuple[Path, ...], **given: Any) -> int:
    """Watch a job that is already running.

    gpumon records the job until it ends. Ctrl-C ends the recording, and leaves the job running.
    """
    from gpumon.cli.watch import start_and_watch
    from gpumon.launch.jobs import describe_process

    starting.require_linux()
    if given["on_limit"] != "alert" and not given["max_total_bytes"]:
        raise click.UsageError("--on-limit needs --max-total.")
    job = msgspec.structs.replace(
        describe_process(pid, None, list(logs)), on_limit=given["on_limit"]
    )
    request = options.request("attached", given, Limits(), job=job)
    return start_and_watch(
        lambda: starting.start_run(request, given["out"]), given["detach"], given["gui"]
    )
