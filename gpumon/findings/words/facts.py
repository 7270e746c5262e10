"""What the facts of every finding have in common."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from gpumon.protocol.events import Found
from gpumon.protocol.values import Value

Tense = Callable[[str, str], str]
"""Given the present and the past form of a phrase, returns the form that applies."""


class Wording(NamedTuple):
    message: str
    advice: str = ""


class FindingFacts(Value, frozen=True, tag_field="form"):
    """One form that a kind of finding takes.

    Stored runs hold the tag and the fields, so a field may be added, with a default, but neither
    may be renamed. The words may change freely.
    """

    EVIDENCE: ClassVar[tuple[str, ...]] = ()
    """The fields that are also listed for the user, as the finding's evidence."""

    def words(self, found: Found, tense: Tense) -> Wording:
        """``found`` has the rates and the forecast. Its series may bear a shard's prefix."""
        raise NotImplementedError
