"""Archives reopen whole, carry nothing private, and cannot be turned against their reader."""

import json
import random
import stat
import zipfile
from pathlib import Path

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed

from gpumon.errors import InputError
from gpumon.formats import archive
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.runlog import provenance
from gpumon.runlog.folder import Summary
from gpumon.runlog.labels import annotate
from gpumon.sources.opening import open_source, open_sources
from gpumon.views.report import report

DATA = Path(__file__).parent.parent / "data"
EVENTS = list(reference.events(100, 200, 4, workers=2, gpus=1))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = reference.store(tmp_path_factory.mktemp("runs") / "long", EVENTS, 80_000)
    annotate(folder, "baseline", "before the fix")
    provenance.store(folder.path, {"$BEAM": "2"})
    return folder.path


def report_of(*names):
    source = open_sources(list(map(str, names)))
    document = report(source.origin, source.snapshot())
    assert source.damage.warnings == [] or names[0].suffix == ".log"
    del document["run"]["path"]
    return document


def contents_of(name):
    with zipfile.ZipFile(name) as packed:
        return {each: packed.read(each) for each in packed.namelist()}


def zipped(files, name="x.gpumon"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as packed:
        for each, content in files.items():
            packed.writestr(each, content)
    return Path(name)


@pytest.mark.parametrize("stored_run", [None, "format-1", "format-1-job"])
def test_an_archive_reopens_whole_under_any_name(run, stored_run):
    original = DATA / stored_run if stored_run else run
    command("export", original, "-o", "x.gpumon", "--with-output")
    Path("x.gpumon").rename("attachment")
    assert report_of("attachment") == report_of(original)
    assert list(open_source("attachment").events()) == list(open_source(str(original)).events())


def test_a_stretch_reopens_with_its_name_and_says_what_it_is(run):
    command("export", run, "-o", "x.gpumon", "--from", 60, "--to", 80)
    source = open_source("x.gpumon")
    state, origin = source.snapshot(), source.origin
    assert (origin.id, origin.title, origin.note) == ("long", "baseline", "before the fix")
    assert origin.provenance == {"$BEAM": "2"}
    assert state.trials.latest == [
        e for e in EVENTS if isinstance(e, p.Trial) and 60 <= e.time_s <= 80
    ]
    assert len(state.curves.of(metrics.RSS)["Worker 2"].values) == 21  # and the gap that ends it
    assert "stretch from 1:00" in state.status.reason


def test_several_sources_keep_their_parts(run, tmp_path):
    other = stored(tmp_path / "other", timed(1, "k", 2.0)).path
    command("export", run, other, "-o", "x.gpumon")
    command("export", run, other, "-o", "t.jsonl")
    state = open_source("x.gpumon").snapshot()
    assert [part.done for part in state.parts] == [200, 1]
    rows = [json.loads(line) for line in Path("t.jsonl").read_text().splitlines()]
    assert ({row["shard"] for row in rows}, len(rows)) == ({0, 1}, 201)


def test_another_tool_s_log_stays_one_in_an_archive():
    log = DATA / "logs" / "inductor-2.13-cpu.log"
    command("export", log, "-o", "x.gpumon")
    assert report_of("x.gpumon") == report_of(log)


def test_nothing_private_or_live_is_carried(tmp_path):
    request = replace(reference.REQUEST, on_alert="curl https://example.test/SECRET1")
    said = p.Output(1, "p1", "login --password SECRET2\n")
    folder = reference.store(tmp_path / "run", [*EVENTS[:-1], said], 200_000, request)
    folder.write_summary(Summary("running", pid=1, socket="/tmp/SECRET3"))
    (folder.path / "spec-ab.py").write_text('token = get()\nAPI_KEY = "SECRET4"\n')
    (folder.path / "spec-cd.py").symlink_to(folder.path / "notes.txt")
    for name in ("output.log", "alerts.log", "lock", "heartbeat", "job.sh", "notes.txt"):
        (folder.path / name).write_text("SECRET5")
    command("export", folder.path, "-o", "x.gpumon")
    files = contents_of("x.gpumon")
    assert [name for name, content in files.items() if b"SECRET" in content] == []
    assert files["spec-ab.py"] == b'token = get()\nAPI_KEY = "***"\n'
    state = open_source("x.gpumon").snapshot()
    assert (state.done, state.state, state.request.on_alert) == (200, "interrupted", None)


def test_a_zipped_run_folder_opens_and_another_zip_is_no_archive(run):
    files = {f"a b/{p.relative_to(run)}": p.read_bytes() for p in run.rglob("*") if p.is_file()}
    assert report_of(zipped(files | {"__MACOSX/._x": "", "a b/notes.txt": ""})) == report_of(run)
    assert not archive.is_archive(zipped({"xl/workbook.xml": ""}))


def link():
    entry = zipfile.ZipInfo("segments")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        *(({name: "x"}, "leads outside") for name in ("../label.json", "a/../../label.json")),
        *(({name: "x"}, "leads outside") for name in ("/label.json", "..\\x", "C:label.json")),
        ({link(): ".."}, "is a link"),
        ({"backend.log": 65 << 20}, "over the limit of 64 MiB"),
        ({f"f{n}": "" for n in range(60)}, "limit of 50 files"),
    ],
)
def test_a_hostile_archive_is_refused_before_anything_is_written(
    tmp_path, monkeypatch, extra, message
):
    monkeypatch.setattr(archive, "MAX_FILES", 50)
    extra = {name: bytes(each) if isinstance(each, int) else each for name, each in extra.items()}
    path = zipped({"meta.json": "{}", "journal.jsonl": "", **extra})
    (into := tmp_path / "a" / "b").mkdir(parents=True)
    with pytest.raises(InputError, match=message):
        archive.unpack(path, into)
    assert list((tmp_path / "a").rglob("*")) == [into]


def test_a_newer_format_and_a_cut_copy_are_named(run):
    command("export", run, "-o", "x.gpumon")
    zipped(contents_of("x.gpumon") | {"meta.json": '{"format": 99}'}, "new.gpumon")
    refusal = command("report", "new.gpumon", expect=2)
    assert "format version 99" in refusal
    assert "new.gpumon" in refusal
    Path("x.gpumon").write_bytes(Path("x.gpumon").read_bytes()[:-5000])
    assert "cut-off" in command("report", "x.gpumon", expect=2)


def test_a_damaged_segment_in_an_archive_costs_only_itself(run):
    command("export", run, "-o", "x.gpumon")
    with zipfile.ZipFile("x.gpumon") as packed:
        entry = next(each for each in packed.infolist() if "samples" in each.filename)
    content = bytearray(Path("x.gpumon").read_bytes())
    content[entry.header_offset + 500] ^= 0xFF
    Path("x.gpumon").write_bytes(content)
    printed = command("report", "x.gpumon")
    assert entry.filename in printed
    assert "200 / 200" in printed


def test_any_damage_is_refused_or_survived(tmp_path):
    command("export", stored(tmp_path / "run", timed(1, "k", 1.0)).path, "-o", "x.gpumon")
    whole, draw, refused = Path("x.gpumon").read_bytes(), random.Random(1), 0
    for attempt in range(400):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(len(content))] = draw.choice((0, 255, draw.randrange(256)))
        (path := Path("x.gpumon")).write_bytes(content)
        (into := tmp_path / str(attempt)).mkdir()
        try:
            if archive.is_archive(path):
                archive.unpack(path, into)
        except InputError:
            refused += 1
    assert 100 < refused < 400
