"""Tables, reports, traces and pictures, of a run with sealed segments and of awkward text."""

import csv
import io
import itertools
import json
import re
import shutil
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import command, stored, timed, trial

from gpumon.errors import GpumonError
from gpumon.formats.exports import table_files
from gpumon.formats.exports.charts import sheet
from gpumon.formats.exports.export import export
from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.exports.tables import TABLES
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.records import Finalist, Outcome
from gpumon.runlog.labels import annotate
from gpumon.runlog.segments import list_segments
from gpumon.sources.opening import open_source
from gpumon.state.winners import tflops
from gpumon.units import printable

DOCS = (Path(__file__).parents[2] / "docs" / "sharing.md").read_text()
EVENTS = list(reference.events(240, 480, 8, workers=3, gpus=2))
TRIALS = [each for each in EVENTS if isinstance(each, p.Trial)]
MARKUP = '</title></text><script src=//x>alert(1)</script><img src=x>"&\x1b]0;hi\x07'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = reference.store(tmp_path_factory.mktemp("runs") / "long", EVENTS, 150_000)
    assert len(list_segments(folder.path)) > 3
    return folder.path


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def rows_of(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("table", TABLES)
def test_the_three_formats_hold_the_same_documented_table(run, table):
    for ending in ("csv", "jsonl", "parquet"):
        command("export", run, "-o", f"t.{ending}", "--table", table)
    columnar = pq.read_table("t.parquet")
    promised = [name for name in TABLES[table].promised.split() if name not in ("shard", "host")]
    assert columnar.column_names[: len(promised)] == promised
    section = DOCS.split(f"### `{table}`")[1].split("\n#")[0]
    assert [name for name in promised or columnar.column_names if f"`{name}`" not in section] == []
    assert len(columnar) or table == "steps"
    for row, line, cells in zip(
        columnar.to_pylist(), lines_of("t.jsonl"), rows_of("t.csv"), strict=True
    ):
        for name, value in row.items():
            is_json = value and name in TABLES[table].json_columns
            assert line[name] == (json.loads(value) if is_json else value)
            if isinstance(value, float):
                assert float(cells[name]) == value
            else:
                assert cells[name] == ("" if value is None else str(value))


def test_trials_are_exported_as_they_were_recorded(run):
    assert "Wrote 480 rows" in command("export", run, "-o", "t.csv")
    for number, (row, each) in enumerate(zip(rows_of("t.csv"), TRIALS, strict=True), 1):
        assert (row["trial"], row["status"]) == (str(number), each.outcome.status)
        assert row["config"] == json.dumps(each.candidate.config)
        assert float(row["tflops"] or 0) == (tflops(each, each.outcome.time_ms) or 0)


def test_a_stretch_has_every_reading_in_it_with_its_process(run):
    command("export", run, "-o", "all.jsonl", "--table", "samples")
    command(
        "export", run, "-o", "part.jsonl", "--table", "samples", "--from", "3:10", "--to", "220s"
    )
    part = lines_of("part.jsonl")
    assert part == [row for row in lines_of("all.jsonl") if 190 <= row["time_s"] <= 220]
    sizes = [row for row in part if row["metric"] == "rss_bytes"]
    assert {row["worker"] for row in sizes} == {1, 2, 3}
    assert all(isinstance(row["value"], int) for row in sizes)


def test_a_stretch_has_its_own_winners_and_peaks_and_the_run_s_numbers(run):
    source = open_source(str(run))
    assert reference.spike_at(240) == 150
    before, around = (Excerpt(source, each).state() for each in ((20, 100), (140, 160)))
    assert before.host.peak_total_bytes < reference.SPIKE_BYTES / 4
    assert around.curves.of(metrics.RSS)["Worker 1"].peak == reference.SPIKE_BYTES
    inside = [(n, each) for n, each in enumerate(TRIALS, 1) if 20 <= each.time_s <= 100]
    assert before.trials.failures == [pair for pair in inside if pair[1].outcome.status != "ok"]
    fastest = min(each.outcome.time_ms or 9e9 for _, each in inside)
    assert (before.done, min(w.time_ms for w in before.trials.winners())) == (len(inside), fastest)


def test_a_stretch_s_winner_is_none_that_failed_when_run_again(tmp_path):
    finals = [
        p.Retimed(5, "k", {}, "p1", [each]) for each in (Finalist(2, error="x"), Finalist(1, 1.5))
    ]
    run = stored(
        tmp_path / "run", *(timed(n, "k", ms) for n, ms in ((1, 2), (2, 1), (3, 3))), *finals
    )
    command("export", run.path, "-o", "x.gpumon", "--from", 1.5)
    cut = Excerpt(open_source(str(run.path)), (1.5, 9)).state()
    for state in (cut, open_source("x.gpumon").snapshot()):
        assert [each.time_ms for each in state.trials.winners()] == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "x.json"], "Cannot tell the format"),
        (["-o", "x.html", "--table", "steps"], "--table is for"),
        (["-o", "x.csv", "--from", "soon"], "not a time into the run"),
        (["-o", "x.csv", "--from", "2m", "--to", "1m"], "later than --from"),
        (["-o", "x.csv", "--from", "1h"], "The run lasted 4:00"),
    ],
)
def test_a_mistake_is_named(run, tmp_path, arguments, message):
    assert message in command("export", run, *arguments, expect=2)
    assert list(tmp_path.iterdir()) == []


