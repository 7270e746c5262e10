"""Events: one JSON object a line, in the journal and on every pipe and socket.

Stored runs hold them, so a field may be added, with a default, but never renamed or removed.
"""

import re
from typing import Any, Literal, get_args

import msgspec

from gpumon.protocol.endings import RunEnding
from gpumon.protocol.inspection import Inspection, Site
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import (
    Candidate,
    Evidence,
    Finalist,
    Forecast,
    Gpu,
    Outcome,
    Remedy,
    Ruling,
    Setup,
    State,
    Verdict,
)
from gpumon.protocol.values import Real, Value, Whole, Word


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Message(Value, frozen=True, tag_field="type", tag=_snake_case):
    """A line on a stream."""


class Timed(Message, frozen=True):
    """A line of the journal. ``time_s`` counts the seconds for which the run has been live."""

    time_s: Real


class Began(Timed, frozen=True):
    """A backend took the run up, at its start or on a resume.

    Here and in other events, a ``pid`` is None where another tool's file does not give it.
    """

    unix_s: Real
    pid: Whole | None
    host: str
    memory_bytes: Whole | None = None


class Planned(Timed, frozen=True):
    """What is being searched. ``identity`` holds all that must not change under the results."""

    name: str
    spec: str
    device: str
    device_name: str
    timing: Word
    kernels: list[str]
    total: Whole
    exact: bool
    identity: dict[str, str]
    code: dict[str, str] = msgspec.field(default_factory=dict)
    """For each kernel, a digest of the spec without its search space."""
    space: Whole | None = None
    """How many candidates pass ``where``, in all shards."""
    is_space_exact: bool = False
    end: Word | None = None
    """A ``SearchEnd``: why no more than ``total`` are tried, once that is certain."""


class StateChanged(Timed, frozen=True):
    state: State
    reason: str | None = None
    bad_input: bool = False
    code: str | None = None
    """The reason, where a viewer acts on it: ``backend_died`` or ``needs_allow_changes``."""
    ending: RunEnding | None = None


class LimitsChanged(Timed, frozen=True):
    limits: Limits
    allowed_workers: Whole | None = None
    """Set while the guard, or the GPUs, hold the pool below the count that was asked for."""


class ProcessStarted(Timed, frozen=True):
    """``source`` names the process for the whole run, since PIDs are reused."""

    source: str
    pid: Whole | None
    role: Word
    name: str
    owner: str | None = None
    """The source of the worker that it descends from."""


class ProcessEnded(Timed, frozen=True):
    source: str


class WorkerChanged(Timed, frozen=True):
    """``number`` counts from 1, and passes to the worker's successor. A spare has none."""

    source: str
    phase: Word
    number: Whole | None = None
    gpu: str | None = None
    pool: Word | None = None
    """Set for the worker of another program's pool."""
    cooperative: bool = False
    """Whether such a worker can be asked to retire."""


class WarmedUp(Timed, frozen=True):
    """A process's imports, first compiles or pool's start ended just before this.

    It comes again if the process later does more of those. One that has no probe never has it.
    """

    source: str


class GpusFound(Timed, frozen=True):
    gpus: list[Gpu]
    problem: str | None = None
    note: str | None = None
    """Something that this machine cannot report, though nothing is wrong."""


class Sample(Timed, frozen=True):
    """Readings by metric, then by source, as named in ``metrics``. None is unknown."""

    values: dict[str, dict[str, Whole | Real | None]]


class TrialStarted(Timed, frozen=True):
    candidate: Candidate
    source: str
    rss_bytes: Whole | None = None


class Trial(Timed, frozen=True):
    """How a candidate ended. Each has one, which ``Retimed`` and ``CrossChecked`` may revise."""

    candidate: Candidate
    outcome: Outcome
    timing: Word
    source: str
    pid: Whole | None
    worker: Whole | None = None
    gpu: str | None = None
    rss_bytes: Whole | None = None
    throttled: str | None = None
    contended: bool | None = None
    """Whether another program used the GPU while it was timed. None where that is not known."""
    reused: bool = False
    """Its outcome was taken from an earlier run."""
    later: dict[str, Any] | None = None
    """The fields that a later release added, here or in a nested record. Each is a column."""


