import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from gpumon.cli import completion, options, stopping, tables
from gpumon.errors import GpumonError, InputError
from gpumon.findings.words import inspections
from gpumon.protocol import commands
from gpumon.protocol.commands import Stop
from gpumon.protocol.inspection import DEFAULT_INSPECTION_S
from gpumon.protocol.limits import MAX_WORKERS
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_source
from gpumon.state.run import RunState
from gpumon.units import printable

_Opener = Callable[[], Source]


@click.group("ctl", subcommand_metavar="ACTION", no_args_is_help=False)
@click.argument("run", shell_complete=completion.runs_that_are(LIVE_STATES))
@click.pass_context
def command(context: click.Context, run: str) -> None:
    """Control a live run.

    RUN is the run's folder, its id from `gpumon list`, or HOST:RUN for a run on another host.
    """

    @functools.cache
    def opened() -> Source:
        return context.with_resource(contextlib.closing(open_source(run)))

    context.obj = opened
    context.meta[options.RUN_MEMORY] = lambda: _memory_of(opened())


def _memory_of(source: Source) -> int | None:
    """A percentage is of what the run has, which may be far from what this machine has."""
    if source.request.is_parent:
        raise InputError(
            f"each {source.request.part_kind} has its own memory. Give a size, such as 8G."
        )
    began = source.snapshot().began
    return began.memory_bytes if began else None


def _send(run: _Opener, order: commands.Command) -> None:
    click.echo(printable(run().send(order)))


@command.command("restart-workers")
@click.option(
    "--worker", type=click.IntRange(0, MAX_WORKERS), metavar="N", help="Restart only worker N."
)
@click.option(
    "--now", is_flag=True, help="In a sweep, do not wait. The worker's candidate is tried again."
)
@click.option(
    "--force", is_flag=True, help="Kill worker N of a job. The job may then hang or fail."
)
@click.pass_obj
def restart_workers(run: _Opener, worker: int | None, now: bool, force: bool) -> None:
    """Replace each worker when its task ends."""
    _send(run, commands.RestartWorkers(worker, now, force))


@command.command("restart-job")
@click.pass_obj
def restart_job(run: _Opener) -> None:
    """Restart a job that `gpumon run` started.

    What the job has not saved is lost, and the whole script runs again. Candidates that gpumon's
    probe has recorded are not timed again.
    """
    _send(run, commands.RestartJob())


@command.command("inspect")
@click.option("--worker", type=click.IntRange(0, MAX_WORKERS), metavar="N", help="Trace worker N.")
@click.option("--pid", type=click.IntRange(1, 2**31), metavar="PID", help="Trace this process.")
@click.option(
    "--for",
    "for_s",
    type=options.duration,
    default=f"{DEFAULT_INSPECTION_S:g}",
    help=f"For how long. The default is {DEFAULT_INSPECTION_S:g} s.",
)
@click.pass_obj
def inspect(run: _Opener, worker: int | None, pid: int | None, for_s: float) -> None:
    """Trace a process's allocations, and print the lines that keep them.

    Without --worker or --pid, it is the process that leaks, or else the largest. The process runs
    more slowly meanwhile.
    """
    if worker is not None and pid is not None:
        raise click.UsageError("Choose --worker or --pid, not both.")
    state = run().snapshot()
    if not state.parts and (reason := inspections.refusal(state, state.inspections.running)):
        raise InputError(reason)
    count = state.inspections.count
    click.echo(printable(run().send(commands.Inspect(worker, pid, for_s))), err=True)
    state = RunState(run().request)
    for batch in run().batches():
        batch.apply_to(state)
        if state.inspections.count > count and not (state.parts and state.inspections.running):
            break
    else:
        raise GpumonError("The run ended before the inspection did.")
    for event in state.inspections.latest[count - state.inspections.count :]:
        if event.inspection.problem and not state.parts:
            raise GpumonError(inspections.summary(event.inspection))
        tables.print_inspection(event.inspection)


@command.command("set")
@options.limit_options(None)
@click.pass_obj
def set_limits(run: _Opener, /, **given: Any) -> None:
    """Change the run's limits.

    The value `none` lifts any limit except --workers. The help of `tune`, `run` and `attach` says
    which limits each kind of run takes, and what they do there.
    """
    if not (changes := options.chosen_limits(given)):
        raise click.UsageError("Give a limit to set, such as --max-rss 8G.")
    _send(run, commands.SetLimits(**changes))


@command.command("pause")
@click.pass_obj
def pause(run: _Opener) -> None:
    """Pause the run.

    A sweep finishes the candidates that it has begun, and starts no more. Every process of a job
    is suspended with SIGSTOP.
    """
    _send(run, commands.Pause())


@command.command("continue")
@click.pass_obj
def go_on(run: _Opener) -> None:
    """Continue after a pause."""
    _send(run, commands.Continue())


@command.command("stop")
@click.option("--yes", is_flag=True, help="End an attached job too, without asking.")
@click.option(
    "--finals/--no-finals",
    default=None,
    help="Whether a sweep times its finalists first. Without either, a terminal is asked.",
)
@click.pass_obj
def stop(run: _Opener, yes: bool, finals: bool | None) -> None:
    """End the run.

    A sweep can be resumed later. A job that `gpumon run` started is ended. An attached job is
    ended only if you confirm it; otherwise gpumon only stops watching it.
    """
    request = run().request
    if request.job and request.kind == "attached" and not yes:
        question = f"End process {request.job.pid} and its children too?"
        yes = sys.stdin.isatty() and click.confirm(question, err=True)
        if not yes:
            click.echo("Only detaching. To end the job as well, use: stop --yes", err=True)
    if finals is None and not (request.job or yes) and stopping.is_attended():
        finals = stopping.wants_finals(run().snapshot())
    _send(run, Stop(end_job=yes or request.kind == "wrapped", after_finals=bool(finals)))
    for _ in run().batches() if finals else ():  # they end when the run does
        pass


@command.command("detach")
@click.pass_obj
def detach(run: _Opener) -> None:
    """Stop watching a job, and leave it running."""
    if run().request.job is None:
        raise click.UsageError("A sweep cannot go on without gpumon. Use stop.")
    _send(run, Stop())
