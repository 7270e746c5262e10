"""What the backend and a worker say to each other. The worker answers each task once."""

from typing import Literal

import msgspec

from gpumon.protocol import Message, decode
from gpumon.records import Candidate, Finalist, Outcome, Timing, Value


class Load(Message, frozen=True):
    """Answered by ``Ready``. A worker that is not ``pinned`` only finds out which device to use."""

    spec: str | None
    source: bytes | None
    cwd: str
    device: str
    target: str | None
    seed: int | None
    pinned: bool
    interval_s: float


class Count(Message, frozen=True):
    pass


class List(Message, frozen=True):
    position: int
    count: int


class Measure(Message, frozen=True):
    candidate: Candidate
    best_ms: float | None


class Compare(Message, frozen=True):
    """With ``apart``, only one finalist at a time is set up."""

    candidates: list[Candidate]
    first_ms: list[float]
    apart: bool


class Granted(Message, frozen=True):
    """Answers ``Want``."""


Task = Count | List | Measure | Compare


class ChosenGpu(Value, frozen=True):
    uuid: str
    name: str
    environment: dict[str, str]
    vendor: Literal["nvidia", "amd"]
    bus: str | None
    total_bytes: int | None


class Ready(Message, frozen=True):
    spec: str
    kernels: list[str]
    identity: dict[str, str]
    device: Literal["cpu", "cuda", "interpreter", "target"]
    device_name: str
    timing: Timing
    gpus: list[ChosenGpu]


class Refused(Message, frozen=True):
    """The worker cannot go on. With ``bad_input``, no other worker would do better."""

    message: str
    bad_input: bool


class Want(Message, frozen=True):
    access: Literal["none", "shared", "exclusive"]


class Allocators(Message, frozen=True):
    """Sent at any time: PyTorch's figures by device number, then by metric."""

    devices: dict[int, dict[str, int | None]]


class Counted(Message, frozen=True):
    total: int
    exact: bool


class Listed(Message, frozen=True):
    candidates: list[Candidate]
    position: int | None


class Measured(Message, frozen=True):
    outcome: Outcome
    poisoned: bool


class Running(Message, frozen=True):
    """Which finalist's code runs next, if only one's."""

    finalist: int | None


class Compared(Message, frozen=True):
    finalists: list[Finalist]
    poisoned: bool = False
    reference_ms: float | None = None
    failure: Outcome | None = None


Answer = Counted | Listed | Measured | Compared
FromWorker = Ready | Refused | Want | Running | Allocators | Answer
ANSWER_TO = {Count: Counted, List: Listed, Measure: Measured, Compare: Compared}

_decoder: msgspec.json.Decoder[FromWorker] = msgspec.json.Decoder(FromWorker)


def decode_from_worker(line: bytes) -> FromWorker | None:
    message: FromWorker | None = decode(_decoder, line)
    return message
