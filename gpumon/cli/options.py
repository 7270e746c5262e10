"""Option types and options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import UNSET

from gpumon.errors import InputError
from gpumon.protocol.commands import SetLimits
from gpumon.protocol.limits import (
    LIMITS,
    MAX_WORKERS,
    Limit,
    RunKind,
    Switch,
    WorkerCount,
    limits_of,
)
from gpumon.sensors import memory
from gpumon.units import parse_duration

_MIN_INTERVAL_S = 0.01
_Function = TypeVar("_Function", bound=Callable[..., Any])
RUN_MEMORY = "gpumon.run_memory"
"""In a context's ``meta``: a function that gives the run's memory, if not this machine's."""


def parsed_by(parse: Callable[[str], Any], absent: Any = None) -> Callable[..., Any]:
    """An option's callback, so that an error names the option."""

    def callback(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return absent if text is None else parse(text)
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def run_memory() -> int | None:
    """What a percentage is a share of."""
    context = click.get_current_context()
    if context.params.get("slurm"):
        raise InputError("a shard's memory is not known until it runs. Give a size, such as 8G.")
    read = context.meta.get(RUN_MEMORY)
    return read() if read else memory.host().read().limit_bytes


def _limit_option(name: str, limit: Limit, kind: RunKind | None) -> Callable[..., Any]:
    option = partial(click.option, help=limit.help(kind), callback=parsed_by(lambda x: x, UNSET))
    if isinstance(limit, Switch):
        return option(f"{limit.option}/--no{limit.option[1:]}", name, default=None)
    if isinstance(limit, WorkerCount):
        return option(limit.option, name, metavar="N", type=click.IntRange(1, MAX_WORKERS))
    parse = partial(limit.parse, memory=run_memory)
    return option(limit.option, name, metavar=limit.metavar, callback=parsed_by(parse, UNSET))


def limit_options(kind: RunKind | None) -> Callable[[_Function], _Function]:
    """An option for each limit that this kind of run takes; with None, for every limit."""

    def decorate(function: _Function) -> _Function:
        for name, limit in reversed((limits_of(kind) if kind else LIMITS).items()):
            function = _limit_option(name, limit, kind)(function)
        return function

    return decorate


def chosen_limits(given: dict[str, Any]) -> SetLimits:
    return SetLimits(**{name: given.get(name, UNSET) for name in LIMITS})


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
