"""Files as they are really saved, files past a limit, and files that are damaged."""

import contextlib
import csv
import gzip
import io
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imports_support import Opened
from support import LOGS

from gpumon.errors import InputError
from gpumon.formats import text
from gpumon.formats.imports import exported_rows, kernel_tuner, tuner_log
from gpumon.protocol import metrics

TABLES = {
    **{name: (LOGS / name).read_text() for name in ("nvidia-smi.csv", "psrecord-1.4.csv")},
    "helion": (LOGS / "helion-1.6.csv").read_text(),
    "memory": "time_s,größe (MiB),b\n0,100.5,\n0.5,200.25,3000\n1.5,300.5,4000\n",
    "trials": 'time_s,kernel,shape,config,status,time_ms\n0.5,k,{},"{""a"": 1}",ok,0.25\n'
    '1.5,k,{},"{""a"": 2}",ok,0.125\n',
    "samples": "time_s,source,metric,value\n0.5,main:7,rss_bytes,5000\n1.5,main:7,rss_bytes,6000\n",
    "steps": "time_s,step,run_ms,loss\n0.5,0,12.5,-0.5\n1.5,1,11.5,-0.75\n",
    "events": "time_s,kind,message\n0.5,restart,Worker 1 restarted.\n1.5,cap,It was capped.\n",
}
FILES = {
    **TABLES,
    **{path.name: path.read_bytes().decode() for path in sorted(LOGS.glob("*.log"))},
    **{name: (LOGS / name).read_text() for name in ("psrecord.txt", "kernel-tuner-1.5.json")},
    "json lines": '{"time_s": 0.5, "step": 0, "run_ms": 2.5}\n'
    '{"time_s": 1, "step": 1, "run_ms": 2}\n',
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("imports") / "file"


def each_line(pattern):
    return lambda text: re.sub(r"(?m)^.+$", lambda line: pattern.format(line[0]), text)


def resaved(change=list, **dialect):
    def save(text):
        out = io.StringIO()
        rows = list(csv.reader(io.StringIO(text), skipinitialspace=True))
        csv.writer(out, **dialect).writerows(change(rows))
        return out.getvalue()

    return save


def decimal_commas(rows):
    return [[re.sub(r"^(-?\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows]


FORMS = {
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16")},
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no last line end": lambda text: text.rstrip("\n"),
    "zeros after a crash": lambda text: text + "\0" * 99,
    "rank": each_line("[rank0]:{}"),
    "srun": each_line("0: {}"),
    "compose": each_line("trainer-1  | {}"),
}
TABLE_FORMS = {
    "colours": each_line("\x1b[32m{}\x1b[0m"),
    "logger": each_line("2026-03-02 11:40:00,120 [INFO] {}"),
    "titles": lambda text: f"Results of run 3\n\n{text}",
    "repeated header": resaved(lambda rows: [*rows[:2], rows[0], *rows[2:]]),
    "semicolons": resaved(decimal_commas, delimiter=";"),
    "tabs": resaved(delimiter="\t"),
    "quotes": resaved(quoting=csv.QUOTE_ALL),
    "empty rows and columns": resaved(
        lambda rows: [r for row in rows for r in ([*row, ""], ["", ""])]
    ),
    "row index": resaved(lambda rows: [[n - 1 if n else "", *row] for n, row in enumerate(rows)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(path, name):
    clean = Opened(path, FILES[name]).content
    for form, save in (FORMS | (TABLE_FORMS if name in TABLES else {})).items():
        saved = Opened(path, save(FILES[name]))
        assert saved.content == clean, form
        assert not any("damaged" in warning for warning in saved.warnings), form


@pytest.mark.parametrize(
    "name", ["nvidia-smi.csv", "psrecord-1.4.csv", "trials", "samples", "steps"]
)
def test_rows_may_be_sorted_and_headers_retyped(path, name):
    def change(rows):
        return [[cell.replace("_", " ").title() for cell in rows[0]], *reversed(rows[1:])]

    clean, saved = (Opened(path, each) for each in (FILES[name], resaved(change)(FILES[name])))
    assert saved.report == clean.report


@pytest.mark.parametrize(
    "name", ["nvidia-smi.csv", "psrecord.txt", "samples", "helion", "json lines"]
)
def test_a_cut_last_line_is_skipped_and_counted(path, name):
    *lines, last = FILES[name].splitlines(True)
    whole, before = Opened(path, FILES[name]), Opened(path, "".join(lines))
    for end in range(len(last) - len(last.lstrip()) + 1, len(last) - 4):
        cut = Opened(path, "".join(lines) + last[:end])
        is_skipped = "skipped 1 damaged line(s)" in " ".join(cut.warnings)
        assert cut.report == (before if is_skipped else whole).report, last[:end]


def test_zeros_inside_a_table_cost_only_their_line(path):
    log = Opened(path, "time_s,a (MiB)\n0,500\n1,5\0\0\0\0" + "2,502\n3,503\n\0\0\0" + "4,504\n")
    assert list(log.state.curves.of(metrics.RSS)["a (MiB)"].times_s) == [0, 3, 4, 4]
    assert log.warnings == [
        "skipped 1 damaged line(s) of file. The first is line 3: it has no time."
    ]


def test_lines_are_whole_across_chunks(path, monkeypatch):
    content = FILES["memory"].replace("\n", "\r\n").encode("utf-16")
    clean = Opened(path, content).content
    for size in range(50, len(content)):  # the first holds the header
        monkeypatch.setattr(text, "_CHUNK_BYTES", size)
        assert Opened(path, content).content == clean


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-be", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", FILES)
def test_a_wide_encoding_that_is_not_decoded_is_never_misread(path, name, encoding):
    """A log's lines are ASCII, which such an encoding only pads with zeros."""
    clean, saved = Opened(path, FILES[name]).content, FILES[name].encode(encoding)
    if name.endswith(".log"):
        assert Opened(path, saved).content == clean
    else:
        with pytest.raises(InputError, match=r"zero bytes.*Save it as UTF-8"):
            Opened(path, saved)


def test_windows_1252_loses_only_its_accents(path):
    log = Opened(path, "time (µs),größe (MiB)\n0,5\n2000000,6\n".encode("cp1252"))
    assert log.content == Opened(path, "time_s,gr\ufffd\ufffde (MiB)\n0,5\n2,6\n").content


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_other_delimiters_in_a_header_s_names_are_text(path, delimiter):
    names = ["time_s", "a, b (MiB)", "c; d (MiB)", "Ada's | Bob's (MiB)"]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([names, [0, 1, 2, 3]])
    assert Opened(path, out.getvalue()).content[0].values["bytes"].keys() == set(names[1:])


def test_a_quote_that_is_never_closed_costs_a_count_of_its_lines(path):
    log = Opened(path, FILES["events"] + '2,cap,"Lost\n3,cap,Lost too\n')
    assert log.warnings[0].startswith("skipped 2 damaged line(s) of file. The first is line 4")


@pytest.mark.parametrize("options", [None, {}, {"indent": 2}], ids=str)
def test_a_cache_keeps_every_result_beside_numbers_that_json_lacks(path, monkeypatch, options):
    clean = FILES["kernel-tuner-1.5.json"]
    odd = f'"a": NaN, "b": [Infinity, -Infinity], "c": {10**30}, "verification_time"'
    saved = clean.replace('"verification_time"', odd)
    saved = saved if options is None else json.dumps(json.loads(saved), **options)
    expected = Opened(path, clean).content
    for size in range(200, 300):
        monkeypatch.setattr(text, "_CHUNK_BYTES", size)
        log = Opened(path, saved)
        assert log.content == expected and not log.warnings


def test_a_cache_s_result_may_be_torn_anywhere(path):
    lines = FILES["kernel-tuner-1.5.json"].splitlines(True)
    before, torn, after = "".join(lines[:25]), lines[25], "".join(lines[26:])
    for end in range(len('"4,1": {"'), len(torn) - 2):
        log = Opened(path, f"{before}{torn[:end]}\n{after}")
        assert (log.state.done, log.state.state) == (5, "finished"), torn[:end]
        assert "The first is line 26" in log.warnings[0]
    with pytest.raises(InputError, match="line 26: this is not JSON"):
        Opened(path, f"{before}Killed\n{after}")


def test_the_start_of_an_incomplete_gzip_log_is_read(path):
    noise = random.Random(0).randbytes(9000).hex("\n", 30)
    log = Opened(path, gzip.compress((FILES["inductor-2.13-cpu.log"] + noise).encode())[:-500])
    assert log.state.done == 12 and "incomplete gzip" in log.warnings[-1]


def parquet(**columns):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, compression="zstd")
    return out.getvalue()


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def events_table(rows, message):
    return parquet(time_s=[1.0] * rows, kind=["x"] * rows, message=[message] * rows)


TRIAL = '{{"time_s": 1, "kernel": "k", "status": "ok", "config": {}}}\n'
CACHE = '{{"tune_params_keys": ["a"], "cache": {{\n"1": {{"time": 1, "a": {}}}}}}}'
SMALL_LIMITS = [
    *((module, "FREE_UNPACKED_BYTES", 200_000) for module in (text, exported_rows)),
    (exported_rows, "MAX_PARQUET_PACKING", 10),
    (tuner_log, "MAX_LINE_BYTES", 1_500_000),
    (kernel_tuner, "MAX_ENTRY_CHARACTERS", 700_000),
]
TOO_MUCH = {
    "gzip bomb": (lambda: gzip.compress(b"\n" * 3_000_000), "100 times its size"),
    "endless line": (lambda: FILES["triton-forms.log"] + "x" * 3_000_000, "line 9: longer than"),
    "long row": (
        lambda: FILES["nvidia-smi.csv"] + "1" * 1_000_001,
        "line 6: longer than 1,000,000",
    ),
    "open quote": (
        lambda: FILES["events"] + '2,a,"' + ("b" * 99 + "\n") * 11_000,
        "line 4: a quoted",
    ),
    "long entry": (lambda: CACHE.format('"' + "x" * 3_000_000 + '"'), "an entry of over"),
    "much damage": (lambda: CACHE.format("1}" + '\n"2": {x' * 1100), "line 3: this is not JSON"),
    "deep row": (lambda: TRIAL.format(nested(33)), "nested more than 32 deep"),
    "deeper row": (lambda: TRIAL.format(nested(100_000)), "nested more than 32 deep"),
    "deep entry": (lambda: CACHE.format(nested(33)), "nested more than 32 deep"),
    "deeper entry": (lambda: CACHE.format(nested(100_000)), "nested more than 32 deep"),
    "many rows": (lambda: events_table(20_000, "m"), "10 times its size"),
    "much text": (lambda: events_table(100, "m" * 20_000), "10 times its size"),
    "nested column": (lambda: events_table(1, [["m"]]), "neither numbers nor text"),
    "many GPUs": (
        lambda: "index, memory.used\n" + "".join(f"{n}, 1\n" for n in range(1100)),
        "1,024 GPUs",
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_limits_give_a_refusal(path, monkeypatch, case):
    for limit in SMALL_LIMITS:
        monkeypatch.setattr(*limit)
    make, message = TOO_MUCH[case]
    with pytest.raises(InputError, match=message):
        Opened(path, make())


PIECES = [
    *',;\t\n\r"-.e {}[]:\0\\',
    "",
    "9" * 30,
    "1e999",
    "NaN",
    "null",
    "\\ud800",
    "²",
    "0",
    "[N/A]",
]


@settings(max_examples=150)
@given(
    st.sampled_from([content[:3000] for content in FILES.values()]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4),
)
def test_any_damage_is_read_or_refused(path, content, edits):
    for share, length, piece in edits:
        at = int(share * len(content))
        content = content[:at] + piece + content[at + length :]
    with contextlib.suppress(InputError):
        assert Opened(path, content).report["run"]["kind"] == "file"
