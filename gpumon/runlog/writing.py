"""Storing events that are all known already, such as another tool's log, as a run folder."""

import itertools
from collections.abc import Iterable

from gpumon.errors import explaining
from gpumon.protocol.events import Event, SegmentBegan, StateChanged, encode
from gpumon.protocol.records import State
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.segments import LAST_SEGMENT_BYTES, SEGMENT_BYTES, Segment


def write_run(
    folder: RunFolder,
    events: Iterable[Event],
    segment_bytes: int = SEGMENT_BYTES,
    last_bytes: int = LAST_SEGMENT_BYTES,
) -> None:
    """Fill a folder that was just created. It leaves what a backend would have."""
    lines: list[bytes] = []
    first = size_bytes = 0
    state: State = "interrupted"
    time_s, sealing = 0.0, None
    with explaining(f"write to {folder.path}"):
        for event in itertools.chain(events, [None]):
            if event is not None and not isinstance(event, SegmentBegan):
                lines.append(encode(event))
                size_bytes, time_s = size_bytes + len(lines[-1]), max(time_s, event.time_s)
                state = event.state if isinstance(event, StateChanged) else state
            if size_bytes >= (segment_bytes if event else min(segment_bytes, last_bytes)):
                from gpumon.runlog.sealing import Sealing

                segment = Segment(folder.path, first, first + len(lines))
                segment.lines.parent.mkdir(mode=0o700, exist_ok=True)
                segment.lines.touch(0o600)
                segment.lines.write_bytes(b"".join(lines))
                sealing = sealing or Sealing(folder)
                sealing.seal(keep_overview=False)
                first, size_bytes = segment.end, 0
                lines = [encode(SegmentBegan(time_s, first))]
        if sealing:
            sealing.seal()
        folder.journal.write_bytes(b"".join(lines))
    folder.write_summary(Summary(state, duration_s=time_s))
