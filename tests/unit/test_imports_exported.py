"""A table that gpumon exported opens as the run that it came from."""

import json

import pytest
import reference
from imports_support import Opened
from support import LOGS, MIB

from gpumon.findings.kinds import KINDS, in_words
from gpumon.findings.replay import with_findings
from gpumon.formats.exports.export import export
from gpumon.formats.exports.tables import TABLES
from gpumon.protocol import metrics
from gpumon.protocol.events import (
    Notice,
    ProcessStarted,
    Sample,
    StateChanged,
    Trial,
    WorkerChanged,
)
from gpumon.protocol.records import Candidate, Outcome
from gpumon.sources.opening import open_source

ENDINGS = ["csv", "jsonl", "parquet"]
ERROR = '=HYPERLINK("x"), said\n\n"line" 3\nAUTOTUNE mm(1x1, 1x1)\n  mm 0.0265 ms 100.0%'


def round_trip(name, table, path):
    export(open_source(str(name)), table, path)
    return Opened(path.rename(path.with_name("renamed")))


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("table", [name for name in TABLES if name != "best"])
def test_exporting_an_import_gives_the_same_table(tmp_path, table, ending):
    run = LOGS / "tinygrad-steps.log" if table == "steps" else LOGS.parent / "format-1"
    export(open_source(str(run)), table, tmp_path / "first.jsonl")
    assert not round_trip(run, table, tmp_path / f"table.{ending}").warnings
    export(open_source(str(tmp_path / "renamed")), table, tmp_path / "second.jsonl")
    first, second = (
        (tmp_path / f"{n}.jsonl").read_text().splitlines() for n in ("first", "second")
    )
    assert len(first) > 3
    for before, after in zip(map(json.loads, first), map(json.loads, second), strict=True):
        for name in ("tflops", "gb_per_s"):
            assert after.pop(name, None) == pytest.approx(before.pop(name, None))
        assert after == before


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_s_text_comes_back_as_it_was(tmp_path, ending):
    trial = Trial(
        1, Candidate(0, "-k", {}, {"a": "é"}), Outcome("failed", error=ERROR), "measured", "7", 7
    )
    events = [
        trial,
        Notice(1, "note", "'quoted'"),
        Notice(1, "note", "@all"),
        StateChanged(2, "failed", "Why."),
    ]
    run = reference.store(tmp_path / "run", events).path
    assert round_trip(run, "trials", tmp_path / f"t.{ending}").state.trials.latest == [trial]
    assert round_trip(run, "events", tmp_path / f"e.{ending}").events == events[1:]


def test_samples_give_the_curves_and_findings_of_their_run(tmp_path):
    def sample(second):
        rss = {"a": 90 * MIB, "b": (100 + 2 * second) * MIB}
        return Sample(second, {metrics.RSS: rss, metrics.GPU_USED: {"GPU-1": 500 * MIB}})

    events = [
        ProcessStarted(0, "a", 7, "backend", "backend"),
        ProcessStarted(0, "b", 8, "spare", "spare"),
    ]
    events += [WorkerChanged(0, "b", "ready", 2), *map(sample, range(120))]
    judged = [*with_findings(events, reference.REQUEST, KINDS), StateChanged(119, "finished")]
    run = reference.store(tmp_path / "run", judged).path
    native = open_source(str(run)).snapshot()
    copy = round_trip(run, "samples", tmp_path / "samples.csv")
    assert copy.findings == [("leak", "Workers", True)]
    for name, found in native.findings.items():
        other = copy.state.findings[name]
        assert (other.first_alert_s, in_words(other.found).message) == (
            found.first_alert_s,
            in_words(found.found).message,
        )
    for name in ("Total", "Backend", "Worker 2"):
        assert (
            copy.state.curves.of(metrics.RSS)[name].values[:120]
            == native.curves.of(metrics.RSS)[name].values[:120]
        )
    assert copy.state.curves.of(metrics.GPU_USED)["GPU-1"].peak == 500 * MIB
    (announced,) = round_trip(run, "events", tmp_path / "events.csv").report["findings"]
    assert announced["kind"] == "leak" and announced["first_alert_s"] == found.first_alert_s


def test_a_memory_csv_keeps_its_verdicts_through_an_export(tmp_path):
    rows = "".join(f"{second},{100 + second},{50 if second < 9 else ''}\n" for second in range(200))
    direct = Opened(tmp_path / "memory.csv", f"time_s,=a@b (MiB),c (MiB)\n{rows}")
    copy = round_trip(tmp_path / "memory.csv", "samples", tmp_path / "samples.csv")
    assert copy.findings == [("leak", "=a@b (MiB)", True)] and copy.report == direct.report | {
        "run": copy.report["run"]
    }


@pytest.mark.parametrize("column", ["status", "timing", "timed_by"])
@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_trial_whose_choice_is_no_word_is_damaged(tmp_path, column, ending):
    good = {"time_s": 1, "kernel": "k", "config": "{}", "status": "ok", column: "later_word"}
    rows = [good, good | {column: ";ok"}]
    cells = [",".join(map(str, each)) for each in (good, *(row.values() for row in rows))]
    lines = cells if ending == "csv" else ["", *map(json.dumps, rows)]
    opened = Opened(tmp_path / "table", "\n".join([*lines, ""]))
    assert opened.state.done == 1
    assert opened.warnings[0].endswith(f"line 3: ';ok' is not a valid {column}.")


def growing(tmp_path, *sources):
    rows = (f"{s},{name},rss_bytes,{(100 + s) * MIB}\n" for s in range(200) for name in sources)
    return Opened(tmp_path / "samples.csv", "time_s,source,metric,value\n" + "".join(rows))


def test_a_source_with_no_role_is_a_curve_and_no_main_process(tmp_path):
    opened = growing(tmp_path, "trainer:7")
    assert opened.findings == [("leak", "trainer:7", True)] and not opened.state.processes.known
    assert opened.state.curves.of(metrics.RSS)["trainer:7"].peak == 299 * MIB


def test_the_processes_of_shards_keep_their_roles_and_may_share_a_pid(tmp_path):
    known = growing(tmp_path, "shard 0/worker:7", "shard 1/backend:7").state.processes.known
    assert [(each.role, each.pid) for each in known.values()] == [("worker", 7), ("backend", 7)]
