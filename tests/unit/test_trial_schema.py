"""A trial's fields are defined once, and runs of earlier and later releases lose none of them."""

import csv
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from imports_support import Opened
from small_runs import command, stored, timed

import gpumon
from gpumon.formats.exports.tables import TABLES
from gpumon.protocol import events as p
from gpumon.protocol.columns import columns_of
from gpumon.protocol.records import Outcome
from gpumon.protocol.values import Value
from gpumon.runlog.segments import list_segments
from gpumon.sources.opening import open_source, open_sources
from gpumon.sources.remote.tables import pack_table, unpack_table

FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2"
EVENTS = list(reference.events(120, 240, workers=3, gpus=2))
ADDED = {
    "class Outcome(": ["warm: bool = True", "tags: tuple[str, ...] = ()"],
    "class Resources(": ["fused: bool = False"],
    "class Footprint(": ["pinned_bytes: Whole | None = 7"],
}
WRITE_A_RUN = """
import sys, msgspec, reference
from gpumon.protocol.events import Trial, encode
from gpumon.sources.opening import open_source
replace = msgspec.structs.replace

def changed(event):
    if isinstance(event, Trial) and event.outcome.footprint and event.candidate.id % 2:
        memory = replace(event.outcome.footprint, pinned_bytes=None)
        needs = replace(event.outcome.resources, fused=True)
        news = {"warm": False, "tags": ("a", "=b"), "footprint": memory, "resources": needs}
        return replace(event, outcome=replace(event.outcome, **news))
    return event

events = list(map(changed, reference.events(300, 900, workers=3, gpus=2)))
reference.store("later", events, 1 << 40)
read = [each for each in open_source("later").events() if isinstance(each, Trial)]
assert read == [each for each in events if isinstance(each, Trial)]
"""


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """Runs Python with a copy of gpumon in which only the records were edited, to add fields."""
    root = tmp_path_factory.mktemp("later")
    records = shutil.copytree(Path(gpumon.__file__).parent, root / "gpumon") / "protocol/records.py"
    text = records.read_text()
    for start, fields in ADDED.items():
        end = text.index("\n\n\n", text.index(start))
        text = text[:end] + "".join(f"\n    {each}" for each in fields) + text[end:]
    records.write_text(text)

    def run(*arguments):
        paths = [str(root), str(Path(reference.__file__).parent)]
        setup = f"import sys; sys.path[:0] = {paths}\n"
        done = subprocess.run(
            [sys.executable, "-c", setup + arguments[0], *map(str, arguments[1:])],
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def later_export(later, source, name):
    return later("from gpumon.cli import main; main()", "export", source, "-o", name)


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_an_added_field_takes_its_default_in_older_runs_and_exports(later):
    command("export", FORMAT_2, "-o", "old.jsonl")
    reference.store("needs", EVENTS, 50_000)
    command("export", "needs", "-o", "needs.csv")
    assert later_export(later, FORMAT_2, "new.jsonl").startswith("Wrote 1,000 rows")
    for old, new in zip(lines_of("old.jsonl"), lines_of("new.jsonl"), strict=True):
        pinned = None if old["left_bytes"] is None else 7
        promised = [name for name in TABLES["trials"].promised.split() if name in old]
        assert list(new)[: len(promised)] == promised
        assert new == old | {"warm": True, "tags": [], "fused": None, "pinned_bytes": pinned}
    for source in ("needs", "needs.csv"):
        later_export(later, source, "needs.jsonl")
        seen = {(r["status"], r["fused"], r["pinned_bytes"]) for r in lines_of("needs.jsonl")}
        assert seen == {("ok", False, 7), ("out_of_resources", None, None)}


def test_an_added_field_is_sealed_exported_and_imported_and_this_release_carries_it(later):
    later(WRITE_A_RUN)
    assert len(list_segments(Path("later"))) == 1

    def added(name):
        return [(r["warm"], r["tags"], r["fused"], r["pinned_bytes"]) for r in lines_of(name)]

    later_export(later, "later", "first.jsonl")
    assert added("first.jsonl")[:2] == [(True, [], False, 7), (False, ["a", "=b"], True, None)]
    for ending in ("csv", "jsonl", "parquet"):
        later_export(later, "later", f"t.{ending}")
        later_export(later, f"t.{ending}", "again.jsonl")
        assert added("again.jsonl") == added("first.jsonl")
    assert command("export", "later", "-o", "ours.jsonl").startswith("Wrote 900 rows")
    ours = [(warm, json.loads(tags), *rest) for warm, tags, *rest in added("ours.jsonl")]
    assert ours == added("first.jsonl")


def edit(segment, **columns):
    """As a later release might have written it."""
    table = pq.read_table(path := segment.table("trials"))
    changed = {name: pa.array([value] * len(table)) for name, value in columns.items()}
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | changed), path)
    (segment.run / "overview.bin").unlink(missing_ok=True)  # its checksums are of the old file
    return table["trial"].to_pylist()


