"""What every kind of stall has: the same patience, and the stacks of where it waits."""

from collections.abc import Iterable

from gpumon.findings.kinds import finding
from gpumon.findings.lookups import Lookups
from gpumon.findings.words.facts import FindingFacts
from gpumon.protocol.events import Found, Level
from gpumon.sensors.stacks.listing import Stacks
from gpumon.state.processes import ProcessState

PATIENCE_S = 60.0
LONG_PATIENCE_S = 900.0
"""For what looks like work, and so may be."""
USUAL_TIMES = 10


def command_of(process: ProcessState, lookups: Lookups) -> str:
    return lookups.command_of(process.pid or 0).strip()[:200] or process.name


def stacks_of(processes: Iterable[ProcessState], since_s: float, lookups: Lookups) -> Stacks:
    """The first are read first."""
    return lookups.stacks_of([*dict.fromkeys(each.pid for each in processes if each.pid)], since_s)


def stall(series: str, facts: FindingFacts, stacks: Stacks, is_alarm: bool) -> Found | None:
    if is_alarm and stacks.is_coming:  # whoever is woken should find them
        return None
    level: Level = "alarm" if is_alarm else "note"
    return finding(series, facts, {"stacks": stacks.text or None}, level=level)
