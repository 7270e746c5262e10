"""What a probe inside a job says. Nothing is ever said back: it reads files instead."""

from typing import Any

import msgspec
from msgspec import UNSET

from gpumon.backend.sampling.allocators import Allocators
from gpumon.protocol.events import Message, decode
from gpumon.protocol.records import Status, TimedLaunch, Timing
from gpumon.protocol.values import Value


class ProbeHello(Message, frozen=True, tag="hello"):
    python: str
    pid: int | None = None


class VariableSet(Message, frozen=True, tag="variable"):
    """One from the environment that may be a secret. It must never be stored or logged."""

    entry_hex: str
    """Of ``NAME=value``."""

    def __repr__(self) -> str:
        return "VariableSet(...)"

    def read(self) -> dict[str, str]:
        try:
            name, _, value = bytes.fromhex(self.entry_hex).decode(errors="replace").partition("=")
        except ValueError:
            return {}
        return {name: value}


class Hooked(Message, frozen=True):
    tuner: str
    version: str | None = None
    problem: str | None = None


class Warming(Message, frozen=True):
    """It is importing, or one of its first compiles has begun or ended."""

    is_compiling: bool | None = None


class CandidateStarted(Message, frozen=True, tag="start"):
    id: int
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    key: str | None = None
    """It stands for the kernel's source, its tuning key, the config and the device."""
    device: str | None = None
    launches: list[TimedLaunch] | None = None


class CandidateEnded(Message, frozen=True, tag="end"):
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


class WinnerTried(Message, frozen=True, tag="winner"):
    """Under ``--winners``. With no ``problem``, the kernel was launched with one."""

    kernel: str
    problem: str | None = None


class PoolWorker(Message, frozen=True, tag="worker"):
    pool: str
    rss_bytes: int | None = None
    """Before its first task."""


class Keeper(Message, frozen=True):
    """It runs no tasks itself, and forks each of a pool's successive workers."""


class Compiling(Value, frozen=True):
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    key: str | None = None


class PoolTask(Message, frozen=True, tag="task"):
    busy: bool
    compiling: Compiling | None = None
    """The candidate that a pool's worker is on, which its parent has not started yet."""


class Retired(Message, frozen=True):
    pid: int
    reason: str
    rss_bytes: int | None = None


class Kept(Message, frozen=True):
    """A worker was due to retire, but could not be replaced safely."""

    pid: int
    reason: str
    why: str
    remedy: str = "none"


class Warned(Message, frozen=True, tag="warning"):
    kind: str
    message: str


class Launch(Message, frozen=True):
    """Under --tune: the job waits for the launch in this folder to be tuned."""

    folder: str


class LaunchKept(Message, frozen=True):
    """One that gpumon's workers did not tune, which the job tunes itself if ``is_tuned``."""

    kernel: str
    reason: str
    is_tuned: bool


class KernelLaunched(Message, frozen=True):
    """Under --kernel, once for each kernel."""

    kernel: str


class MessagesDropped(Message, frozen=True, tag="dropped"):
    count: int


OfLaunch = Launch | LaunchKept | KernelLaunched
FromProbe = (
    ProbeHello
    | OfLaunch
    | VariableSet
    | Hooked
    | Warming
    | CandidateStarted
    | CandidateEnded
    | Replayed
    | WinnerTried
    | PoolWorker
    | PoolTask
    | Keeper
    | Retired
    | Kept
    | Allocators
    | Warned
    | MessagesDropped
)
_decoder: msgspec.json.Decoder[FromProbe] = msgspec.json.Decoder(FromProbe)


def decode_from_probe(line: bytes) -> FromProbe | None:
    message: FromProbe | None = decode(_decoder, line)
    return message