@pytest.fixture
def run(tmp_path):
    path = reference.store(tmp_path / "run", EVENTS, 50_000).path
    assert len(list_segments(path)) > 3
    return path


def test_columns_that_only_some_segments_have_are_in_every_kind_of_table(run):
    _, second, third, *_ = list_segments(run)
    numbers = edit(second, watts=1.5, mixed=3)
    others = edit(third, mixed="=A1", odd=[1, 2])
    for ending in ("csv", "jsonl", "parquet"):
        assert command("export", run, "-o", f"t.{ending}").startswith("Wrote 240 rows")
    expected = dict.fromkeys(range(1, 241), (None, None, None))
    expected |= dict.fromkeys(numbers, (1.5, "3", None))
    expected |= dict.fromkeys(others, (None, "=A1", "[1, 2]"))
    for rows in (lines_of("t.jsonl"), pq.read_table("t.parquet").to_pylist()):
        assert [(r["watts"], r["mixed"], r["odd"]) for r in rows] == list(expected.values())
    cells = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert (len(cells), cells[others[0] - 1]["mixed"]) == (240, "'=A1")


def test_an_unknown_column_survives_merging_a_link_and_an_archive(run, tmp_path):
    count = len(edit(list_segments(run)[1], watts=1.5))
    other = stored(tmp_path / "other", timed(1, "k", 1.0)).path
    command("export", run, "-o", "run.gpumon")
    for source in (open_source("run.gpumon"), open_sources([str(run), str(other)])):
        tables = [unpack_table(pack_table(table)) for table in source.trial_tables()]
        watts = pa.concat_tables(tables, promote_options="default")["watts"]
        assert watts.drop_null().to_pylist() == [1.5] * count


def test_an_unknown_status_timing_or_method_costs_nothing(run):
    numbers = edit(list_segments(run)[1], status="pruned", timing="predicted", timed_by="cupti")
    source = open_source(str(run))
    assert source.snapshot().trials.statuses["pruned"] == len(numbers)
    trial = source.trial(numbers[0])
    assert (trial.timing, trial.outcome.timed_by) == ("predicted", "cupti")
    assert [len(unpack_table(pack_table(each))) for each in source.trial_tables()]
    assert not source.damage.warnings
    assert "pruned" in command("report", run)
    assert command("export", run, "-o", "t.jsonl").startswith("Wrote 240 rows")


@pytest.mark.parametrize("change", [{"time_ms": "fast"}, {"kernel": None}, {"status": "\x1b[2J"}])
def test_a_segment_that_holds_no_trials_is_named_when_its_rows_are_lost(run, change):
    lost = len(edit(segment := list_segments(run)[1], **change))
    said = command("export", run, "-o", "t.csv", expect=1)
    assert segment.table("trials").name in said and f"Wrote {240 - lost} rows" in said


@pytest.mark.parametrize("stretch", [(), ("--to", "200")])
def test_a_later_release_s_event_is_sealed_and_archived_whole_but_for_secrets(tmp_path, stretch):
    def event(time_s, **fields):
        return p.LaterEvent(time_s, {"type": "power_capped", "time_s": time_s, **fields})

    plain = event(0.5, watts=[300, {"to": 250}])
    secret = event(130.0, api_key="abcdef", runs=[{"line": "curl --token hunter2222", "n": 1}])
    run = reference.store(tmp_path / "run", [plain, *EVENTS, secret], 50_000).path
    assert pq.read_table(list_segments(run)[0].table("events"))["type"][0].as_py() == "power_capped"
    command("export", run, "-o", "run.gpumon", *stretch)
    hidden = event(130.0, api_key="***", runs=[{"line": "curl --token ***", "n": 1}])
    for name, expected in ((str(run), [plain, secret]), ("run.gpumon", [plain, hidden])):
        source = open_source(name)
        assert [each for each in source.events() if isinstance(each, p.LaterEvent)] == expected
        assert source.snapshot().done == 240 and not source.damage.warnings
    assert b"hunter" not in zipfile.ZipFile("run.gpumon").read("journal.jsonl")


def test_two_fields_of_one_name_are_refused():
    class Twice(Value, frozen=True):
        outcome: Outcome
        error: str = ""

    with pytest.raises(TypeError, match="two fields named error"):
        columns_of(Twice)


def test_findings_and_endings_come_back_from_columns_whatever_their_words(tmp_path):
    notice = p.Notice(1, "stall", "Anything. At all.", "why", series="Worker 3")
    ending = p.StateChanged(2, "failed", "One. Two.")
    command(
        "export", reference.store("run", [notice, ending]).path, "-o", "e.csv", "--table=events"
    )
    found, *rest = Opened(tmp_path / "e.csv").events
    assert (found.kind, found.series, rest) == ("stall", "Worker 3", [notice, ending])


