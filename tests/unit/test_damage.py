"""Whatever is damaged, an export saves the rest, says what it lacks, and exits with 1."""

import csv
import gzip
import random
import shutil
from pathlib import Path

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed

from gpumon.runlog.damage import Damage
from gpumon.runlog.folder import FORMAT, Meta, RunFolder, Summary
from gpumon.runlog.segments import list_segments
from gpumon.sources.opening import open_source

TRIALS = [timed(n, "k", 1.0 + n) for n in range(1, 61)]
MEMORY = "time_s,rss_bytes\n" + "".join(f"{n},{300_000_000 + n}\n" for n in range(500))


def finished(path, segment_bytes=1 << 30, **options):
    folder = stored(path, *TRIALS, segment_bytes=segment_bytes, **options)
    folder.write_summary(Summary("finished", done=len(TRIALS), duration_s=61))
    return folder.path


def cut(path, size_bytes):
    path.write_bytes(path.read_bytes()[:size_bytes])


def cut_table(run):
    cut(list_segments(finished(run, 4000))[0].table("trials"), 300)


def lost_segment(run):
    for path in list_segments(finished(run, 4000))[0].lines.parent.glob("000000000000-*"):
        path.unlink()


def lost_segments_and_overview(run):
    shutil.rmtree(finished(run, 4000) / "segments")
    (run / "overview.bin").unlink()


def garbled_line(run):
    journal = finished(run) / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"i":7}', b"\0\0"))


def cut_between_lines(run):
    journal = finished(run) / "journal.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:30]))


def shards(run):
    whole = replace(reference.REQUEST, parts=2)
    RunFolder.create(run, Meta(FORMAT, "run", 0, "", whole))
    return [finished(run / f"shard-{n}", 4000, request=replace(whole, part=n)) for n in (0, 1)]


def unreadable_shard(run):
    cut(shards(run)[1] / "meta.json", 20)


def lost_shard(run):
    shutil.rmtree(shards(run)[1])


def cut_table_of_shard(run):
    cut(list_segments(shards(run)[1])[0].table("trials"), 300)


HARMS = [cut_table, lost_segment, lost_segments_and_overview, garbled_line, cut_between_lines]


@pytest.mark.parametrize("harm", [*HARMS, unreadable_shard, lost_shard, cut_table_of_shard])
def test_each_format_saves_the_rest_and_says_what_is_missing(tmp_path, harm):
    harm(run := tmp_path / "run")
    said = command("export", run, "-o", "t.csv", expect=1)
    rows = len(list(csv.DictReader(Path("t.csv").read_text().splitlines())))
    total = 120 if harm is cut_table_of_shard else 60
    assert rows > 0
    assert (f"{total - rows} of the run's {total} trials" if rows < total else "shard 1") in said
    for name, *options in (
        ["x.html"],
        ["x.trace.json"],
        ["x.parquet", "--table=samples"],
        ["whole.gpumon"],
        ["stretch.gpumon", "--to=99"],
    ):
        command("export", run, "-o", name, *options, expect=1)
        assert Path(name).stat().st_size
    assert "Note: " in Path("x.html").read_text()
    for archive in ("whole.gpumon", "stretch.gpumon"):
        assert said.splitlines()[0] in command("report", archive)
        assert f"Wrote {rows} rows" in command("export", archive, "-o", "t.csv", expect=1)
    assert "is damaged" in command("compare", run, "whole.gpumon", "--fail-slower=5", expect=1)


def test_no_changed_byte_of_a_table_goes_unnoticed(tmp_path):
    run, chance = finished(tmp_path / "run", 4000), random.Random(0)
    whole = (path := list_segments(run)[0].table("trials")).read_bytes()
    for at in chance.sample(range(len(whole)), 25):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert path.name in command("export", run, "-o", "t.jsonl", expect=1)


def test_another_tool_s_lost_rows_count_but_not_its_unfinished_last_line():
    Path("growing.csv").write_text(MEMORY + "500")
    Path("holed.csv").write_text(MEMORY.replace("\n7,", "\n,"))
    Path("cut.csv.gz").write_bytes(gzip.compress(MEMORY.encode())[:-40])
    for name, code in (("growing.csv", 0), ("holed.csv", 1), ("cut.csv.gz", 1)):
        command("export", name, "--table=samples", "-o", "out.csv", expect=code)


def test_an_older_host_s_note_of_a_loss_is_one():
    lost = "skipped x, which is damaged or missing. The rest of the run is whole."
    (damage := Damage()).add(Damage(notes=[lost, "a.log has few or no timestamps."]))
    assert damage.losses == [lost]


def test_a_note_is_stored_without_a_known_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "correct-horse")
    command("annotate", run := finished(tmp_path / "run"), "--note", "ran with correct-horse")
    assert open_source(str(run)).origin.note == "ran with ***"
