import gc
import os
from collections.abc import Callable, Sequence

import click

from gpumon.cli import completion
from gpumon.errors import GpumonError
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_source
from gpumon.sources.remote import is_remote


def show_window(names: Sequence[str] = (), start: Callable[[], Source] | None = None) -> int:
    from gpumon.gui.preflight import require_display

    gc.disable()  # imports make no garbage, and the window collects by a timer of its own
    try:
        require_display()
    except GpumonError:
        for name in filter(os.path.lexists, names):  # bad input is the first thing to mend
            open_source(name).close()
        raise
    from gpumon.gui.app import run_app

    return run_app(names, start)


@click.command("open")
@click.argument("sources", nargs=-1, shell_complete=completion.sources)
def command(sources: tuple[str, ...]) -> int:
    """Open runs in the app, each in a tab.

    A source is a run, an archive, another tool's log, or HOST:RUN for a run on another host.
    """
    for name in sources:
        if not os.path.lexists(name) and not is_remote(name):
            open_source(name).close()  # quick: it is a run's id, or nothing
    return show_window(sources)
