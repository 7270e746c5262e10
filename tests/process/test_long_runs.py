"""A real backend that sets its journal aside and seals it, while it is being followed."""

import reference
from played import play

from gpumon.protocol.events import Sample, SegmentBegan, Trial
from gpumon.runlog.segments import list_segments
from gpumon.sources.folder import FolderSource
from gpumon.state.run import RunState


def test_a_viewer_gets_each_event_once_across_segments(tmp_path):
    backend, folder = play(tmp_path / "run", 600, 1200, 20, 800, segment_bytes=100_000, workers=7)
    (tmp_path / "go").touch()
    source, state = FolderSource(folder), RunState(reference.REQUEST)
    seen = [event for batch in source.batches(0) for event in batch.events]
    assert backend.wait() == 0
    expected = reference.events(600, 1200, 20, 7)
    assert [e for e in seen if isinstance(e, Sample | Trial)] == [
        e for e in expected if isinstance(e, Sample | Trial)
    ]
    assert sum(isinstance(each, SegmentBegan) for each in seen) >= 2
    assert list(FolderSource(folder).events()) == seen and not source.damage.warnings
    assert not any(segment.lines.exists() for segment in list_segments(folder.path))
    for event in seen:
        state.apply(event)
    assert state.done == FolderSource(folder).snapshot().done == 1200 > len(state.trials.latest)
