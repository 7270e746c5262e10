"""Long runs: set aside, sealed, and read back whole, from any cursor."""

import shutil

import msgspec
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from gpumon.protocol import metrics
from gpumon.protocol.events import Notice, Sample, SegmentBegan, Trial, encode
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.journal import JournalWriter
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.past import sample_table, trial_table
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.sealing import Sealing
from gpumon.runlog.segments import list_segments
from gpumon.runlog.source import Origin
from gpumon.sources.folder import FolderSource
from gpumon.state.run import RunState
from gpumon.views.report import report

SECONDS = 6000
EVENTS = list(reference.events(SECONDS, 900, 30, workers=7, gpus=1))


def story(events):
    return [each for each in events if not isinstance(each, SegmentBegan)]


def replayed(events):
    state = RunState(reference.REQUEST)
    for event in events:
        state.apply(event)
    return state


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return reference.store(tmp_path_factory.mktemp("long") / "run", EVENTS, 500_000)


@pytest.fixture
def run(original, tmp_path):
    return FolderSource(RunFolder.open(shutil.copytree(original.path, tmp_path / "run")))


def test_sealed_segments_give_back_every_event(run):
    segments = list_segments(run.folder.path)
    assert len(segments) > 5 and not any(each.lines.exists() for each in segments)
    assert story(run.events()) == EVENTS
    assert not run.damage.warnings


def test_any_cursor_continues_with_no_gap_and_no_repeat(run):
    everything, second = list(run.events()), list_segments(run.folder.path)[1]
    for cursor in (second.first - 1, second.first, second.first + 777, len(everything)):
        assert list(FolderReader(run.folder.path, cursor).events()) == everything[cursor:]


@pytest.mark.parametrize("overview", ["whole", "missing", "cut", "of another release"])
def test_the_overview_changes_no_result(run, overview):
    path = run.folder.path / "overview.bin"
    content = {"cut": path.read_bytes()[:-9], "of another release": b"\xff" + path.read_bytes()[1:]}
    if overview == "missing":
        path.unlink()
    elif overview in content:
        path.write_bytes(content[overview])
    assert (next(run.batches()).state is not None) == (overview == "whole")
    assert report(run.origin, run.snapshot()) == report(run.origin, replayed(EVENTS))
    assert not run.damage.warnings


def test_a_packed_state_comes_back_whole_and_goes_on():
    state = replayed(EVENTS[:3000])
    again = unpack(pack(state), RunState)
    for event in EVENTS[3000:4000]:
        state.apply(event)
        again.apply(event)
    origin = Origin(None, "", "")
    assert report(origin, again) == report(origin, state)
    assert pack(again) == pack(unpack(pack(state), RunState))


