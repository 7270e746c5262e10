"""Says which of the winners that ``--winners`` gave a job were used, and which were not."""

import contextlib
import json

from gpumon.backend.context import RunContext
from gpumon.protocol.records import WINNERS_FILE

_MAX_NAMES = 12


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_NAMES]) + more


class WinnerUse:
    def __init__(self, context: RunContext) -> None:
        self._recorder, path = context.recorder, context.folder.path / WINNERS_FILE
        self._heard: set[tuple[str, str | None]] = set()
        self._offered: set[str] = set()
        with contextlib.suppress(FileNotFoundError):
            self._offered = {n for each in json.loads(path.read_bytes()) for n in each["launches"]}

    def note(self, kernel: str, problem: str | None) -> None:
        if problem and (kernel, problem) not in self._heard:
            self._recorder.notice("winners", f"{kernel}: {problem}")
        self._heard.add((kernel, problem))

    def sum_up(self) -> None:
        used = {kernel for kernel, problem in self._heard if not problem}
        launched = {kernel for kernel, _ in self._heard}
        sentences = [f"Winners used: {_listed(used) or 'none'}."]
        for what, names in (
            ("Not used", launched - used),
            ("Never launched", self._offered - launched),
        ):
            sentences += [f"{what}: {_listed(names)}."] if names else []
        if self._offered:
            self._recorder.notice("winners", " ".join(sentences))
