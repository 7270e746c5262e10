from collections.abc import Callable, Sequence

import click

from gpumon.client.feed import Feed
from gpumon.client.sources import open_source
from gpumon.runlog.source import Source


def show_window(sources: Sequence[Source] = (), start: Callable[[], Feed] | None = None) -> int:
    from gpumon.gui.preflight import require_display

    require_display()
    from gpumon.gui.app import run_app

    return run_app(sources, start)


@click.command("open")
@click.argument("sources", nargs=-1, required=True)
def command(sources: tuple[str, ...]) -> int:
    """Open the app on live or finished runs."""
    return show_window([open_source(source) for source in sources])
