from pathlib import Path
from typing import Any

import click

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
@options.on_limit_option("")
@options.recording_options
@options.viewer_options
def command(pid: int, logs: tuple[Path, ...], **given: Any) -> int:
    """Watch a job that is already running.

    gpumon records the job until it ends. Ctrl-C ends the recording, and leaves the job running.
    """
    from gpumon.cli.following import start_and_watch
    from gpumon.launch.jobs import describe_process

    starting.require_linux()
    job = options.with_on_limit(describe_process(pid, None, list(logs)), given)
    request = options.request("attached", given, Limits(), job=job)
    return start_and_watch(
        lambda: starting.start_run(request, given["out"]), given["detach"], given["gui"]
    )
