"""What could not be read. Reading a thing twice does not count its damage twice."""

from dataclasses import dataclass, field


@dataclass
class Damage:
    lines: dict[int, int] = field(default_factory=dict)
    """How many were skipped, by the first cursor of their journal or segment."""
    notes: list[str] = field(default_factory=list)
    """Each reads on from ``gpumon: ``."""

    def count_lines(self, first_cursor: int, count: int) -> None:
        if count > self.lines.get(first_cursor, 0):
            self.lines = self.lines | {first_cursor: count}  # another thread may be adding them up

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def lose_file(self, name: str) -> None:
        self.note(f"skipped {name}, which is damaged or missing. The rest of the run is whole.")

    @property
    def warnings(self) -> list[str]:
        count = sum(self.lines.values())
        skipped = [f"skipped {count:,} damaged line(s) of the journal."] if count else []
        return skipped + self.notes
