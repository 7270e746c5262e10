"""Option types and options that several commands share."""

import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from click.core import ParameterSource
from msgspec.structs import replace

from gpumon.cli import completion
from gpumon.errors import InputError, explaining
from gpumon.protocol.limits import (
    LIMITS,
    MAX_WORKERS,
    Limit,
    Limits,
    RunKind,
    Switch,
    WorkerCount,
    limits_of,
)
from gpumon.protocol.records import Job, Request, SearchName
from gpumon.sensors import memory
from gpumon.units import parse_count, parse_duration, printable

_MIN_INTERVAL_S = 0.01
_Function = TypeVar("_Function", bound=Callable[..., Any])
RUN_MEMORY = "gpumon.run_memory"
"""In a context's ``meta``: a function that gives the run's memory, if not this machine's."""


class Parsed(click.ParamType):  # type: ignore[type-arg]  # click 8.2's is not generic
    """An option that one of gpumon's own parsers reads, so that an error names the option."""

    def __init__(self, metavar: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = metavar, parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


count, duration = Parsed("N", parse_count), Parsed("DURATION", parse_duration)
python_option = click.option(
    "--python",
    metavar="PATH",
    shell_complete=completion.files,
    help="The Python that workers run in, or the folder of its environment.",
)


def _run_memory() -> int | None:
    """What a percentage is a share of."""
    context = click.get_current_context()
    if context.params.get("slurm"):
        raise InputError("a shard's memory is not known until it runs. Give a size, such as 8G.")
    read = context.meta.get(RUN_MEMORY)
    return read() if read else memory.host().read().limit_bytes


def limit_type(limit: Limit) -> click.IntRange | Parsed:
    if isinstance(limit, WorkerCount):
        return click.IntRange(1, MAX_WORKERS)
    return Parsed(limit.metavar, partial(limit.parse, memory=_run_memory))


def limit_options(kind: RunKind | None) -> Callable[[_Function], _Function]:
    """An option for each limit that this kind of run takes; with None, for every limit."""

    def decorate(function: _Function) -> _Function:
        for name, limit in reversed((limits_of(kind) if kind else LIMITS).items()):
            option = partial(click.option, help=limit.help(kind))
            if isinstance(limit, Switch):
                add = option(f"{limit.option}/--no{limit.option[1:]}", name)
            else:
                add = option(limit.option, name, metavar=limit.metavar, type=limit_type(limit))
            function = add(function)
        return function

    return decorate


def chosen_limits(given: dict[str, Any]) -> dict[str, Any]:
    source = click.get_current_context().get_parameter_source
    return {name: given[name] for name in LIMITS if source(name) is ParameterSource.COMMANDLINE}


def on_limit_option(when: str) -> Callable[[_Function], _Function]:
    return click.option(
        "--on-limit",
        type=click.Choice(["alert", "pause", "stop"]),
        default="alert",
        help=f"What to do when the job passes --max-total{when}. The default is only to alert.",
    )


def with_on_limit(job: Job, given: dict[str, Any]) -> Job:
    if given["on_limit"] != "alert" and not given["max_total_bytes"]:
        raise click.UsageError("--on-limit needs --max-total.")
    return replace(job, on_limit=given["on_limit"])


def _interval(text: str) -> float:
    if (seconds := parse_duration(text)) < _MIN_INTERVAL_S:
        raise InputError(f"the shortest interval is {_MIN_INTERVAL_S} s.")
    return seconds


def recording_options(function: _Function) -> _Function:
    out = click.option(
        "--out",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="The folder for the run, which must be new or empty.",
    )
    interval = click.option(
        "--interval",
        default="1",
        type=Parsed("SECONDS", _interval),
        help="The time between memory samples. The default is 1 s.",
    )
    on_alert = click.option(
        "--on-alert",
        metavar="COMMAND",
        help="A shell command to run for each alarm, with its details in GPUMON_* variables.",
    )
    alert_on = click.option(
        "--alert-on",
        type=click.Choice(["alarms", "notes"]),
        default="alarms",
        help="With notes, findings that are no threat yet are sent too. The default is alarms.",
    )
    on_end = click.option(
        "--on-end",
        metavar="COMMAND",
        help="A shell command to run when the run ends, however it does, with GPUMON_CAUSE and "
        "GPUMON_MESSAGE.",
    )
    return out(interval(on_alert(alert_on(on_end(function)))))


def inspect_option(default: str) -> Callable[[_Function], _Function]:
    return click.option(
        "--inspect",
        type=click.Choice(["auto", "off"]),
        help="With auto, a process that leaks is traced for some seconds, to find the line. "
        f"The default is {default}.",
    )


def search_options(condition: str, unit: str) -> Callable[[_Function], _Function]:
    """``condition`` starts each one's help, and ``unit`` says what a limit is counted for."""

    def option(name: str, words: str, **more: Any) -> Callable[[_Function], _Function]:
        words = f"{condition}: {words}" if condition else words[0].upper() + words[1:]
        return click.option(name, help=words, **more)

    search = option(
        "--search",
        "how candidates are chosen. model learns from each result, and with no --trials or "
        "--budget stops by itself. The default is random with those or --seed, and else grid.",
        type=click.Choice(get_args(SearchName)),
    )
    warm_start = option(
        "--warm-start",
        "the model starts from this earlier run, which may be of another GPU. May be repeated.",
        multiple=True,
        metavar="SOURCE",
        shell_complete=completion.sources,
    )
    trials = option("--trials", f"try at most N candidates{unit}.", type=count)
    budget = option("--budget", f"try candidates for this long{unit}.", type=duration)
    seed = option(
        "--seed",
        "the seed of the random order, or of the model.",
        type=click.IntRange(0, 2**63 - 1),
        metavar="N",
    )
    return lambda function: search(warm_start(trials(budget(seed(function)))))


def chosen_search(given: dict[str, Any]) -> dict[str, Any]:
    """As a request's fields."""
    named = {name: given[name] for name in ("search", "warm_start", "trials", "seed")}
    return named | {"budget_s": given["budget"]}


def request(kind: RunKind, given: dict[str, Any], limits: Limits, **own: Any) -> Request:
    """From the options that every kind of run has, and the fields that are this kind's own."""
    fields = {"spec": None, "python": "", "interval_s": given["interval"], **own}
    fields["inspect"] = given.get("inspect")
    fields |= {name: given[name] for name in ("on_alert", "alert_on", "on_end")}
    limits = replace(limits, **chosen_limits(given))
    return Request(kind=kind, cwd=str(cwd()), limits=limits, **fields)


def cwd() -> Path:
    with explaining("find the current folder"):
        return Path.cwd()


def print_detached(run: str) -> None:
    """A script gets only the run's id, and a person also the way back."""
    click.echo(printable(run))
    if os.isatty(2):
        click.echo(printable(f"To follow it: gpumon watch {shlex.quote(run)}"), err=True)


def check_viewer(detach: bool, gui: bool) -> None:
    if gui and detach:
        raise click.UsageError("Choose --gui or --detach, not both.")


def viewer_options(function: _Function) -> _Function:
    detach = click.option(
        "--detach", is_flag=True, help="Print the run's id and return, while the run goes on."
    )
    gui = click.option("--gui", is_flag=True, help="Show the run in the app.")
    return detach(gui(function))
