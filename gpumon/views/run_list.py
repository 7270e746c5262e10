"""The columns of a list of runs, by which ten can be triaged without opening one."""

import textwrap

from gpumon.protocol.endings import ABNORMAL
from gpumon.runlog.listing import ListedRun
from gpumon.units import format_date, format_duration
from gpumon.views.columns import Column, figure, share

_NOTE_WIDTH = 70


def _health_tone(run: ListedRun) -> str:
    is_live = run.state in ("running", "paused")
    return "good" if not run.level else "bad" if run.level == "alarm" and is_live else "warn"


def _state_tone(run: ListedRun) -> str | None:
    """Green only for one that is known to be well."""
    if run.state == "running":
        return _health_tone(run) if run.health else None
    if run.state in ("paused", "interrupted"):
        return "warn"
    return "bad" if run.state == "failed" or run.cause in ABNORMAL else None


def _left(seconds: float) -> str:
    return format_duration(max(1, round(seconds)) if seconds < 60 else round(seconds / 60) * 60)


COLUMNS: list[Column[ListedRun]] = [
    Column("Name", lambda run: run.name),
    Column("State", lambda run: run.standing, tone=_state_tone),
    Column("Health", lambda run: run.health or "", tone=_health_tone, optional=True),
    Column(
        "Progress",
        lambda run: run.progress,
        lambda run: run.done,
        bar=lambda run: (
            None if run.state == "finished" else min(1, share(run.done, run.candidates) or 0)
        ),
    ),
    figure("Left", lambda run: run.left_s, _left, unknown="", optional=True),
    figure("Started", lambda run: run.created_unix_s, format_date),
    figure("Duration", lambda run: run.duration_s, format_duration),
    figure("Size", lambda run: run.size_bytes, help="On disk", optional=True),
    Column(
        "Note",
        lambda run: textwrap.shorten(run.note, _NOTE_WIDTH, placeholder="…"),
        optional=True,
        long="prose",
    ),
    Column("What happened", lambda run: run.message or "", long="prose"),
]
