"""The limits that a user sets on a run. The fields of ``Limits`` are the one table of them.

The command line's options, the window's fields, ``SetLimits``, the report and the messages are all
made from that table. A new limit is a field there, and the code that enforces it.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

import msgspec

from gpumon import units
from gpumon.protocol.values import Real, Value, Whole

MAX_WORKERS = 256
DEFAULT_TIMEOUT_S = 300.0
CAPS = {
    "max_rss": "max_rss_bytes",
    "max_tasks": "max_tasks",
    "max_gpu_memory": "max_gpu_memory",
    "max_total": "max_total_bytes",
}
"""The limits whose effect is measured. A notice of what was done for one has its name as a code."""
_MILLION = 10**6

RunKind = Literal["sweep", "wrapped", "attached"]
HostMemory = Callable[[], int | None]
"""Gives the memory of the run's machine, which a percentage is a share of."""


class Size(Value, frozen=True):
    """Bytes, or a share of something whose size only the backend knows."""

    bytes: Whole | None = None
    share: Real | None = None

    def of(self, whole_bytes: int | None) -> int | None:
        return round(self.share * whole_bytes) if self.share and whole_bytes else self.bytes


class Limit(msgspec.Struct, frozen=True, eq=False):
    """How a limit is offered to the user. Each subclass is a type of value."""

    metavar: ClassVar[str] = "N"
    option: str
    label: str
    """In the window. ``&`` marks its key."""
    noun: str
    """In a sentence."""
    purpose: str
    """What is true of the limit in every kind of run."""
    kinds: dict[RunKind, str]
    """The kinds of run that take the limit, and what else is true in each."""
    hint: str = "no limit"
    """What its empty field says in a dialog."""
    panel_hint: str | None = "no limit"
    """The same in the narrow workers panel. None leaves the limit out of the panel."""

    def help(self, kind: RunKind | None) -> str:
        return f"{self.purpose} {self.kinds.get(kind, '') if kind else ''}".strip()

    def parse(self, text: str, memory: HostMemory) -> Any:
        return None if units.is_none(text) else self._parse(text, memory)

    def _parse(self, text: str, memory: HostMemory) -> Any:
        return units.parse_count(text)

    def format(self, value: Any) -> str:
        """As ``parse`` reads it."""
        return str(value)

    def phrase(self, value: Any) -> str:
        return f"{self.noun} {self.format(value)}" if value else f"no {self.noun}"

    def reported(self, name: str, value: Any) -> dict[str, Any]:
        return {name: value}


class CountLimit(Limit, frozen=True):
    def phrase(self, value: int | None) -> str:
        return super().phrase(value and f"{value:,}")


class WorkerCount(Limit, frozen=True):
    def phrase(self, value: int | None) -> str:
        return f"{value} {self.noun}{'' if value == 1 else 's'}"


class Switch(Limit, frozen=True):
    def phrase(self, value: bool) -> str:
        return f"{self.noun} {'on' if value else 'off'}"


class TimeLimit(Limit, frozen=True):
    metavar = "DURATION"

    def _parse(self, text: str, memory: HostMemory) -> float:
        return units.parse_duration(text)

    def format(self, value: float) -> str:
        return units.format_duration(value)


class HostMemoryLimit(Limit, frozen=True):
    metavar = "SIZE"

    def _parse(self, text: str, memory: HostMemory) -> int:
        return units.parse_memory(text, memory() if "%" in text else None)

    def format(self, value: int) -> str:
        return units.format_size(value)


class GpuMemoryLimit(Limit, frozen=True):
    metavar = "SIZE"

    def _parse(self, text: str, memory: HostMemory) -> Size:
        if "%" in text:
            return Size(share=units.parse_size(text, _MILLION) / _MILLION)
        return Size(units.parse_memory(text))

    def format(self, value: Size) -> str:
        return f"{value.share * 100:g}%" if value.share else units.format_size(value.bytes)

    def reported(self, name: str, value: Size | None) -> dict[str, Any]:
        stem, size = name.removesuffix("_memory"), value or Size()
        return {f"{stem}_bytes": size.bytes, f"{stem}_share": size.share}


_CAP: dict[RunKind, str] = {
    "sweep": "A worker that reaches 1.5 times this size is killed at once.",
    "wrapped": "A job's worker is never killed for its size.",
}