def test_no_file_that_is_read_is_replaced(run):
    assert "run's own" in command(
        "export", run, "-o", list_segments(run)[0].table("trials"), expect=2
    )
    command("export", run, "-o", "t.csv")
    assert "being read" in command("export", "t.csv", "-o", "t.csv", expect=2)


@pytest.mark.parametrize("stretch", [None, (10, 200)])
@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet", "html", "trace.json", "gpumon"])
def test_a_cancelled_export_leaves_the_old_file_and_no_other(run, tmp_path, ending, stretch):
    (path := tmp_path / f"out.{ending}").write_text("old")
    calls = itertools.count()

    def cancel(share):
        assert share is None or 0 <= share <= 1
        if next(calls):
            raise GpumonError("Cancelled.")

    with pytest.raises(GpumonError, match="Cancelled"):
        export(open_source(str(run)), "trials", path, stretch, cancel)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_damaged_segment_costs_only_its_trials(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    lost = len(pq.read_table(damaged := list_segments(copy)[1].table("trials")))
    damaged.write_bytes(damaged.read_bytes()[:300])
    assert damaged.name in command("export", copy, "-o", "t.csv", expect=1)
    assert len(rows_of("t.csv")) == 480 - lost


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.none() | st.text('=+-@\t\r\n",; a\x1b\x9b\0é\u2028', max_size=6),
            st.none() | st.floats(),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_any_text_and_number_reads_back_and_is_no_formula_or_escape(rows):
    texts, numbers = zip(*rows, strict=True)
    columns = {"trial": range(len(rows)), "error": pa.array(texts, "string")}
    table = pa.table(columns | {"time_ms": pa.array(numbers, "float64")})
    table_files.write_csv(as_csv := io.BytesIO(), table.schema, [table])
    table_files.write_json_lines(as_lines := io.BytesIO(), table.schema, [table])
    cells = list(csv.reader(io.StringIO(as_csv.getvalue().decode(), newline="")))[1:]
    lines = map(json.loads, as_lines.getvalue().decode("ascii").splitlines())
    for (text, number), (_, cell, figure), line in zip(rows, cells, lines, strict=True):
        known = number if number is not None and abs(number) < float("inf") else None
        assert (line["error"], line["time_ms"]) == (text, known)
        assert cell.removeprefix("'") == printable(text or "")
        assert not cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        assert (float(figure) if figure else None) == known


def test_the_documented_pandas_example_finds_the_winners(run):
    command("export", run, "-o", "trials.parquet")
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1], names := {})
    winners = open_source(str(run)).snapshot().trials.winners()
    assert sorted(names["best"].time_ms) == sorted(each.time_ms for each in winners)