def test_an_events_table_of_an_earlier_release_keeps_its_findings_and_ending(tmp_path):
    rows = "1,leak,Workers leak 2 MiB/s. Restart them.,leak\n2,fail,Failed. No room.,failed\n"
    found, _, ending = Opened(tmp_path / "e.csv", f"time_s,kind,message,reason\n{rows}").events
    assert (found.kind, found.series) == ("leak", "Workers")
    assert ending == p.StateChanged(2, "failed", "No room.")


def test_the_released_columns_keep_their_places():
    command("export", FORMAT_2.with_name("format-2-shards.gpumon"), "-o", "t.csv")
    assert (
        Path("t.csv")
        .read_text()
        .startswith(
            "time_s,kernel,shape,config,status,time_ms,timing,compile_ms,pid,gpu,error,trial,worker,"
            "spread_ms,repeats,cut_short,checked,tflops,gb_per_s,registers,spill_bytes,shared_bytes,"
            "rss_bytes,signal,stack,stderr,left_bytes,peak_bytes,gpu_left_bytes,gpu_peak_bytes,"
            "gpu_peak_exact,throttled,shard,host,"
        )
    )


def test_a_user_s_own_columns_are_ignored_even_if_a_trial_has_such_fields(tmp_path):
    text = "time_s,kernel,config,status,id,first,bytes\n1,k,{},OK,a-1,maybe,many\n"
    opened = Opened(tmp_path / "t.csv", text)
    assert (opened.report["trials"], opened.warnings) == ({"total": 1, "ok": 1}, [])


@pytest.mark.parametrize("index", [0, 1, -1])
@pytest.mark.parametrize("stretch", [(), ("--to", "200")])
def test_a_segment_that_is_gone_is_never_left_out_silently(run, index, stretch):
    segment = list_segments(run)[index]
    for path in segment.curves.parent.glob(f"{segment.curves.stem}.*"):
        path.unlink()
    assert "damaged or missing" in command("export", run, "-o", "t.csv", *stretch, expect=1)


def test_a_trial_that_was_damaged_before_it_was_sealed_is_not_left_out_silently(tmp_path):
    broken = p.LaterEvent(1, {"type": "trial", "candidate": 7})
    run = reference.store(tmp_path / "run", [broken, *EVENTS], 50_000).path
    assert "skipped 1 damaged line" in command("export", run, "-o", "t.csv", expect=1)


@pytest.mark.parametrize("segment_bytes", [20_000, 1 << 40])
def test_a_later_journal_s_fields_and_statuses_survive_sealing_and_a_stretch(segment_bytes):
    def of_later_release(event):
        if not isinstance(event, p.Trial):
            return event
        fields = json.loads(p.encode(event)) | {"lanes": [1, 2], "timing": "predicted"}
        fields["outcome"] |= {"status": "pruned", "watts": 1.5}
        return p.LaterEvent(event.time_s, fields)

    reference.store("run", map(of_later_release, EVENTS), segment_bytes)
    command("export", "run", "-o", "part.gpumon", "--to", "200")
    for source in ("run", "part.gpumon"):
        assert command("export", source, "-o", "t.jsonl").startswith("Wrote 240 rows")
        seen = {(r["status"], r["timing"], r["watts"], r["lanes"]) for r in lines_of("t.jsonl")}
        assert seen == {("pruned", "predicted", 1.5, "[1,2]")}


def test_a_later_release_s_roles_vendors_and_evidence_lose_no_event():
    later = {
        p.ProcessStarted: {"role": "tracer"},
        p.WorkerChanged: {"phase": "traced", "pool": "loky"},
        p.Planned: {"timing": "predicted"},
        p.GpusFound: {"gpus": [{"uuid": "u", "index": 0, "name": "Arc", "vendor": "intel"}]},
        p.Trial: {"tflops": 7.0},
    }
    found = {"type": "found", "kind": "disk_full", "series": "Disk", "evidence": {"paths": ["a"]}}
    events = [
        p.LaterEvent(e.time_s, json.loads(p.encode(e)) | later.get(type(e), {})) for e in EVENTS
    ]
    source = open_source(str(reference.store("run", [*events, p.LaterEvent(9, found)]).path))
    state = source.snapshot()
    assert (state.plan.timing, state.gpus.cards["u"].vendor) == ("predicted", "intel")
    assert len(state.processes.known) == sum(isinstance(e, p.ProcessStarted) for e in EVENTS)
    assert ("disk_full", "Disk") in state.findings and not source.damage.warnings
    for name in ("t.csv", "t.html", "t.gpumon"):
        assert command("export", "run", "-o", name).startswith("Wrote")
    assert "damaged" not in command("report", "t.gpumon")


def test_a_samples_file_may_lack_a_column_that_it_never_needed(run):
    before = command("export", run, "--table", "samples", "-o", "t.csv")
    for path in (run / "segments").glob("*.samples.parquet"):
        pq.write_table(pq.read_table(path).drop_columns("real"), path)
    (run / "overview.bin").unlink()
    assert command("export", run, "--table", "samples", "-o", "t.csv") == before
