"""A run in a word and a colour, for its header, its tab and the tray."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpumon.legacy.sentences import state_code
from gpumon.runlog.source import Source
from gpumon.views.colours import STATE_TONES

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.gui.model.run_model import RunModel


def host_of(source: Source) -> str:
    """Empty for this machine."""
    return getattr(source, "host", "")


def can_resume(model: "RunModel") -> bool:
    source = model.source
    is_ours = source.own_folder is not None or getattr(source, "is_resumable", False)
    is_unfinished = model.ended and model.state.state != "finished" and not model.read_error
    return is_ours and is_unfinished and source.request.job is None


def can_resume_anyway(model: "RunModel") -> bool:
    return can_resume(model) and state_code(model.state.status) == "needs_allow_changes"


@dataclass(frozen=True)
class Glance:
    name: str
    standing: str
    is_live: bool
    percent: int | None
    alarm: str | None
    """Its tone, while an alarm holds."""

    @classmethod
    def of(cls, model: "RunModel") -> "Glance":
        from gpumon.findings.kinds import is_alarm

        state, is_live = model.state, model.is_live
        holding = [each for each in state.findings.values() if each.found.active and is_live]
        alarm = "bad" if any(map(is_alarm, holding)) else None
        percent = int(100 * state.share_done()) if state.plan and not state.request.job else None
        return cls(model.name, model.standing, is_live, percent, alarm)

    @property
    def tone(self) -> str:
        alarm = None if self.standing == "disconnected" else self.alarm
        return alarm or tone_of(self.standing)

    @property
    def words(self) -> str:
        done = f", {self.percent}%" if self.is_live and self.percent is not None else ""
        return f"{self.standing}{done}{', with a finding' if self.alarm else ''}"


def tone_of(shown: str) -> str:
    return STATE_TONES.get(shown, "plain")
