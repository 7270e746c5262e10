"""Option types and options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from msgspec import UNSET

from gpumon.client.limits import parse_count, parse_max_rss, parse_time_limit
from gpumon.errors import InputError
from gpumon.protocol import MAX_WORKERS, SetLimits
from gpumon.units import parse_duration

_Function = TypeVar("_Function", bound=Callable[..., Any])


def parsed_by(parse: Callable[[str], Any], absent: Any = None) -> Callable[..., Any]:
    """An option's callback, so that an error names the option."""

    def callback(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return absent if text is None else parse(text)
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    return callback


duration = parsed_by(parse_duration)

_LIMITS = [
    click.option(
        "--workers", type=click.IntRange(1, MAX_WORKERS), metavar="N", help="How many workers."
    ),
    click.option(
        "--max-tasks",
        metavar="N",
        callback=parsed_by(parse_count, UNSET),
        help="Replace a worker after N candidates.",
    ),
    click.option(
        "--max-rss",
        metavar="SIZE",
        callback=parsed_by(parse_max_rss, UNSET),
        help="Replace a worker over SIZE when its candidate ends; kill it at 1.5 times SIZE.",
    ),
    click.option(
        "--timeout",
        metavar="DURATION",
        callback=parsed_by(parse_time_limit, UNSET),
        help="The time allowed for one candidate: 5m unless set.",
    ),
]


def limit_options(function: _Function) -> _Function:
    for option in reversed(_LIMITS):
        function = option(function)
    return function


def chosen_limits(options: dict[str, Any]) -> SetLimits:
    return SetLimits(
        options["workers"] or UNSET, options["max_tasks"], options["max_rss"], options["timeout"]
    )


def viewer_options(function: _Function) -> _Function:
    detach = click.option("--detach", is_flag=True, help="Print the run's id, and leave it going.")
    gui = click.option("--gui", is_flag=True, help="Show the run in the app.")
    return detach(gui(function))
