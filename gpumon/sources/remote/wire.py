"""What a viewer and ``gpumon serve`` say to each other: JSON, one object a line.

The server opens with ``Serving``. The viewer numbers each question that it asks, and the answers,
which are interleaved, are each some items and an ``End``. The server stays at most ``WINDOW``
items ahead of the reader of an answer, so one slow reader holds up no other, and no queue grows.
"""

import msgspec
from msgspec import Raw

from gpumon.protocol.commands import VERSION, Command
from gpumon.protocol.events import Message
from gpumon.protocol.records import Attachment, Request
from gpumon.protocol.values import Value
from gpumon.runlog import packing
from gpumon.runlog.damage import Damage
from gpumon.runlog.source import Origin

VERSIONS = [2, VERSION, packing.VERSION]
"""Of these messages, of events and commands, and of a packed state."""
UNDERSTOOD = [VERSIONS, [2, 1, 1], [1, 1, 1]]
"""A viewer reads older hosts, whose trials lack columns and whose states are in the old shape."""
WINDOW = 8
BEAT_S = 2.0
PART_BYTES = 48 << 10
MAX_FRAME_BYTES = 1 << 20
MAX_ITEM_BYTES = 64 << 20
"""Both as it travels and once it is inflated."""


class Serving(Message, frozen=True):
    """This line must keep its shape, so that any two releases can tell that they differ."""

    versions: list[int]
    release: str
    """Its version, and then advice, which the first viewers print as they refuse a newer host."""


class Frame(Message, frozen=True):
    """Frames are counted, so one that a shell's chatter has garbled is missed."""

    serial: int


class Beat(Frame, frozen=True):
    """The link is alive."""


class Item(Frame, frozen=True):
    call: int
    value: Raw


class Chunk(Frame, frozen=True, tag="part"):
    """A piece of an item that is large, or is not JSON."""

    call: int
    data: bytes
    last: bool
    deflated: bool


class Damaged(Frame, frozen=True):
    call: int
    damage: Damage


class End(Frame, frozen=True):
    call: int
    error: str | None = None
    bad_input: bool = False


class Named(Value, frozen=True):
    """A source, which the server opens again if it has not yet on this link."""

    key: int
    name: str
    limit_bytes: int | None = None
    id: str | None = None
    """What its id must be."""


class OfRun(Message, frozen=True):
    run: Named


class Open(OfRun, frozen=True):
    """Answered by ``Opened``, as are the three that follow."""


class Resume(OfRun, frozen=True):
    allow_changes: bool


class Start(OfRun, frozen=True):
    request: Request
    command: list[str]


class Attach(OfRun, frozen=True):
    attachment: Attachment


class Opened(Value, frozen=True):
    origin: Origin
    request: Request
    is_resumable: bool


class Batches(OfRun, frozen=True):
    """Answered by ``News``. With no cursor, the first has a state."""

    cursor: int | None


class News(Value, frozen=True):
    cursor: int
    current: bool
    events: list[Raw] = msgspec.field(default_factory=list)
    has_state: bool = False
    """Whether the next item is the packed state that comes before these events."""
    link: str | None = None


class Had(msgspec.Struct):
    """The part of an answer that came before a drop. Shards may merge in another order after it."""

    count: int = 0
    checksum: int = 0


class Events(OfRun, frozen=True):
    """Answered by ``Stretch``."""

    samples: bool
    trials: bool
    had: Had


class Stretch(Value, frozen=True):
    events: list[Raw]
    checksum: int
    """Of every event up to its end."""


class Tables(OfRun, frozen=True):
    """Answered by Parquet files, of just the trials in this range of numbers."""

    first: int
    stop: int | None
    had: Had


class Zoom(OfRun, frozen=True):
    """Answered by a packed ``Closeup``, or by nothing."""

    start_s: float
    end_s: float
    kernels: list[str]


class Order(OfRun, frozen=True):
    command: Command


class ListRuns(Message, frozen=True):
    pass


class Describe(Message, frozen=True):
    pass


class Surveys(Message, frozen=True):
    pass


class Complete(Message, frozen=True):
    path: str


Opening = Open | Resume | Start | Attach
Reading = Batches | Events | Tables | Zoom | Order
Question = Opening | Reading | ListRuns | Describe | Surveys | Complete


class Ask(Message, frozen=True):
    call: int
    question: Raw
    """A ``Question``. One that the server does not know costs only its own call."""


class More(Message, frozen=True):
    """An item has been read."""

    call: int


class Cancel(Message, frozen=True):
    call: int


class Release(Message, frozen=True):
    key: int


FromServer = Beat | Item | Chunk | Damaged | End
FromViewer = Ask | More | Cancel | Release
