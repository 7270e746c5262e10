"""A run in a word and a colour, for its header, its tab and the tray."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpumon.gui.kit.widgets import STATE_TONES
from gpumon.legacy.sentences import state_code
from gpumon.runlog.source import Source

if TYPE_CHECKING:  # the start page has no run to read
    from gpumon.gui.model.run_model import RunModel

_TONES = {**STATE_TONES, "disconnected": "bad", "unreadable": "bad"}


def is_log(model: "RunModel") -> bool:
    return model.is_log


def is_snapshot(model: "RunModel") -> bool:
    """An archive of a run that was still going."""
    return model.is_snapshot


def is_cut_off(model: "RunModel") -> bool:
    return model.is_cut_off


def takes_commands(model: "RunModel") -> bool:
    return model.takes_commands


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


def standing(model: "RunModel") -> str:
    return model.standing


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
        return cls(model.name, standing(model), is_live, percent, alarm)

    @property
    def tone(self) -> str:
        alarm = None if self.standing == "disconnected" else self.alarm
        return alarm or tone_of(self.standing)

    @property
    def words(self) -> str:
        done = f", {self.percent}%" if self.is_live and self.percent is not None else ""
        return f"{self.standing}{done}{', with a finding' if self.alarm else ''}"


def tone_of(shown: str) -> str:
    return _TONES.get(shown, "plain")
