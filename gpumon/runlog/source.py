"""Anything that reads as a run: a folder, an archive, another tool's log, shards, another host."""

import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpumon.errors import InputError
from gpumon.protocol.commands import Command
from gpumon.protocol.events import Event, Trial
from gpumon.protocol.records import Request
from gpumon.protocol.values import Value
from gpumon.runlog.damage import Damage
from gpumon.runlog.folder import RunFolder

if TYPE_CHECKING:
    from gpumon.state.curves import Closeup
    from gpumon.state.run import RunState

_SNAPSHOT_PATIENCE_S = 3.0


class Origin(Value, frozen=True):
    id: str | None
    """None for another tool's log."""
    place: str
    """What opens it again: an absolute path, or ``HOST:RUN``."""
    name: str
    """What to call it until its plan is known."""
    created_unix_s: float | None = None
    title: str = ""
    """The name that the user gave it, which comes before any other."""
    note: str = ""
    provenance: dict[str, str] = msgspec.field(default_factory=dict)
    is_listed: bool = False
    """Whether its id opens it on this machine."""
    is_archive: bool = False

    @property
    def handle(self) -> str:
        """For a command that is suggested to the user."""
        return shlex.quote(self.id if self.id and self.is_listed else self.place)

    def name_in(self, state: "RunState") -> str:
        return self.title or (state.plan.name if state.plan else self.name)


@dataclass(frozen=True)
class Batch:
    events: list[Event] = field(default_factory=list)
    current: bool = False
    """Whether the past has been read, so that later events are news."""
    cursor: int = 0
    """Where to go on from after this batch."""
    state: "RunState | None" = None
    """It stands for all that came before ``events``, and is the reader's to keep."""
    link: str | None = None
    """What is wrong with the link to a run that is elsewhere, for as long as something is."""

    def apply_to(self, state: "RunState") -> None:
        if self.state:
            state.become(self.state)
        for event in self.events:
            state.apply(event)


class Source(ABC):
    """Its methods may be called at once from several threads, and may raise ``GpumonError``."""

    def __init__(self, origin: Origin, request: Request) -> None:
        self.origin, self.request = origin, request
        self.damage = Damage()
        """What reading it has skipped so far."""
        self.path: Path | None = None
        """The folder on this machine that holds it whole, if one does."""
        self.is_copy = False
        """Whether that folder is only a file's temporary form."""

    @property
    def own_folder(self) -> RunFolder | None:
        """Its folder on this machine, if that is the user's to resume, name or delete."""
        return None

    def _keep_up_with_folder(self) -> None:
        """Have ``path`` and ``origin`` say where a folder that was moved is now."""
        if (folder := self.own_folder) and folder.path != self.path and not folder.is_deleted():
            self.path = folder.path
            self.origin = msgspec.structs.replace(
                self.origin, place=str(self.path), is_listed=False
            )

    @abstractmethod
    def batches(self, cursor: int | None = None) -> Iterator[Batch]:
        """The run as it goes on. Yields at least every second or so, and ends when the run has.

        With no cursor, it may begin with a state in place of the distant past.
        """

    @abstractmethod
    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[Event]:
        """Every event so far, in order, in bounded memory. Leaving a kind out saves its time."""

    def events_since(self, start_s: float, samples: bool, trials: bool) -> Iterator[Event]:
        """The same, but the samples and trials before ``start_s`` may be left out."""
        return self.events(samples=samples, trials=trials)

    def trial_tables(self, numbers: range | None = None) -> Iterator[Any]:
        """The trials so far, as Arrow tables of ``trial_table.SCHEMA``, in bounded memory.

        Given ``numbers``, tables that have none of those trials may be left out.
        """
        from gpumon.runlog.past.trial_table import tables_of

        return tables_of(self.events(samples=False))

    def pieces(self) -> list["Source"]:
        """Its shards or ranks that have begun, or else itself."""
        return [self]

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> "Closeup | None":
        """What a state has thinned out of a stretch. ``kernels`` numbers the dots."""
        return None

    def send(self, command: Command) -> str:
        """Have a live run carry out a command, and return what it answered."""
        raise InputError(f"{self.origin.place} is a record of a run, and takes no commands.")

    def close(self) -> None:  # noqa: B027
        """Let go of any link. The run is not affected."""

    def trial(self, number: int) -> Trial | None:
        from gpumon.runlog.past.arrow_tables import rows_between
        from gpumon.runlog.past.trial_table import to_trials

        for table in self.trial_tables(range(number, number + 1)):
            if len(row := rows_between(table, "trial", number, number)):
                try:
                    return to_trials(row)[0]
                except ValueError as error:
                    raise InputError(f"Trial {number:,} is damaged: {error}.") from None
        return None

    def snapshot(self) -> "RunState":
        """The run as it stands now."""
        from gpumon.state.run import RunState  # a wrapped job must not wait for it

        state, quiet_since_s = RunState(self.request), time.monotonic()
        for batch in self.batches():
            batch.apply_to(state)
            if batch.events or batch.state:
                quiet_since_s = time.monotonic()
            if batch.current or time.monotonic() - quiet_since_s > _SNAPSHOT_PATIENCE_S:
                return state
        state.lose_backend(has_died=not self.is_copy)
        return state
