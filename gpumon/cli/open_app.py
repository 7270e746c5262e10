from collections.abc import Callable, Sequence

import click

from gpumon.client.feed import Feed
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import find_run


def show_window(folders: Sequence[RunFolder] = (), start: Callable[[], Feed] | None = None) -> int:
    from gpumon.gui.preflight import require_display

    require_display()
    from gpumon.gui.app import run_app

    return run_app(folders, start)


@click.command("open")
@click.argument("sources", nargs=-1, required=True)
def command(sources: tuple[str, ...]) -> int:
    """Open the app on live or finished runs."""
    return show_window([find_run(source) for source in sources])
