"""Option types and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import UNSET

from gpumon.errors import InputError
from gpumon.launch.limits import (
    parse_count,
    parse_gpu_size,
    parse_host_size,
    parse_size_of,
    parse_time_limit,
)
from gpumon.protocol.commands import SetLimits
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.units import parse_duration

_MIN_INTERVAL_S = 0.01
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
WHOLE_MEMORY = "gpumon.whole_memory"
"""In a context's ``meta``: a function that gives what a percentage is of, if not this machine."""


def _host_size(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    def parse(size: str) -> int | None:
        if "%" in size and context.params.get("slurm"):
            raise InputError(
                "a shard's memory is not known until it runs. Give a size, such as 8G."
            )
        whole = context.meta.get(WHOLE_MEMORY)
        return parse_size_of(size, whole()) if whole and "%" in size else parse_host_size(size)

    return parsed_by(parse, UNSET)(context, option, text)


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
        callback=_host_size,
        help="Replace a worker over SIZE when its candidate ends; kill it at 1.5 times SIZE.",
    ),
    click.option(
        "--max-gpu-memory",
        metavar="SIZE",
        callback=parsed_by(parse_gpu_size, UNSET),
        help="The same for a worker's GPU memory. A percentage is of its GPU.",
    ),
    click.option(
        "--max-total",
        metavar="SIZE",
        callback=_host_size,
        help="Host memory for the whole job: what the machine or cgroup allows, unless set.",
    ),
    click.option(
        "--guard/--no-guard",
        default=None,
        help="Recycle workers and shrink the pool near that total, or a full GPU: on unless set.",
    ),
    click.option(
        "--timeout",
        metavar="DURATION",
        callback=parsed_by(parse_time_limit, UNSET),
        help="The time allowed for one candidate: for a sweep, 5m unless set.",
    ),
]


def limit_options(function: _Function) -> _Function:
    for option in reversed(_LIMITS):
        function = option(function)
    return function


def chosen_limits(options: dict[str, Any]) -> SetLimits:
    return SetLimits(
        workers=options["workers"] or UNSET,
        max_tasks=options["max_tasks"],
        max_rss_bytes=options["max_rss"],
        timeout_s=options["timeout"],
        max_gpu_memory=options["max_gpu_memory"],
        max_total_bytes=options["max_total"],
        guard=UNSET if options["guard"] is None else options["guard"],
    )


def _interval(text: str) -> float:
    if (seconds := parse_duration(text)) < _MIN_INTERVAL_S:
        raise InputError(f"the least is {_MIN_INTERVAL_S} s.")
    return seconds


def recording_options(function: _Function) -> _Function:
    out = click.option(
        "--out", type=click.Path(path_type=Path), metavar="DIR", help="A new run folder."
    )
    interval = click.option(
        "--interval",
        default="1",
        metavar="SECONDS",
        callback=parsed_by(_interval),
        help="Between memory samples: 1 unless set.",
    )
    on_alert = click.option(
        "--on-alert",
        metavar="COMMAND",
        help="A shell command to run for each finding, with its details in GPUMON_* variables.",
    )
    return out(interval(on_alert(function)))


def check_viewer(detach: bool, gui: bool) -> None:
    if gui and detach:
        raise click.UsageError("Choose --gui or --detach, not both.")


def viewer_options(function: _Function) -> _Function:
    detach = click.option("--detach", is_flag=True, help="Print the run's id, and leave it going.")
    gui = click.option("--gui", is_flag=True, help="Show the run in the app.")
    return detach(gui(function))
