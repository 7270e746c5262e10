"""One line of a log, and which of a job's processes wrote it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from gpumon.formats.prefixes import MAX_PREFIX, strip_colours, writer_in

MAX_WRITERS = 256

State = TypeVar("State")


@dataclass(frozen=True)
class Line:
    text: str  # without colours or its end
    raw: str  # with colours
    head: str  # how the line began, where this part of it follows a carriage return
    ended: bool  # if not, it may have been cut

    def writer(self, prefix_end: int) -> str:
        """The rank or process that the text before ``prefix_end`` names, or ""."""
        named = writer_in(self.text[: min(prefix_end, MAX_PREFIX)])
        return named or (self.head and writer_in(strip_colours(self.head)))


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