def test_a_trace_has_a_track_for_each_worker_and_memory_counters(run):
    command("export", run, "-o", "t.trace.json")
    entries = json.loads(Path("t.trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in entries if e["name"] == "thread_name"}
    slices, counters = defaultdict(list), defaultdict(list)
    for entry in entries:
        if entry["ph"] == "X":
            slices[names[entry["tid"]]].append((entry["ts"], entry["ts"] + entry["dur"]))
        elif entry["ph"] == "C":
            counters[entry["name"]].append(*entry["args"].values())
    assert {name: len(each) for name, each in slices.items()} == {
        f"Worker {n}": 160 for n in (1, 2, 3)
    }
    assert all(a[1] <= b[0] for each in slices.values() for a, b in itertools.pairwise(each))
    assert slices["Worker 1"][0] == (100_000, round(TRIALS[0].time_s * 1e6))
    assert max(counters["Worker 1"]) == reference.SPIKE_BYTES >> 20
    assert {"Total", "GPU 0 used", "GPU 1 used"} <= counters.keys()
    assert sum(entry["name"] == "retire" for entry in entries) == 8


class Page(HTMLParser):
    def __init__(self, name):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(name).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_a_report_has_its_sections_and_needs_nothing_else(run):
    command("export", run, "-o", "r.html")
    page = Page("r.html")
    wanted = (
        "How it ended",
        "Host memory",
        "GPU memory",
        "Kernel times",
        "Winners",
        "OutOfResources",
    )
    assert [
        each for each in (*wanted, "2 × Test GPU", "Worker 1: 40 GiB") if each not in page.text
    ] == []
    assert "svg" in page.tags
    assert not page.attributes & {"src", "href"}


def test_a_job_s_text_is_only_text_in_a_report_and_a_picture(tmp_path):
    failure = Outcome("failed", error=MARKUP, stack=MARKUP, stderr="HF_TOKEN=abcdef123456")
    folder = stored(
        tmp_path / "run",
        timed(1, MARKUP, 1.0, shape={MARKUP: MARKUP}),
        trial(2, failure, MARKUP),
        p.Sample(2, {"bytes": {MARKUP: 5 << 20}}),
        p.Found(3, "leak", MARKUP, MARKUP, MARKUP, evidence={MARKUP: MARKUP}),
        p.Notice(3, MARKUP, MARKUP),
    )
    annotate(folder, MARKUP, MARKUP)
    command("export", folder.path, "-o", "r.html")
    page = Page("r.html")
    assert not page.tags & {"script", "img"}
    assert page.text.count("<script src=//x>") > 10
    assert "\x1b" not in page.text
    assert "abcdef123456" not in page.text
    picture = ElementTree.fromstring(sheet(MARKUP, open_source(str(folder.path)).snapshot(), None))
    assert {each.tag.rpartition("}")[2] for each in picture.iter()} == {
        "svg",
        "rect",
        "g",
        "text",
        "path",
    }


@pytest.mark.parametrize("time_ms", [None, 0.0, -1.0, 1e-300, 9e29])
def test_an_empty_run_or_an_absurd_time_still_exports(tmp_path, time_ms):
    events = [timed(1, "k", time_ms), p.Step(1, 2**62, time_ms)] if time_ms is not None else []
    folder = stored(tmp_path / "run", *events)
    for name in ("r.html", "t.trace.json", "t.parquet"):
        command("export", folder.path, "-o", name)
    command("export", folder.path, "-o", "t.jsonl", "--table", "steps")
    assert len(lines_of("t.jsonl")) == len(pq.read_table("t.parquet")) == len(events) // 2
    assert "How it ended" in Page("r.html").text
