"""Turning waiting segments into Parquet: write, sync, rename, and only then delete."""

import os
import sys
import zlib
from pathlib import Path

from gpumon.lines import LineSplitter
from gpumon.protocol.events import decode_event
from gpumon.runlog.closeups import outset_of, pack_curves
from gpumon.runlog.files import write_whole
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.packing import pack
from gpumon.runlog.past import overview
from gpumon.runlog.past.overview import Overview, Sealed
from gpumon.runlog.past.sealed import write_sealed
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.segments import TABLES, Segment, list_segments
from gpumon.state.run import RunState


class Sealing:
    """Only one may be at work in a folder: that of the process which holds its lock."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._run = folder, folder.anchor  # which is valid while the folder is kept
        found = overview.read_overview(folder.anchor)
        self._overview = found or Overview([], RunState(folder.meta.request))

    def seal(self, keep_overview: bool = True) -> None:
        for segment in list_segments(self._run):
            if segment.end > self._overview.cursor:
                self._take_in(segment)
            segment.lines.unlink(missing_ok=True)
        if keep_overview:
            write_whole(self._run / overview.FILE, pack(self._overview), sync=True)

    def _take_in(self, segment: Segment) -> None:
        state, outset = self._overview.state, outset_of(self._overview.state)
        if segment.lines.exists():
            texts = LineSplitter().feed(segment.lines.read_bytes() + b"\n")
            lines = [(n, text, decode_event(text)) for n, text in enumerate(texts, segment.first)]
            for _, _, event in lines:
                if event:
                    state.apply(event)
            files = write_sealed(segment, lines, outset.done + 1, state.trials.starts_s)
            damaged = sum(event is None and bool(text.strip()) for _, text, event in lines)
        else:  # sealed already, but the overview was lost
            reader = FolderReader(self._run, segment.first)
            for events in reader.batches_of(segment):
                for event in events:
                    state.apply(event)
            paths = filter(Path.exists, map(segment.table, TABLES))
            files = {path: path.read_bytes() for path in paths}
            damaged = reader.damage.lines.get(segment.first, 0)
        write_whole(segment.curves, pack_curves(outset, state))
        _sync_folder(segment.lines.parent)
        state.trim(state.time_s, state.done)
        state.segment_began = None
        events_crc, samples_crc, trials_crc = (
            zlib.crc32(files.get(segment.table(name), b"")) for name in TABLES
        )
        span = (segment.first, segment.end, outset.time_s, state.time_s)
        checksums = events_crc, samples_crc, trials_crc
        self._overview.segments.append(Sealed(*span, damaged, checksums))


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


if __name__ == "__main__":
    try:
        Sealing(RunFolder.open(Path(sys.argv[1])).held()).seal()
    except OSError as error:
        sys.exit(f"A segment stays unsealed for now: {error}")
