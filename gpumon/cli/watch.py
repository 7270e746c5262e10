import contextlib
import os
import shutil

import click

from gpumon.cli import completion
from gpumon.errors import GpumonError
from gpumon.runlog.source import Batch
from gpumon.sources.opening import open_sources
from gpumon.units import printable


@click.command("watch")
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, shell_complete=completion.sources
)
@click.option("--once", is_flag=True, help="Print one frame, as it does without a terminal.")
def command(sources: tuple[str, ...], once: bool) -> int:
    """Follow a run in the terminal, with keys to restart, cap, inspect and pause.

    A SOURCE is a run, an archive or another tool's log. Several are read as one run. Leaving the
    view never ends the run.
    """
    from gpumon.views.followed import FollowedRun

    with contextlib.closing(open_sources(sources)) as source:
        run = FollowedRun(source)
        if once or not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
            from gpumon.tui.view import print_frame

            run.take(Batch(current=True, state=source.snapshot()))
            print_frame(run, *shutil.get_terminal_size())
            return 0
        from gpumon.tui.app import show

        code = show(run)
        if run.read_error:
            raise GpumonError(run.read_error)
        if run.is_live and not code:
            standing = "stays paused" if run.state.state == "paused" else "goes on"
            click.echo(
                printable(f"The run {standing}. To return: gpumon watch {source.origin.handle}")
            )
        return code