class Limits(Value, frozen=True):
    """What a user can change while a run is live. None is no limit, or the default count.

    Stored runs hold these names. The window lays its fields out in this order.
    """

    workers: Annotated[
        int | None,
        WorkerCount(
            "--workers",
            "&Workers",
            "worker",
            "The number of worker processes.",
            {
                "sweep": "The default depends on the device and on the number of cores.",
                "wrapped": "It sizes tinygrad's and Inductor's pools each time the job starts.",
            },
            hint="automatic",
            panel_hint="its own",
        ),
    ] = None
    max_rss_bytes: Annotated[
        Whole | None,
        HostMemoryLimit(
            "--max-rss",
            "Max &RSS",
            "max RSS",
            "Replace a worker whose RSS is over this size, when its task ends.",
            _CAP,
            hint="no limit, or such as 8G",
        ),
    ] = None
    max_tasks: Annotated[
        int | None,
        CountLimit(
            "--max-tasks",
            "&Max tasks",
            "max tasks",
            "Replace a worker after this many tasks.",
            {"sweep": "A task is one candidate.", "wrapped": ""},
        ),
    ] = None
    timeout_s: Annotated[
        Real | None,
        TimeLimit(
            "--timeout",
            "Time&out",
            "timeout",
            "The time allowed for one candidate.",
            {
                "sweep": f"The default is {units.format_duration(DEFAULT_TIMEOUT_S)}.",
                "wrapped": "If a restart is left, the job is then restarted without the candidate.",
            },
            panel_hint=None,
        ),
    ] = None
    max_gpu_memory: Annotated[
        Size | None,
        GpuMemoryLimit(
            "--max-gpu-memory",
            "Max GP&U",
            "max GPU memory",
            "Replace a worker whose GPU memory is over this size, when its task ends. "
            "A percentage is a share of the worker's GPU.",
            _CAP,
            hint="no limit, or such as 80%",
        ),
    ] = None
    max_total_bytes: Annotated[
        Whole | None,
        HostMemoryLimit(
            "--max-total",
            "Ma&x total",
            "max total",
            "The host memory that all of the run's processes may use together. "
            "The default is what the machine or its cgroup allows.",
            {"sweep": "", "wrapped": "", "attached": "gpumon alerts as the job nears this size."},
            hint="what the machine allows",
            panel_hint="all",
        ),
    ] = None
    guard: Annotated[
        bool,
        Switch(
            "--guard",
            "&Guard",
            "the guard",
            "Free memory as the run nears its max total. The guard is on by default.",
            {
                "sweep": "It replaces workers and shrinks the pool, also when a GPU is full.",
                "wrapped": "It replaces workers near a max total that you have set, and restarts "
                "the job at the limit if a restart is left.",
            },
            hint="free memory before the run reaches Max total",
        ),
    ] = True
    stateless_workers: Annotated[
        bool,
        Switch(
            "--stateless-workers",
            "Stateless wor&kers",
            "stateless workers",
            "Promise that no result depends on what a pool's worker keeps between tasks, and that "
            "its initializer may run again.",
            {"wrapped": "Without it, gpumon replaces only the workers that it can show are safe."},
            hint="any pool's worker may be replaced",
            panel_hint=None,
        ),
    ] = False

    @property
    def caps(self) -> dict[str, Any]:
        """The values of those that are set, by their names in a report."""
        return {name: value for name, field in CAPS.items() if (value := getattr(self, field))}

    @property
    def for_probes(self) -> dict[str, int | None]:
        """As the control file has them."""
        return {
            "max_rss_bytes": self.max_rss_bytes,
            "max_tasks": self.max_tasks,
            "capped": bool(self.caps),
            "stateless_workers": self.stateless_workers,
        }

    def phrases(self) -> list[str]:
        return [limit.phrase(getattr(self, name)) for name, limit in LIMITS.items()]

    def as_options(self) -> list[str]:
        """The limits that are set, as options. A switch is left out."""
        return [
            f"{limit.option} {limit.format(value)}"
            for name, limit in LIMITS.items()
            if (value := getattr(self, name)) and not isinstance(limit, Switch)
        ]

    def reported(self) -> dict[str, Any]:
        """As ``report --json`` has them."""
        parts = (limit.reported(name, getattr(self, name)) for name, limit in LIMITS.items())
        return {key: value for part in parts for key, value in part.items()}


_HINTS = get_type_hints(Limits, include_extras=True)
LIMITS: dict[str, Limit] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
VALUE_TYPES: dict[str, Any] = {name: hint.__origin__ for name, hint in _HINTS.items()}


def option_of(cap: str) -> str:
    """A cap's option. Its name may come from a later release's run."""
    return f"--{cap.replace('_', '-')}"


def limits_of(kind: RunKind) -> dict[str, Limit]:
    """The limits that a kind of run takes."""
    return {name: limit for name, limit in LIMITS.items() if kind in limit.kinds}
