"""``overview.bin``: a run's state at the end of its last sealed segment.

It only saves time. One that is missing, damaged or of a later release is done without.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

from gpumon.runlog.damage import Damage
from gpumon.runlog.packing import unpack
from gpumon.runlog.segments import FOLDER, TABLES, Segment
from gpumon.state.run import RunState

FILE = "overview.bin"


@dataclass
class Sealed:
    first: int
    end: int
    start_s: float
    end_s: float
    damaged_lines: int
    checksums: tuple[int, int, int]
    """Of its tables' files."""


@dataclass
class Index:
    segments: list[Sealed]

    @property
    def cursor(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def check(self, run: Path, damage: Damage) -> None:
        """Name what a reader of the segments themselves would not find."""
        for sealed in self.segments:
            segment = Segment(run, sealed.first, sealed.end)
            damage.count_lines(sealed.first, sealed.damaged_lines)
            for path, checksum in zip(map(segment.table, TABLES), sealed.checksums, strict=True):
                try:
                    is_whole = zlib.crc32(path.read_bytes()) == checksum
                except OSError:
                    is_whole = False
                if not is_whole and not segment.lines.exists():
                    damage.lose_file(f"{FOLDER}/{path.name}")


@dataclass
class Overview(Index):
    state: RunState


def read_overview(run: Path) -> Overview | None:
    try:
        overview = unpack((run / FILE).read_bytes(), Overview)
    except (OSError, ValueError):
        return None
    if overview.state.trials.compiled_count and not overview.state.trials.leanest:
        return None  # of a release that did not rank them
    # An earlier release, whose notices have no code, went on counting a failed finalist as ok.
    notices = overview.state.log.notices
    return None if any(n.kind == "finalists" and not n.code for n in notices) else overview


def read_index(run: Path) -> Index:
    try:
        return unpack((run / FILE).read_bytes(), Index)
    except (OSError, ValueError):
        return Index([])
