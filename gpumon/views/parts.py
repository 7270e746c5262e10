"""A merged run's parts: how each shard, rank or source stands, and where."""

from gpumon.state.parts import Part
from gpumon.state.run import RunState
from gpumon.units import format_duration
from gpumon.views import wording
from gpumon.views.columns import Column, figure, share

_TONES = {
    "failed": "bad",
    "interrupted": "warn",
    "paused": "warn",
    "queued": "muted",
    "absent": "muted",
}


def title(state: RunState) -> str:
    return f"{state.parts[0].kind.capitalize()}s" if state.parts else "Shards"


def _progress(part: Part) -> str:
    if part.total:
        return f"{part.done:,} / {part.total:,}"
    return f"{part.done:,}" if part.done else ""


COLUMNS: list[Column[Part]] = [
    Column("Part", lambda part: part.label, order=lambda part: part.index),
    Column(
        "State", lambda part: wording.part_state(part.state), tone=lambda p: _TONES.get(p.state)
    ),
    Column("Host", lambda part: part.host or "", optional=True),
    Column(
        "Trials",
        _progress,
        lambda part: part.done,
        optional=True,
        bar=lambda part: share(part.done, part.total),
    ),
    Column(
        "Failed",
        lambda part: f"{part.failed:,}" if part.failed else "",
        lambda part: part.failed,
        lambda part: "bad",
        optional=True,
    ),
    figure(
        "Left",
        lambda part: max(1, round(part.left_s)) if part.left_s else None,
        format_duration,
        unknown="",
        optional=True,
        in_reports=False,
    ),
    figure(
        "Memory",
        lambda part: part.total_bytes,
        optional=True,
        bar=lambda part: share(part.total_bytes, part.limit_bytes),
    ),
    figure("Peak", lambda part: part.peak_total_bytes, optional=True),
    figure(
        "Limit",
        lambda part: part.limit_bytes,
        optional=True,
        help="The tightest of its job's cgroup, its machine and --max-total.",
    ),
    Column("Device", lambda part: part.device or "", optional=True),
    Column(
        "Detail",
        lambda part: " ".join((part.reason or "").split()),
        tone=lambda part: "muted",
        long="prose",
    ),
]
