import click

from gpumon.cli import options
from gpumon.client import launch
from gpumon.runlog.home import find_run


@click.command("resume")
@click.argument("run")
@click.option(
    "--allow-changes",
    is_flag=True,
    help="Go on even if the spec's code, the device or a library's version has changed.",
)
@options.viewer_options
def command(run: str, allow_changes: bool, detach: bool, gui: bool) -> int:
    """Continue a sweep in its folder, without repeating a finished candidate."""
    from gpumon.cli.watch import start_and_watch

    folder = find_run(run)
    return start_and_watch(lambda: launch.resume_run(folder, allow_changes), detach, gui)
