"""What could not be read. Reading a thing twice does not count its damage twice."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from gpumon.legacy.sentences import tells_of_loss
from gpumon.protocol.events import SegmentBegan, StateChanged, decode_event
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.files import read_json_or_none
from gpumon.units import printable

FILE = "damage.json"
"""In an archive: what was already missing when it was made."""
_TAIL_BYTES = 1 << 18
_MAX_TEXTS, _MAX_CHARACTERS = 200, 1000


@dataclass
class Damage:
    """Each of its texts reads on from ``gpumon: ``."""

    lines: dict[int, int] = field(default_factory=dict)
    """How many were skipped, by the first cursor of their journal or segment."""
    notes: list[str] = field(default_factory=list)
    """What the user should know, though nothing is missing."""
    lost: list[str] = field(default_factory=list)

    def count_lines(self, first_cursor: int, count: int) -> None:
        if count > self.lines.get(first_cursor, 0):
            self.lines = self.lines | {first_cursor: count}  # another thread may be adding them up

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def lose(self, text: str) -> None:
        if text not in self.lost:
            self.lost.append(text)

    def lose_file(self, name: str) -> None:
        text = f"{name} is damaged or missing."
        if table := re.search(r"(\d{12})-(\d{12})\.(\w+)\.parquet", name):
            text += f" It held the {table[3]} among {int(table[2]) - int(table[1]):,} records."
        self.lose(text)

    def add(self, other: "Damage") -> None:
        """Of the same run, as another host or an archive tells it."""
        for first_cursor, count in other.lines.items():
            self.count_lines(first_cursor, count)
        for text in (*other.lost[:_MAX_TEXTS], *other.notes[:_MAX_TEXTS]):
            keep = self.lose if text in other.lost or tells_of_loss(text) else self.note
            keep(printable(text[:_MAX_CHARACTERS].encode(errors="replace").decode()))

    def add_part(self, label: str, other: "Damage") -> None:
        for keep, texts in ((self.note, other.notes), (self.lose, other.losses)):
            for text in texts:
                keep(text if label in text else f"in {label}, {text}")

    def add_stored(self, run: Path) -> None:
        self.add(read_json_or_none(run / FILE, Damage) or Damage())

    def check_ending(self, run: Path) -> None:
        """A journal that was cut between two lines shows it only beside ``status.json``."""
        state = (read_json_or_none(run / "status.json", dict[str, object]) or {}).get("state")
        if state in ("finished", "stopped", "failed") and not _has_ending(run / "journal.jsonl"):
            self.lose(f"the end of the journal is missing: it stops before the run {state}.")

    @property
    def losses(self) -> list[str]:
        count = sum(self.lines.values())
        skipped = [f"skipped {count:,} damaged line(s) of the journal."] if count else []
        return skipped + self.lost

    @property
    def warnings(self) -> list[str]:
        return self.losses + self.notes


def as_sentence(warning: str) -> str:
    """A warning may begin with a file's name, which keeps its case."""
    return warning[:1].upper() + warning[1:] if warning.partition(" ")[0].isalpha() else warning


def _has_ending(journal: Path) -> bool:
    """That of a run which ended with its last segment has only the line that says so."""
    try:
        with journal.open("rb") as file:
            file.seek(max(0, journal.stat().st_size - _TAIL_BYTES))
            lines = file.read().splitlines()
    except OSError:
        return False
    return any(
        (isinstance(event, StateChanged) and event.state not in LIVE_STATES)
        or (isinstance(event, SegmentBegan) and len(lines) == 1)
        for event in map(decode_event, reversed(lines))
    )