class RetimeStarted(Timed, frozen=True):
    kernel: str
    shape: dict[str, Any]
    source: str


class Retimed(Timed, frozen=True):
    """The fastest candidates of one kernel and shape, timed again in turns."""

    kernel: str
    shape: dict[str, Any]
    source: str
    finalists: list[Finalist]
    reference_ms: Real | None = None
    contended: bool | None = None
    of_majority: bool = False
    """Whether their output is a clear majority's, in a sweep that stopped before its vote."""


class CrossChecked(Timed, frozen=True):
    """Configs of one kernel and shape that has no reference were checked against each other."""

    kernel: str
    shape: dict[str, Any]
    rulings: list[Ruling]


class TaskDropped(Timed, frozen=True):
    """A worker is idle with no result of its own, as after a cross-check, or before a retry."""

    source: str


class LaunchBegan(Timed, frozen=True):
    """Under ``run --tune``: the results that follow are of this launch, until another begins."""

    family: str
    """A digest that a job's launch has again after a restart."""
    first_id: Whole
    ids: Whole
    label: Whole
    """A checksum of its kernel's name and its shape."""
    suffix: str
    """For that name, if another kernel's rows have the same label."""


class Notice(Timed, frozen=True):
    """An action or incident. ``message`` is a whole sentence; ``reason`` is a few words."""

    kind: str
    message: str
    reason: str | None = None
    worker: Whole | None = None
    freed_bytes: Whole | None = None
    series: str | None = None
    """Set where it announces a finding."""
    freed_gpu_bytes: Whole | None = None
    """The part of ``freed_bytes`` that was on a GPU."""
    code: str | None = None
    """The reason, where other code acts on it: ``on_request``, ``oom_killer`` or a cap's name.

    For a finding, how it was told: ``alarm``, ``note``, or ``quiet`` if only the run lists it.
    """


Level = Literal["note", "alarm"]


class Found(Timed, frozen=True):
    """A finding as it stands now. ``kind`` and ``series`` identify it for the whole run.

    It holds facts, which ``findings.kinds`` puts into words. Only a finding from an old run or
    from an exported table has a ``message`` and ``advice`` instead.
    """

    kind: str
    series: str
    message: str = ""
    advice: str = ""
    active: bool = True
    evidence: Evidence = msgspec.field(default_factory=dict)
    bytes_per_s: Real | None = None
    bytes_per_trial: Real | None = None
    forecast: Forecast | None = None
    remedy: Remedy | None = None
    pid: Whole | None = None
    """The process that leaks most."""
    facts: dict[str, Any] = msgspec.field(default_factory=dict)
    """What the words need, besides the evidence."""
    part: str | None = None
    """The title of its shard or rank, where several are read as one run."""
    level: Level | None = None
    """None in an old run, and until it is posted. ``findings.kinds.level_of`` always knows."""
    alarm_s: Real | None = None
    """When it first became an alarm."""
    alerts: Whole = 0
    """How many times it has been sent to the user."""
    has_levelled: bool = False
    """Of growth that is over: it stopped by itself, so it was no leak."""
    setup: Setup = Setup()
    sites: tuple[Site, ...] = ()
    """Where an inspection found the leak, without the stacks."""
    region: Word | None = None
    """Of growth: the kind of memory that most of it is in, if that was measured."""
    regions: dict[Word, Real] = msgspec.field(default_factory=dict)
    """The share of the growth that each kind has. ``private`` is what could not be told apart."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.series


def withdrawn(found: Found) -> Found:
    return msgspec.structs.replace(found, active=False)


class InspectionStarted(Timed, frozen=True):
    """A process has been asked to trace its allocations. ``Inspected`` follows."""

    pid: Whole
    name: str
    for_s: Real


class Inspected(Timed, frozen=True):
    inspection: Inspection


class Step(Timed, frozen=True):
    """A training step. A loss that is NaN or infinite is None, with ``non_finite``."""

    step: Whole
    run_ms: Real | None = None
    python_ms: Real | None = None
    fetch_ms: Real | None = None
    device_ms: Real | None = None
    devices: Whole | None = None
    loss: float | None = None
    used_bytes: Whole | None = None
    gflops: Real | None = None
    non_finite: bool = False


class JobEnded(Timed, frozen=True):
    """A wrapped job's command ended, by a signal if ``exit_code`` is negative."""

    exit_code: Whole
    again: bool


