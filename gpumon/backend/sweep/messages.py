"""What the backend and a worker say to each other. The worker answers each task once."""

from typing import Any, Literal

import msgspec

from gpumon.backend.sampling.allocators import Allocators, ChosenGpu
from gpumon.protocol.events import Message, decode
from gpumon.protocol.records import Candidate, Finalist, Outcome, TimedBy, Timing
from gpumon.search.strategy import List, Listed


class Load(Message, frozen=True):
    """Answered by ``Ready``, or by ``Scouted`` if it is not ``pinned`` to a GPU and finds some."""

    spec: str | None
    source: bytes | None
    cwd: str
    device: str
    target: str | None
    seed: int | None
    pinned: bool
    starts_gpu: bool
    """The spec does so as it loads."""
    interval_s: float
    known: list[str] = msgspec.field(default_factory=list)
    """The names in the run's identity so far. ``Ready`` says how each of them stands now."""


class Count(Message, frozen=True):
    pass


class Crash(msgspec.Struct, frozen=True):
    """How a config has ended a worker on another shape, and how long to wait for that again."""

    signal: str | None
    patience_s: float


class Measure(Message, frozen=True):
    candidate: Candidate
    best_ms: float | None
    method: TimedBy | None = None
    gpu_limit_bytes: int | None = None
    """The most that PyTorch's allocator may reserve."""
    best_sketch: str | None = None
    """Of the output that took ``best_ms``, if that was not checked."""
    trace_folder: str | None = None
    """It runs under the tracer that is ordered there. Any other trial or final ends that trace."""
    crash: Crash | None = None


class Compare(Message, frozen=True):
    """With ``apart``, one finalist at a time is set up, and ``turns`` are those taken so far."""

    candidates: list[Candidate]
    first_ms: list[float]
    apart: bool
    method: TimedBy | None = None
    turns: list[dict[str, Any]] = msgspec.field(default_factory=list)
    gpu_limit_bytes: int | None = None
    is_cross_check: bool = False
    """Then nothing is timed: the second candidate's output is compared with the first's."""


class Granted(Message, frozen=True):
    """Answers ``Want``, ``Resting`` and a ``Variable`` that ``waits``."""


Task = Count | List | Measure | Compare


class Scouted(Message, frozen=True):
    spec: str
    gpus: list[ChosenGpu]
    starts_gpu: bool


class Ready(Message, frozen=True):
    spec: str
    kernels: list[str]
    identity: dict[str, str]
    device: Literal["cpu", "cuda", "interpreter", "target"]
    device_name: str
    timing: Timing
    code: dict[str, str] = msgspec.field(default_factory=dict)


class Refused(Message, frozen=True):
    """The worker cannot go on. With ``bad_input``, no other worker would do better."""

    message: str
    bad_input: bool


class NoContext(Message, frozen=True):
    """The worker's GPU will not have it."""

    message: str
    lacks_memory: bool


class Want(Message, frozen=True):
    access: Literal["none", "shared", "exclusive", "context"]


class Resting(Message, frozen=True):
    """The worker has freed what it can on its GPU, which nobody else is setting up on."""

    used_bytes: int
    """Of the whole GPU."""
    taken_bytes: int
    """What the allocator had reserved, above its last rest."""


class Misfit(Message, frozen=True):
    """One of its hooks does not fit its Triton."""

    hook: str
    version: str
    problem: str


class Variable(Message, frozen=True):
    """The spec has set one that may hold a secret."""

    name: str
    value: str
    waits: bool


class Counted(Message, frozen=True):
    total: int
    exact: bool


class Measured(Message, frozen=True):
    outcome: Outcome
    poisoned: bool
    gpu_need_bytes: int | None = None
    """Set if GPU memory ran out, to the least that is needed."""
    spoiled: bool = False
    """A CUDA graph's capture broke off, which may be the cause of any error."""
    loaded: dict[str, str] = msgspec.field(default_factory=dict)
    """What the task added to the worker's identity."""

    @property
    def failure(self) -> Outcome | None:
        return None if self.outcome.status == "ok" else self.outcome


class Running(Message, frozen=True):
    """Which finalist's code runs next, if only one's."""

    finalist: int | None
    turns: list[dict[str, Any]]


class Compared(Message, frozen=True):
    finalists: list[Finalist]
    poisoned: bool = False
    reference_ms: float | None = None
    failure: Outcome | None = None
    gpu_need_bytes: int | None = None
    spoiled: bool = False
    loaded: dict[str, str] = msgspec.field(default_factory=dict)
    is_comparable: bool = False
    """Whether a cross-check found that the two outputs ought to agree."""
    difference: str | None = None


Result = Measured | Compared
Answer = Counted | Listed | Result
_News = Running | Allocators | Variable | Misfit
FromWorker = Scouted | Ready | Refused | NoContext | Want | Resting | _News | Answer
ANSWER_TO = {Count: Counted, List: Listed, Measure: Measured, Compare: Compared}

_decoder: msgspec.json.Decoder[FromWorker] = msgspec.json.Decoder(FromWorker)


def decode_from_worker(line: bytes) -> FromWorker | None:
    message: FromWorker | None = decode(_decoder, line)
    return message
