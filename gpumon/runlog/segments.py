"""The names of a run's segments: stretches of its journal that were set aside, then sealed."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

SEGMENT_BYTES = 8 << 20
LAST_SEGMENT_BYTES = 512 << 10
"""A journal that ends smaller than this is quick enough to read as it is."""
FOLDER = "segments"
TABLES = ("events", "samples", "trials")
_NAME = re.compile(r"(\d{12})-(\d{12})\.(?:jsonl|(?:events|samples|trials)\.parquet)")


@dataclass(frozen=True, order=True)
class Segment:
    """The journal's lines from ``first`` up to ``end``. While ``lines`` exists, it is the truth."""

    run: Path
    first: int
    end: int

    @property
    def lines(self) -> Path:
        return self._file("jsonl")

    @property
    def curves(self) -> Path:
        return self._file("curves")

    def table(self, name: str) -> Path:
        return self._file(f"{name}.parquet")

    def _file(self, ending: str) -> Path:
        return self.run / FOLDER / f"{self.first:012}-{self.end:012}.{ending}"


def list_segments(run: Path) -> list[Segment]:
    try:
        names = os.listdir(run / FOLDER)  # noqa: PTH208
    except OSError:
        return []
    spans = {(int(found[1]), int(found[2])) for found in map(_NAME.fullmatch, names) if found}
    return [Segment(run, first, end) for first, end in sorted(spans) if first < end]
