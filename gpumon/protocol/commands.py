"""What a viewer and a backend say to each other, besides events.

A backend opens a stream with ``Hello``. A viewer sends ``Follow`` with the number of journal lines
that it already has, and gets the rest as they are written.
"""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from gpumon.protocol.events import Event, Message, decode, decode_event
from gpumon.protocol.inspection import DEFAULT_INSPECTION_S
from gpumon.protocol.limits import VALUE_TYPES, Limits

VERSION = 1


class Hello(Message, frozen=True):
    protocol: int
    run_id: str
    pid: int


class CaughtUp(Message, frozen=True):
    """Everything that was in the journal when ``Follow`` arrived has been sent."""


class Behind(Message, frozen=True):
    """The viewer's next lines were set aside. It reads them from the folder, and follows again."""


class Reply(Message, frozen=True):
    """The answer to a command. Commands are answered in order."""

    ok: bool
    message: str


class Follow(Message, frozen=True):
    cursor: int


class RestartWorkers(Message, frozen=True):
    worker: int | None = None
    now: bool = False
    force: bool = False
    """Kill another program's worker, whatever that does to its pool."""


# The worker count can be changed, but not lifted.
_OptionalLimits: Any = msgspec.defstruct(
    "_OptionalLimits",
    [(name, hint | UnsetType, UNSET) for name, hint in (VALUE_TYPES | {"workers": int}).items()],
    bases=(Message,),
)


class SetLimits(_OptionalLimits):  # type: ignore[misc]
    """Has the fields of ``Limits``. A limit that is left out stays as it is, and null lifts it."""

    @property
    def changes(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if value is not UNSET}

    def applied_to(self, limits: Limits) -> Limits:
        return msgspec.structs.replace(limits, **self.changes)


class Pause(Message, frozen=True):
    pass


class Continue(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    """With ``interrupted_by``, the run ends as interrupted: nobody chose to stop it.

    Another program's job goes on, unless ``end_job`` is set.
    """

    interrupted_by: str | None = None
    end_job: bool = False
    after_finals: bool = False
    """A sweep starts no more candidates, and times its finalists first."""
    will_go_on: bool = False
    """Whatever interrupts it is about to start it again, so nothing has died."""


class RestartJob(Message, frozen=True):
    pass


class Inspect(Message, frozen=True):
    """Trace one process's allocations. If none is named, the one that leaks, or the largest."""

    worker: int | None = None
    pid: int | None = None
    for_s: float = DEFAULT_INSPECTION_S


Command = RestartWorkers | SetLimits | Pause | Continue | Stop | RestartJob | Inspect
FromBackend = Event | Hello | CaughtUp | Behind | Reply

_from_backend: msgspec.json.Decoder[FromBackend] = msgspec.json.Decoder(FromBackend)
_from_viewer: msgspec.json.Decoder[Command | Follow] = msgspec.json.Decoder(Command | Follow)


def decode_from_backend(line: bytes) -> FromBackend | None:
    message: FromBackend | None = decode(_from_backend, line)
    return message or decode_event(line)


def decode_from_viewer(line: bytes) -> Command | Follow | None:
    message: Command | Follow | None = decode(_from_viewer, line)
    return message
