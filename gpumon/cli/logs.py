import contextlib
import itertools
from collections.abc import Iterator

import click

from gpumon.cli import completion
from gpumon.cli.report import warn_of_damage
from gpumon.formats.exports.cleaning import Cleaner
from gpumon.protocol.events import Output, ProcessStarted, WorkerChanged
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_source
from gpumon.state.processes import Processes
from gpumon.state.run import RunState
from gpumon.units import printable
from gpumon.views import output

_Piece = tuple[str, Output]


def _from_the_start(source: Source, state: RunState) -> Iterator[_Piece]:
    """A state keeps only the latest pieces."""
    processes = Processes()
    labels = {f"{part.label}/": f"{part.label}, " for part in state.parts}
    for event in source.events(samples=False, trials=False):
        if isinstance(event, ProcessStarted | WorkerChanged):
            processes.apply(event)
        elif isinstance(event, Output):
            part = labels.get(event.source[: event.source.rfind("/") + 1], "")
            process = processes.known.get(event.source)
            yield part + (process.label if process else "job"), event


def _states(source: Source) -> Iterator[RunState]:
    """Once the past has been read, and then after each batch of news."""
    state = RunState(source.request)
    for batch in source.batches():
        batch.apply_to(state)
        if batch.current:
            yield state
    state.lose_backend()
    yield state


def _pieces(source: Source, state: RunState, told: int) -> Iterator[_Piece]:
    latest = state.log.outputs
    if (first := state.log.output_count - len(latest)) > told:
        yield from itertools.islice(_from_the_start(source, state), told, first)
    yield from latest[max(0, told - first) :]


@click.command("logs")
@click.argument("run", shell_complete=completion.sources)
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the run ends.")
def command(run: str, follow: bool) -> None:
    """Print what a run's job or workers printed.

    Where several did, each line says which. Secrets are hidden, and escape codes are left out.
    """
    with contextlib.closing(open_source(run)) as source:
        request, told = source.request, 0
        secrets = Cleaner(request, source.origin).secrets  # an earlier release hid fewer
        is_alone = request.job and not request.job.tune and not request.is_parent
        for state in _states(source) if follow else [source.snapshot()]:
            for who, piece in _pieces(source, state, told):
                text = secrets.hide(piece.text)
                lines = (f"{who}: {line}\n" for line in text.splitlines())
                click.echo(printable(text if is_alone else "".join(lines)), nl=False)
            told = max(told, state.log.output_count)
        warn_of_damage(source)
    if told:
        note = output.gaps(state)
    elif source.origin.id is None and not state.parts:
        note = f"{run} is another tool's file, and holds no job's output."
    else:
        note = output.why_empty(state, source.is_copy or source.origin.is_archive)
    if note:
        click.echo(f"gpumon: {printable(note)}", err=True)
