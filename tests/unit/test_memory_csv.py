import gzip
import math
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from leak_scores import DATA

from gpumon.errors import InputError
from gpumon.formats import text
from gpumon.formats.imports import memory_csv, read_log, traces
from gpumon.formats.imports.memory_csv import read_table
from gpumon.formats.imports.reading import Reading
from gpumon.protocol.events import Sample
from gpumon.sources.opening import open_source
from gpumon.units import GIB, KIB, MIB

HEADER = "time_s,größe,b\n"
ROWS = ["0,1000000,\n", "0.5,2000000,30\n", "1.5,3000000,40\n"]
CLEAN = HEADER + "".join(ROWS)
EXPECTED = ([0, 0.5, 1.5], {"größe": [1e6, 2e6, 3e6], "b": [None, 30, 40]})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "memory.csv"


def read_traces(reading):
    """Every column of numbers, before those that are no sizes are left out."""
    series = read_table(reading).traces.series
    times_s = next(iter(series.values())).times_s
    start_s = times_s[0] if abs(times_s[0]) > 1e9 else 0
    columns = {name: each.values for (_, name), each in series.items()}
    return SimpleNamespace(times_s=[each - start_s for each in times_s], columns=columns)


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    reading = Reading(path, None)
    return SimpleNamespace(**vars(read_traces(reading)), skipped_lines=reading.skipped)


def plain(traces):
    return list(traces.times_s), {
        name: [None if math.isnan(value) else value for value in values]
        for name, values in traces.columns.items()
    }


SAME = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16")},
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "zeros after a crash": CLEAN + "\0" * 50,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("000000", ".000.000"),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "thousands": CLEAN.replace("2000000", '"2,000,000"').replace("3000000", "3\u202f000\u202f000"),
    "scientific": CLEAN.replace("000000", ".0E+06"),
    "titles": "Memory over time, run 3\nDate,2026-01-05\n\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "blank lines": CLEAN.replace("\n", "\n\n,,\n"),
    "joined files": HEADER + ROWS[0] + "\ufeff" + HEADER + ROWS[1] + ROWS[2],
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "short row": CLEAN.replace("1000000,", "1000000"),
    "n/a": CLEAN.replace("1000000,", "1000000,N/A"),
    "out of order": HEADER + "".join(reversed(ROWS)),
    "row index": "," + HEADER + "".join(f"{at},{row}" for at, row in enumerate(ROWS)),
    "time last": "größe,b,time_s\n1000000,,0\n2000000,30,0.5\n3000000,40,1.5",
    "milliseconds": "Elapsed (ms),größe,b\n0,1000000,\n500,2000000,30\n1500,3000000,40\n",
    "timestamps": "timestamp,größe,b\n2026-01-05 00:00:00.5,2000000,30\n"
    "2026-01-05T00:00:00Z,1000000,\n2026-01-04T23:00:01.500-01:00,3000000,40\n",
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_reads_the_same_however_it_was_saved(path, form):
    traces = read(path, SAME[form])
    assert plain(traces) == EXPECTED
    assert traces.skipped_lines == 0


@pytest.mark.parametrize(
    ("header", "unit"),
    [("rss (MiB)", MIB), ("rss_mb", MIB), ("used [GB]", GIB), ("VmRSS kB", KIB), ("rssMB", MIB)]
    + [(name, 1) for name in ("rss_bytes", "worker_b", "numb")],
)
def test_a_unit_in_the_header_is_binary(path, header, unit):
    assert plain(read(path, f"t, {header} \n0,1.5\n"))[1] == {header: [1.5 * unit]}


@pytest.mark.parametrize("content", ["time,a\nmin,MiB\n1,2\n", "time,a\n60 s,2 MiB\n"])
def test_units_may_stand_below_the_header_or_in_the_cells(path, content):
    assert plain(read(path, content)) == ([60], {"a": [2 * MIB]})


def test_a_cut_last_line_is_never_a_drop(path):
    whole, last = "time_s,a,b\n0,5000,7000\n", "10,5001,7001"
    for length in range(1, len(last)):
        traces = read(path, whole + last[:length])
        assert not any(value < 5000 for values in traces.columns.values() for value in values)
        assert len(traces.times_s) + traces.skipped_lines == 2


@pytest.mark.parametrize(
    ("header", "row"),
    [("time_s,a", "{n},412 MiB"), ("a,time", "432013312,2026-01-05 10:00:1{n}")],
)
def test_a_last_line_that_is_cut_within_a_unit_or_a_date_is_skipped(path, header, row):
    whole, last = f"{header}\n{row.format(n=0)}\n", row.format(n=1)
    for length in range(1, len(last)):
        traces = read(path, whole + last[:length])
        assert (plain(traces), traces.skipped_lines) == (([0], {"a": [412 * MIB]}), 1)
    assert len(read(path, whole + last).times_s) == 2


def test_a_last_line_without_its_end_may_have_fewer_decimals(path):
    traces = read(path, "time_s,a\n0,512.25\n1,512.125\n2,512.5")
    assert plain(traces) == ([0, 1, 2], {"a": [512.25, 512.125, 512.5]})


def test_the_start_of_an_incomplete_gzip_file_is_read(path):
    rows = "".join(f"{second},{7919**2 * second % 10**7 + 10**7}\n" for second in range(500))
    path.write_bytes(gzip.compress(f"time_s,a\n{rows}".encode())[:-100])
    imported = read_log(path, None)
    sizes = [each.values["bytes"]["a"] for each in imported.events if type(each) is Sample]
    assert len(sizes) > 400 and min(sizes) >= 10**7 and "incomplete gzip" in imported.warnings[-1]


