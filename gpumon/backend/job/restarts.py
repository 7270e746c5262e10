"""Whether starting a job again can help. Pure rules."""

import re
from dataclasses import dataclass

from gpumon.backend import policy

_MAX_ALIKE = 3
_LONG_LIFE_S = 300.0
_WORTH_FREEING = 0.05
_ALWAYS_NEW = re.compile(
    r"\d+(?:[-:.,/T]\d+)+|0x[0-9a-f]+|[0-9a-f-]{12,}|(?<=tmp)\w{8}|(?<=/tmp/)\S+"
)


def likeness(why: str, output: str, pids: range) -> str:
    """What two failures share if they are the same: times, addresses and PIDs are left out."""
    plain = _ALWAYS_NEW.sub("", output)
    return why + re.sub(r"\b\d{1,7}\b", lambda n: "" if int(n[0]) in pids else n[0], plain)


@dataclass(frozen=True)
class Failure:
    likeness: str
    lived_s: float
    has_advanced: bool
    """Whether a candidate ended, or was under way, in this start."""

    @property
    def is_fruitless(self) -> bool:
        return not self.has_advanced and self.lived_s < _LONG_LIFE_S


class Restarts:
    def __init__(self, allowed: int) -> None:
        self.allowed, self.spent = allowed, 0
        self.used_input: str | None = None
        self._alike: list[Failure] = []

    @property
    def are_left(self) -> bool:
        return self.spent < self.allowed

    def obstacle(self, failure: Failure | None = None) -> str | None:
        """Why the job must not be started again, after this failure or on request."""
        if self.used_input:
            return (
                f"it has read from its {self.used_input}, which cannot be replayed. "
                "Give it a file instead of a pipe"
            )
        if failure and len(self._with(failure)) >= _MAX_ALIKE:
            return f"it has failed in the same way {_MAX_ALIKE} times, with no progress"
        return None

    def spend(self, failure: Failure) -> None:
        self.spent, self._alike = self.spent + 1, self._with(failure)

    def _with(self, failure: Failure) -> list[Failure]:
        alike = [each for each in self._alike if each.likeness == failure.likeness]
        return [*alike, failure] if failure.is_fruitless else []


class Squeeze:
    """Tells a job that fills the machine from one that other programs have crowded."""

    def __init__(self) -> None:
        self._roomy_bytes = 0
        """What the job held when it last had room."""

    def is_its_own_doing(self, held_bytes: int, ceiling_bytes: int, machine_bytes: int) -> bool:
        """Whether it is at the ceiling, has grown on the way there, and has much to give back."""
        if held_bytes < policy.RELIEVE * ceiling_bytes:
            self._roomy_bytes = held_bytes
        self._roomy_bytes = min(self._roomy_bytes, held_bytes)
        return (
            held_bytes >= policy.KILL * ceiling_bytes
            and held_bytes - self._roomy_bytes >= _WORTH_FREEING * ceiling_bytes
            and held_bytes >= _WORTH_FREEING * machine_bytes
        )
