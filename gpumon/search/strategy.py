"""What a sweep asks of a search, and tells it.

Only a worker has the space and its ``where``, which is the user's code. So a strategy first asks
for a ``List``, and is offered what a worker has ``Listed``.
"""

from abc import ABC, abstractmethod

from gpumon.protocol.events import Message, Trial
from gpumon.protocol.records import Candidate, SearchEnd


class List(Message, frozen=True):
    """Up to ``count`` candidates: those from ``position`` on, or else those most like ``near``."""

    position: int
    count: int
    near: Candidate | None = None
    skip: list[int] = []  # noqa: RUF012
    """Ids of candidates, of whose kernel and shape no more are wanted."""


class Listed(Message, frozen=True):
    candidates: list[Candidate]
    position: int | None = None
    """Where to go on from, if anywhere."""
    end: int = 0
    """The last position, if there may be too many to list."""


class Told(Message, frozen=True):
    """How a candidate did. One that failed in any way has no time."""

    candidate: Candidate
    time_ms: float | None
    output_class: int | None = None
    """Set if no reference has checked its output."""
    source: str = ""
    """Where it was measured, if not in this sweep. It is then only learned from."""

    @classmethod
    def of(cls, trial: Trial, output_class: int | None) -> "Told":
        time_ms = trial.outcome.time_ms if trial.outcome.status == "ok" else None
        return cls(trial.candidate, time_ms, output_class)


class Strategy(ABC):
    left: int | None = None
    """How many candidates it has yet to give, once that is certain."""
    end: SearchEnd | None = None
    """Why it has no more than those."""
    has_found_any = False
    """Whether any candidate has passed ``where``."""

    @abstractmethod
    def ask(self) -> Candidate | List | None:
        """None if it must first be offered or told something, or has ended."""

    @abstractmethod
    def offer(self, listed: Listed) -> list[Candidate]:
        """Answers its one open ``List``. Returns those that are other shards'."""

    @abstractmethod
    def tell(self, told: Told) -> None:
        """After a resume, it is told the earlier results before it is asked anything."""

    def close(self) -> None:  # noqa: B027
        """It will be asked no more."""