class Judged(Timed, frozen=True):
    """The verdicts that have changed, by metric, then by source."""

    verdicts: dict[str, dict[str, Verdict]]


class CapMeasured(Timed, frozen=True):
    """A cap has been set, or has been seen not to hold.

    The ``breach`` is ``outside`` for a process that the cap does not apply to, ``declined`` for a
    worker that cannot be replaced safely, and ``beyond`` where acting is not enough.
    """

    name: str
    breach: Word | None = None


class Stalled(Timed, frozen=True):
    """The backend has just stood still, while the run's clock went on. No budget is charged."""

    duration_s: Real


class Output(Timed, frozen=True):
    source: str
    text: str


class SegmentBegan(Timed, frozen=True):
    """The first line of a journal whose earlier lines, ``cursor`` of them, were set aside."""

    cursor: Whole


class LaterEvent(Timed, frozen=True):
    """An event of a type that a later release added. It is carried, and is not damage."""

    fields: dict[str, Any]


Event = (
    Began
    | SegmentBegan
    | Planned
    | StateChanged
    | LimitsChanged
    | ProcessStarted
    | ProcessEnded
    | WorkerChanged
    | WarmedUp
    | GpusFound
    | Sample
    | TrialStarted
    | Trial
    | RetimeStarted
    | Retimed
    | CrossChecked
    | TaskDropped
    | LaunchBegan
    | Notice
    | Found
    | Judged
    | InspectionStarted
    | Inspected
    | Step
    | JobEnded
    | CapMeasured
    | Stalled
    | Output
    | LaterEvent
)


_encoder = msgspec.json.Encoder()
_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_objects = msgspec.json.Decoder(dict[str, Any])
_TYPES = {each.__struct_config__.tag for each in get_args(Event)}


def encode(message: Value) -> bytes:
    if isinstance(message, LaterEvent):
        return _encoder.encode(message.fields | {"time_s": message.time_s}) + b"\n"
    return _encoder.encode(message) + b"\n"


def decode(decoder: "msgspec.json.Decoder[Any]", line: bytes) -> Any:
    """The message on a line, or None if the line is not one that ``decoder`` knows."""
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _unknown_fields(record: Value, fields: dict[str, Any]) -> dict[str, Any]:
    unknown = {}
    for name, value in fields.items():
        if name not in (*record.__struct_fields__, "type"):
            unknown[name] = value
        elif isinstance(inner := getattr(record, name, None), Value):
            unknown |= _unknown_fields(inner, value)
    return unknown


def decode_event(line: bytes) -> Event | None:
    line = line.removeprefix(b"\xef\xbb\xbf")
    event: Event | None = decode(_events, line)
    if isinstance(event, Trial) and len(_encoder.encode(event)) < len(line.rstrip()):
        if later := _unknown_fields(event, decode(_objects, line) or {}):
            return msgspec.structs.replace(event, later=later | (event.later or {}))
    elif event is None:
        match decode(_objects, line):
            case {"type": str(name), "time_s": int() | float() as time_s} as fields:
                if name not in _TYPES and abs(time_s) < 1e30:
                    return LaterEvent(time_s, fields)
    return event