def test_the_widest_table_is_read_and_its_cut_last_line_skipped(path):
    names = [f"inductor_compile_worker_{at}_bytes" for at in range(traces.MAX_SERIES - 1)]
    wide = read(path, f"time_s,{','.join(names)}\n0{',5000' * len(names)}\n1{',5000' * 900}")
    assert plain(wide) == ([0], {name: [5000] for name in names}) and wide.skipped_lines == 1


def test_notes_and_totals_are_skipped_and_counted(path):
    traces = read(path, CLEAN + "# stopped by hand\nTotal,6000000,70\n")
    assert plain(traces) == EXPECTED
    assert traces.skipped_lines == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        (b"\x7fELF\x02\x01\x01\x00\x00\x00abc", "line 1: this is binary data"),
        (b"PK\x03\x04abc", "save the sheet as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:11], "damaged or incomplete gzip"),
        ("a,b\n1,2\n", "line 1: 'a' does not name a time"),
        ("0,1\n1,2\n", "line 1: '0' does not name a time"),
        ("time_s\n1\n", "line 1: no series"),
        ("title\ntime_s,a,a\n1,2,3\n", "line 2: 2 columns are named 'a'"),
        ("time_s,a\n", "line 1: there are no numbers"),
        ("time_s,a\n0,\n1,n/a\n", "line 1: there are no numbers"),
        ("time_s,a_mb\n0,1\n1,lots\n", "line 3: 'lots' under 'a_mb' is not a size"),
        ("time_s,a\n0,2000000\n1,-5\n", "line 3: '-5' under 'a' is not a size"),
        ("time_s,a\n0,1\n", "no size reaches 1 MiB"),
        ("time_s,a\n0,1e999\n", "line 2: '1e999' under 'a' is not a size"),
        ("time_s,a\n0,1,000\n", "line 2: a value stands in a column without a header"),
        ("time_s;a\n0;1.234\n", "line 2: '1.234' may have decimals or thousands"),
        ("time,a\n01/02/2026,1\n02/02/2026,1\n", "line 2: '01/02/2026' may be day or month"),
        ("time,a\n40:00.1,1\n", "line 2: '40:00.1' is not a time"),
        ("time,a\n0,1\n2026-01-05,1\n", "line 3: the time column mixes"),
        ("time,a\n767225600000,1\n", "line 2: '767225600000' is too large for seconds"),
        ("date,a\n46027.4166,1\n46027.4167,1\n", "spreadsheet's day numbers"),
        ("time_s,a,b\n0,1,2\ntime_s,b,a\n1,2,1\n", "line 3: a second header names other columns"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(path, content, message):
    with pytest.raises(InputError) as refusal:
        read(path, content)
        read_table(Reading(path, None)).sizes()
    assert str(path) in str(refusal.value)
    assert message in str(refusal.value)


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ((".", "is a folder"), ("pipe", "is a pipe"), ("gone", "No such file")):
        with pytest.raises(InputError, match=message):
            read_traces(Reading(tmp_path / name, None))


@pytest.mark.parametrize(
    ("module", "limit", "value", "content", "message"),
    [
        (text, "MAX_LINE_CHARACTERS", 10, CLEAN, "line 1: longer than 10"),
        (memory_csv, "MAX_SERIES", 2, CLEAN, "line 1: more than 2 columns"),
        (traces, "MAX_READINGS", 5, CLEAN, "or 5 readings"),
    ],
)
def test_limits_give_a_refusal(path, monkeypatch, module, limit, value, content, message):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InputError, match=message):
        read(path, content)


def test_a_real_recording_is_read():
    traces = read_traces(Reading(DATA / "real" / "tinygrad_beam2.csv.gz", None))
    assert len(traces.columns) == 14
    assert traces.columns["main_1_bytes"][0] == 6115328
    assert math.isnan(traces.columns["spawn_worker_1_bytes"][0])


PIECES = [*',;\t\n"-.e #', "time_s", "a", "MiB", "s", "1", "000", "²", "2026-01-05", "sep=", "\0"]


@given(st.booleans(), st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode) | st.binary())
def test_any_file_is_read_or_refused(path, headed, body):
    with suppress(InputError):
        traces = read(path, HEADER.encode() * headed + body)
        assert list(traces.times_s) == sorted(traces.times_s)
        assert {len(values) for values in traces.columns.values()} == {len(traces.times_s)}


def test_two_runs_in_one_file_are_refused_where_time_starts_again(tmp_path):
    rows = "".join(f"{second},1000000\n" for second in range(30))
    (tmp_path / "two.csv").write_text(f"time_s,rss\n{rows}{rows}")
    with pytest.raises(InputError, match=r"32.*time starts again"):
        read_traces(Reading(tmp_path / "two.csv", None))


@pytest.mark.parametrize(
    ("title", "step", "leaks"),
    [
        ("available_mb", 50, []),
        ("available_mb", -50, ["taken from available_mb"]),
        ("MemFree (MiB)", -50, ["taken from MemFree (MiB)"]),
        ("heap_free_mb", 50, ["heap_free_mb"]),
    ],
)
def test_free_memory_leaks_when_it_falls(path, title, step, leaks):
    rows = "".join(f"{10 * n},{20_000 + step * n}\n" for n in range(200))
    path.write_text(f"time_s,{title}\n{rows}")
    found = open_source(str(path)).snapshot().findings
    assert [series for kind, series in found if kind == "leak"] == leaks
