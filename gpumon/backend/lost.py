"""Tells the user of a run whose backend was killed before it could."""

from pathlib import Path

from gpumon.backend.alert_commands import AlertCommands
from gpumon.protocol.endings import RunEnding
from gpumon.runlog.folder import RunFolder
from gpumon.sources.folder import FolderSource
from gpumon.state.findings import died

_PATIENCE_S = 60.0


def tell_of(path: Path) -> None:
    folder = RunFolder.open(path).held()
    state = FolderSource(folder).snapshot()
    # The run has no ending if it has already been resumed.
    ending = state.status.ending or RunEnding("lost")
    commands = AlertCommands(folder)
    alerts = commands.for_finding(died(ending, state.time_s)) if ending.cause == "lost" else []
    commands.run_last(alerts + commands.for_ending(ending, state.time_s), _PATIENCE_S)
