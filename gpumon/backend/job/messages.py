"""What a probe inside a job says. Nothing is ever said back: it reads two files instead."""

from typing import Any

import msgspec
from msgspec import UNSET

from gpumon.backend.messages import Allocators
from gpumon.protocol import Message, decode
from gpumon.records import PoolKind, Status, Timing, Value


class Hello(Message, frozen=True):
    python: str
    pid: int | None = None


class Hooked(Message, frozen=True):
    tuner: str
    version: str | None = None
    problem: str | None = None


class Start(Message, frozen=True):
    id: int
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    key: str | None = None
    """It stands for the kernel's source, its tuning key, the config and the device."""
    device: str | None = None


class End(Message, frozen=True):
    id: int
    status: Status
    timing: Timing = "measured"
    time_ms: float | None = None
    spread_ms: float | None = None
    compile_ms: float | None = None
    error: str | None = None
    fatal: bool = False
    result: Any = UNSET


class Replayed(Message, frozen=True):
    pass


class Worker(Message, frozen=True):
    pool: PoolKind


class Compiling(Value, frozen=True):
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    key: str | None = None


class Task(Message, frozen=True):
    busy: bool
    compiling: Compiling | None = None
    """The candidate that a pool's worker is on, which its parent has not started yet."""


class Retired(Message, frozen=True):
    pid: int
    reason: str
    rss_bytes: int | None = None


class Warned(Message, frozen=True, tag="warning"):
    kind: str
    message: str


class Dropped(Message, frozen=True):
    count: int


FromProbe = (
    Hello
    | Hooked
    | Start
    | End
    | Replayed
    | Worker
    | Task
    | Retired
    | Allocators
    | Warned
    | Dropped
)
_decoder: msgspec.json.Decoder[FromProbe] = msgspec.json.Decoder(FromProbe)


def decode_from_probe(line: bytes) -> FromProbe | None:
    message: FromProbe | None = decode(_decoder, line)
    return message
