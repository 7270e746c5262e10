"""A run stored by each format version opens whole, however it was copied."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support import Run, gpumon

from gpumon.protocol.events import Notice, encode
from gpumon.runlog.reader import FolderReader
from gpumon.sources.opening import open_source

STORED = Path(__file__).parent.parent / "data" / "format-1"


@pytest.fixture
def copy(tmp_path):
    return Run(shutil.copytree(STORED, tmp_path / "run"))


def results(run):
    report = run.report()
    del report["run"]["path"]
    return report


def test_format_1_opens_whole(copy):
    reader = FolderReader(copy.path)
    assert len(list(reader.events())) == len(copy.folder.journal.read_bytes().splitlines())
    report = copy.report()
    assert report["run"]["state"] == "finished"
    assert report["trials"] == {"total": 6, "ok": 3, "crashed": 1, "wrong": 1, "failed": 1}
    assert [(row["config"], row["retimed"]) for row in report["best"]] == [
        ({"how": "formula"}, True)
    ]
    assert {"restart", "crash", "resume"} <= {notice.kind for notice in copy.state.log.notices}
    assert copy.state.log.outputs


def test_a_format_1_job_opens_whole(tmp_path):
    run = Run(shutil.copytree(STORED.with_name("format-1-job"), tmp_path / "run"))
    reader = FolderReader(run.path)
    assert len(list(reader.events())) == len(run.folder.journal.read_bytes().splitlines())
    report = run.report()
    assert (report["run"]["kind"], report["run"]["exit_code"]) == ("wrapped", 0)
    assert (report["trials"], report["steps"]["total"]) == ({"total": 6, "ok": 4, "crashed": 2}, 5)
    assert [each["kind"] for each in report["findings"]] == ["non_finite_loss", "host_bound"]
    assert report["host"]["peak_total_bytes"]


@pytest.mark.parametrize("overview", [True, False])
def test_format_2_opens_whole(tmp_path, overview):
    path = shutil.copytree(STORED.with_name("format-2"), tmp_path / "run")
    if not overview:
        (path / "overview.bin").unlink()
    source = open_source(str(path))
    state = source.snapshot()
    assert (source.origin.title, source.origin.provenance["host"]) == ("Strided sums", "vm")
    assert (state.state, state.host.peak_total_bytes) == ("finished", 99310592)
    assert state.trials.statuses == {"ok": 996, "failed": 2, "crashed": 2}
    assert [each.trial.candidate.config for each in state.trials.winners()] == [
        {"step": 500},
        {"step": 466},
    ]
    assert len(list(source.events())) == 2096
    assert sum(map(len, source.trial_tables())) == 1000
    if overview:
        assert state.trials.forgotten == 1000
        assert len(source.closeup(0, state.time_s, ["strided_sum"]).dots.numbers) == 1000
    assert not source.damage.warnings


def holds(found, expected):
    """A later release may add keys. From format 3 on, a finding's words are not stored."""
    if isinstance(expected, dict):
        return all(holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


@pytest.mark.parametrize("overview", [True, False])
@pytest.mark.parametrize("name", ["format-2-job", "format-3-job", "format-3"])
def test_a_stored_run_has_the_report_that_its_own_release_gave(tmp_path, name, overview):
    path = shutil.copytree(STORED.with_name(name), tmp_path / "run")
    if not overview:
        (path / "overview.bin").unlink()
    source = open_source(str(path))
    assert (next(source.batches()).state is not None) == overview  # no replay
    expected = json.loads(STORED.with_name(f"{name}.report.json").read_text())
    assert expected["findings"] and holds(results(Run(path)), expected)
    assert not source.damage.warnings
    if overview:
        assert source.closeup(0, 20, []).get("rss_bytes", "Total").peak


def test_a_format_2_archive_of_shards_opens_whole():
    source = open_source(str(STORED.with_name("format-2-shards.gpumon")))
    state = source.snapshot()
    assert (source.origin.title, source.origin.note) == ("Two shards", "Six of the sums")
    assert [(part.state, part.done) for part in state.parts] == [("finished", 3)] * 2
    assert not source.damage.warnings


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
    ],
    ids=["crlf", "bom", "blank lines", "no last newline"],
)
def test_a_run_saved_by_an_editor_reads_the_same(copy, change):
    clean = results(copy)
    for name in ("journal.jsonl", "meta.json", "status.json"):
        (copy.path / name).write_bytes(change((copy.path / name).read_bytes()))
    assert results(copy) == clean
    assert gpumon("report", copy.path).stderr == ""


def test_a_damaged_line_costs_only_itself(copy):
    clean, lines = results(copy), copy.folder.journal.read_bytes().splitlines(keepends=True)
    lines[3:3] = [b"\xff\0 not json\n", b'{"type":"trial","time_s":"soon"}\n']
    copy.folder.journal.write_bytes(b"".join(lines))
    assert results(copy) == clean
    assert "skipped 2 damaged" in gpumon("export", copy.path, "-o", "out.csv", expect=1).stderr


def test_a_newer_format_is_refused_by_name(copy):
    (copy.path / "meta.json").write_text(json.dumps({"format": 4}))
    assert "format version 4" in gpumon("report", copy.path, expect=2).stderr


def test_a_job_s_text_is_no_formula_in_a_spreadsheet(copy):
    with copy.folder.journal.open("ab") as file:
        file.write(encode(Notice(9, "crash", '=HYPERLINK("x"),\n"quoted"')))
    gpumon("export", copy.path, "--table", "events", "-o", "events.csv")
    with Path("events.csv").open(newline="") as file:
        assert list(csv.DictReader(file))[-1]["message"] == '\'=HYPERLINK("x"),\n"quoted"'


def test_a_cut_last_line_is_reported(copy):
    copy.folder.journal.write_bytes(copy.folder.journal.read_bytes()[:-9])
    assert "skipped 1 damaged" in gpumon("report", copy.path).stderr
    assert "skipped 1 damaged" in gpumon("export", copy.path, "-o", "out.csv", expect=1).stderr
    assert len(copy.state.trials.latest) == 6


def test_a_report_prints_in_an_ascii_locale(copy, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "how=formula" in gpumon("report", copy.path).stdout
