"""One line of a log, and which of a job's processes wrote it."""

import re
from dataclasses import dataclass
from typing import Generic, TypeVar

MAX_PREFIX = 300
MAX_WRITERS = 256

_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\(B)")
# Only what names a process counts, since the rest of a prefix changes from line to line.
_WRITER = re.compile(
    r"""
      (?:rank|worker|process|pid|gpu|node|task|default)[-_ =:]{0,2}\d{1,9}  # torchrun, Ray, vLLM
    | \[\d{1,9}(?:,\d{1,9})?\]  # mpirun, syslog
    | \[pod/[^\] ]{1,120}\]  # kubectl
    | ^\ {0,8}\d{1,6}:(?=\ )  # srun
    | ^[a-z][\w.-]{0,60}[-_]\d{1,4}(?=\ {1,40}\|)  # docker compose
    | (?<=\.\d{6}\ )\d{1,20}(?=\ [\w/.]{1,120}\.py:)  # the PID in torch's own prefix
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)

State = TypeVar("State")


def strip_colours(text: str) -> str:
    return _COLOUR.sub("", text)


@dataclass(frozen=True)
class Line:
    text: str  # without colours or its end
    raw: str  # with colours
    head: str  # how the line began, where this part of it follows a carriage return
    ended: bool  # if not, it may have been cut

    def writer(self, prefix_end: int) -> str:
        """The rank or process that the text before ``prefix_end`` names, or ""."""
        names = _WRITER.findall(self.text[: min(prefix_end, MAX_PREFIX)])
        return " ".join(names or _WRITER.findall(strip_colours(self.head)))


class PerWriter(Generic[State]):
    """What each writer is in the middle of. Those not heard from for longest are forgotten."""

    def __init__(self) -> None:
        self._states: dict[str, State] = {}

    def put(self, writer: str, state: State) -> None:
        self._states.pop(writer, None)
        self._states[writer] = state
        if len(self._states) > MAX_WRITERS:
            del self._states[next(iter(self._states))]

    def get(self, writer: str) -> State | None:
        return self._states.get(self._resolve(writer))

    def pop(self, writer: str) -> State | None:
        return self._states.pop(self._resolve(writer), None)

    def _resolve(self, writer: str) -> str:
        if writer in self._states:
            return writer
        # A logger prefixes only the first line of a message.
        return "" if writer else next(reversed(self._states), "")