@pytest.mark.parametrize("table", ["samples", "trials"])
@pytest.mark.parametrize("harm", ["cut", "flipped", "deleted"])
def test_a_damaged_file_costs_only_itself_and_is_named(run, table, harm):
    segment = list_segments(run.folder.path)[2]
    kind = {"samples": Sample, "trials": Trial}[table]
    expected = [
        each
        for line, each in enumerate(run.events())
        if not (segment.first <= line < segment.end and isinstance(each, kind))
    ]
    path, content = segment.table(table), bytearray(segment.table(table).read_bytes())
    content[len(content) // 4] ^= 0xFF
    path.write_bytes(content[: len(content) // 2] if harm == "cut" else content)
    if harm == "deleted":
        path.unlink()
    glance = FolderSource(run.folder)
    assert glance.snapshot().done == 900
    assert list(run.events()) == expected
    for source in (run, glance):
        (warning,) = source.damage.warnings
        assert path.name in warning


def test_a_segment_that_is_gone_is_reported(run):
    for path in (run.folder.path / "segments").glob(
        f"{list_segments(run.folder.path)[1].first:012}-*"
    ):
        path.unlink()
    assert story(run.events())[-1] == EVENTS[-1]
    assert "missing" in run.damage.warnings[0]


def test_trials_are_numbered_across_segments(run):
    trials = [each for each in EVENTS if isinstance(each, Trial)]
    numbers = [n for table in run.trial_tables() for n in table["trial"].to_pylist()]
    assert numbers == list(range(1, 901))
    assert [run.trial(n) for n in (1, 455, 900, 901)] == [trials[0], trials[454], trials[899], None]


def test_a_spike_shows_at_every_zoom_and_the_closest_is_raw(run):
    state, whole, at_s = run.snapshot(), replayed(EVENTS), reference.spike_at(SECONDS)
    assert len(state.curves.of(metrics.RSS)["Worker 7"].values) < len(
        whole.curves.of(metrics.RSS)["Worker 7"].values
    )
    assert state.curves.of(metrics.RSS)["Worker 7"].peak == reference.SPIKE_BYTES
    wide = run.closeup(0, SECONDS, list(state.trials.kernels))
    assert wide.bucket_s and wide.series["rss_bytes"]["Worker 7"].peak == reference.SPIKE_BYTES
    assert list(wide.dots.numbers) == list(range(1, (sealed := state.trials.forgotten) + 1))
    assert wide.dots.kernels == whole.curves.dots.kernels[:sealed]
    assert wide.dots.tags == whole.curves.dots.tags[:sealed] and len(set(wide.dots.tags)) == 24
    assert np.allclose(wide.dots.heights, whole.curves.dots.heights[:sealed], equal_nan=True)
    near = run.closeup(at_s - 400, at_s + 400, list(state.trials.kernels))
    assert near.bucket_s == 0
    for name, series in whole.curves.of(metrics.RSS).items():
        expected = series.cut(near.start_s, near.end_s, margin=1)
        assert near.series["rss_bytes"][name].values == expected.values


def test_a_follower_keeps_its_place_while_the_journal_is_set_aside_and_sealed(tmp_path):
    folder = reference.store(tmp_path / "run", [])
    writer, follower, seen = JournalWriter(folder.journal), FolderReader(folder.path), []
    for number, event in enumerate(EVENTS[:400]):
        writer.append(event)
        if number % 90 == 89:
            assert writer.set_aside(event.time_s)
        if number % 200 == 199:
            Sealing(folder).seal()
        if number % 130 == 0:
            seen += follower.events()
    writer.close()
    assert story([*seen, *follower.events()]) == EVENTS[:400]
    assert not follower.damage.warnings


@pytest.mark.parametrize("left", ["no journal", "an empty journal", "the old journal"])
def test_a_crash_or_a_copy_in_the_middle_of_setting_aside_loses_nothing(tmp_path, left):
    folder = reference.store(tmp_path / "run", EVENTS[:50])
    before, writer = folder.journal.read_bytes(), JournalWriter(folder.journal)
    writer.set_aside(9)
    writer.close()
    folder.journal.write_bytes(before if left == "the old journal" else b"")
    if left == "no journal":
        folder.journal.unlink()
    assert story(FolderSource(folder).events()) == EVENTS[:50]
    writer = JournalWriter(folder.journal)
    writer.append(later := Notice(99, "k", "after a resume"))
    writer.close()
    assert story(FolderSource(folder).events()) == [*EVENTS[:50], later]


def test_a_damaged_line_is_still_counted_once_it_is_sealed(tmp_path):
    folder = reference.store(tmp_path / "run", EVENTS[:50])
    with folder.journal.open("ab") as file:
        file.write(b'{"type": "tri\xff')
    writer = JournalWriter(folder.journal)
    writer.append(EVENTS[50])
    writer.set_aside(9)
    writer.close()
    Sealing(folder).seal()
    source = FolderSource(folder)
    source.snapshot()
    assert story(source.events()) == EVENTS[:51]
    assert source.damage.warnings == ["skipped 1 damaged line(s) of the journal."]


values = st.none() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False)
names = st.sampled_from(["a", "b", "µ"])


@given(st.lists(st.dictionaries(names, st.dictionaries(names, values, min_size=1)), max_size=6))
def test_any_readings_come_back_exactly(readings):
    table = sample_table.to_table([Sample(0, each) for each in readings])
    assert sample_table.to_readings(table, len(readings)) == readings


def test_the_trial_table_has_every_field_of_a_trial():
    trial = next(each for each in EVENTS if isinstance(each, Trial) and each.outcome.footprint)
    parts = (
        trial,
        trial.candidate,
        trial.outcome,
        trial.outcome.resources,
        trial.outcome.footprint,
    )
    fields = {name for part in parts for name in part.__struct_fields__}
    assert fields - set(trial_table.SCHEMA.names) == {
        "candidate",
        "outcome",
        "resources",
        "footprint",
        "later",
    }
    odd = msgspec.structs.replace(trial.candidate, config={"n": 2**70, "t": [1, None], "µ": "x"})
    trials = [trial, msgspec.structs.replace(trial, candidate=odd)]
    again = trial_table.to_trials(trial_table.to_table(trials, 1, [0, 0]))
    assert list(map(encode, again)) == list(map(encode, trials))
