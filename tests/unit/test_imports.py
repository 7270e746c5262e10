"""Each kind of file that gpumon opens, and its right reading."""

import json
import math
import re
import time
from datetime import datetime, timedelta

import pytest
from imports_support import Opened
from support import LOGS, MIB

from gpumon.errors import InputError
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.formats.tuner_logs.skim import skimmed
from gpumon.protocol import metrics
from gpumon.protocol.events import Began, Sample
from gpumon.sources.opening import open_source

TUNER_LOGS = sorted(LOGS.glob("*.log"))
NOON = datetime(2026, 3, 2, 12)
STEP = "{:3} 36.00 ms run, 3.50 ms python, 12.50 ms CUDA, 1.00 loss, 6.40 GB used, 55.56 GFLOPS\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def curve(series):
    """In MiB, without the gap that the end of a run leaves."""
    return [None if math.isnan(value) else value / MIB for value in series.values][:-1]


@pytest.mark.parametrize(
    ("name", "trials", "first_winner", "winners", "duration_s"),
    [
        ("inductor-2.13-cpu.log", {"total": 12, "ok": 12}, ("packed_linear", 0.1737), 6, 40.5631),
        (
            "inductor-forms.log",
            {"total": 7, "ok": 6, "out_of_resources": 1},
            ("mm", 0.0212),
            3,
            10.95,
        ),
        (
            "triton-forms.log",
            {"total": 3, "ok": 2, "out_of_resources": 1},
            ("rms_norm", None),
            2,
            15.5,
        ),
        ("tinygrad-0.14-beam-debug2.log", {"total": 162, "ok": 162}, ("beam", 0.018), 6, 85),
    ],
)
def test_a_tuner_s_log_gives_its_winners(name, trials, first_winner, winners, duration_s):
    log = Opened(LOGS / name)
    assert log.report["trials"] == trials and len(log.best) == winners
    assert log.best[0] == (first_winner[0], pytest.approx(first_winner[1], abs=1e-4))
    assert log.state.time_s == pytest.approx(duration_s, rel=0.01)
    assert log.state.began is None and "few or no timestamps" in " ".join(log.warnings)
    assert {trial.pid for trial in log.state.trials.latest} == {None}
    assert log.report["run"]["kind"] == "file" and log.report["run"]["command"] is None


def test_a_triton_failure_belongs_to_the_key_that_is_named_after_it():
    _, failure, winner = Opened(LOGS / "triton-forms.log").state.trials.latest
    assert failure.candidate.shape == winner.candidate.shape != {}


def test_steps_get_the_findings_of_a_live_job():
    log = Opened(LOGS / "tinygrad-steps.log")
    assert log.report["steps"]["total"] == 5 and log.report["steps"]["devices"] == 6
    assert log.findings == [("non_finite_loss", "Steps", True), ("host_bound", "Steps", True)]


def test_one_long_log_may_mix_the_tuners_with_other_output(path):
    noise = b"epoch 3: loss 0.25, time 12:00:01, all is well\n" * 30_000
    gpus = b"name, memory.used [MiB]\nNVIDIA H100, 4 MiB\n"
    log = Opened(path, gpus + noise + noise.join(each.read_bytes() for each in TUNER_LOGS))
    assert log.report["trials"]["total"] == 184 and log.report["steps"]["total"] == 5
    skipped = int(re.search(r"skipped ([\d,]+)", " ".join(log.warnings))[1].replace(",", ""))
    assert 150_000 < skipped < 150_050


@pytest.mark.parametrize("sample", TUNER_LOGS, ids=lambda path: path.name)
def test_skimming_loses_nothing(sample):
    text = b"other\n" + sample.read_bytes() + b"other\n" * 300
    coloured = re.sub(rb"(?<= )(\d+\.\d+|ms|AUTOTUNE)", b"\x1b[1m\\1\x1b[0m", text)
    for data in (text, coloured, text.replace(b" ", "\xa0".encode())):
        assert (
            repr(TunerLogParser().feed(skimmed(data))) == repr(TunerLogParser().feed(data)) != "[]"
        )
        assert len(skimmed(data)) < len(data)


@pytest.mark.parametrize(
    ("stamps", "unix_s"),
    [
        (["2026-03-02T23:59:58.5Z ", "2026-03-03T01:00:00+01:00 "], 1772495998.5),
        (
            [
                "I0302 23:59:58.500000 4021 train.py:10] ",
                "I0303 00:00:00.000000 4021 train.py:10] ",
            ],
            None,
        ),
        (["[23:59:58,5] ", "[00:00:00] "], None),
    ],
)
def test_a_logger_s_stamps_are_the_clock(path, stamps, unix_s):
    log = Opened(path, "".join(stamp + STEP.format(n) for n, stamp in enumerate(stamps)))
    assert list(log.state.steps.curves["time_s"].values) == [0, 1.5]
    assert ["pass midnight" in each for each in log.warnings] == [True] * (not unix_s)
    assert log.state.began == (unix_s and Began(0, unix_s, None, ""))


def test_a_kernel_that_runs_again_and_again_is_thinned_out_but_keeps_its_best(path):
    run = "*** CPU {} r_16 arg  3 mem   0.00 GB tm  {:.2f}us/ 2.16ms (1 GFLOPS)\n"
    log = Opened(path, "".join(run.format(n, 9 if n == 555 else 40) for n in range(1000)))
    assert log.state.done == 110 and log.best == [("r_16", 0.009)]
    assert "left out 890 run(s)" in " ".join(log.warnings)


def nvidia_smi(header, row, seconds, gpus=2, start=NOON):
    def line(second, gpu):
        stamp = start + timedelta(seconds=second, milliseconds=3 * gpu)
        used = 1000 + 4 * second * gpu
        return row.format(stamp=f"{stamp:%Y/%m/%d %H:%M:%S.%f}"[:-3], gpu=gpu, used=used)

    return "\n".join([header, *(line(s, g) for s in range(seconds) for g in range(gpus)), ""])


def test_nvidia_smi_gives_a_curve_for_each_gpu():
    log = Opened(LOGS / "nvidia-smi.csv")
    assert {name: curve(each) for name, each in log.state.curves.of(metrics.GPU_USED).items()} == {
        "GPU 0": [1180, 1204],
        "GPU 1": [1102],
    }
    assert [(gpu["name"], gpu["total_bytes"]) for gpu in log.report["gpus"]] == [
        ("NVIDIA GeForce RTX 4090", 24564 * MIB)
    ] * 2
    first = next(event for event in log.events if isinstance(event, Sample))
    assert first.values[metrics.GPU_BUSY] == {"GPU 0": 97, "GPU 1": None}
    assert log.state.began.unix_s == pytest.approx(
        time.mktime((2026, 3, 2, 11, 40, 0, 0, 0, -1)), abs=0.1
    )
    assert not log.warnings


@pytest.mark.parametrize(
    ("header", "row", "warning"),
    [
        ("timestamp, index, memory.used [MiB]", "{stamp}, {gpu}, {used} MiB", ""),
        ("memory.used [MiB], uuid, timestamp", "{used}, GPU-ab{gpu}, {stamp}", ""),
        ("timestamp, pci.bus_id, memory.used [MiB]", "{stamp}, 00000000:0{gpu}:00.0, {used}", ""),
        ("timestamp, memory.used [MiB]", "{stamp}, {used} MiB", "those of 2 GPU(s)"),
        ("index, memory.used [MiB]", "{gpu}, {used} MiB", "no timestamp column"),
    ],
)
def test_a_gpu_s_leak_is_found_whatever_was_queried(path, header, row, warning):
    log = Opened(path, nvidia_smi(header, row, 120))
    assert log.findings == [("leak", "GPU 1", True)] and log.state.time_s == 119
    assert log.report["findings"][0]["bytes_per_s"] == pytest.approx(4 * MIB, rel=0.02)
    assert sorted(each["shape"] for each in log.report["verdicts"]) == ["leak", "steady"]
    assert warning in " ".join(log.warnings) and len(log.warnings) == bool(warning)


def test_nvidia_smi_s_total_gives_a_forecast_and_its_reasons_a_throttle(path):
    header = "timestamp, index, memory.used [MiB], memory.total [MiB], clocks_event_reasons.active"
    log = Opened(
        path,
        nvidia_smi(header, "{stamp}, {gpu}, {used}, 2476, 0x000{gpu}0", 120).replace(
            "0x00010", "0x0021"
        ),
    )
    assert log.findings == [("leak", "GPU 1", True), ("throttled", "GPU 1", True)]
    assert log.report["findings"][0]["limit_in_s"] == pytest.approx(250, rel=0.05)
    assert log.report["gpus"][1]["throttle"] == "heat"


def test_nvidia_smi_may_be_restarted_with_other_columns_or_pass_the_end_of_summer_time(path):
    log = Opened(
        path,
        "timestamp, index, memory.used [MiB]\n2026/10/25 02:59:59.000, 0, 5 MiB\n2026/10/25 02:5\n"
        "index, timestamp, memory.free [MiB], memory.total [MiB]\n"
        "0, 2026/10/25 02:00:01.000, 3, 9\n",
    )
    assert curve(log.state.curves.of(metrics.GPU_USED)["GPU 0"]) == [5, 6] and log.state.time_s == 2
    assert "summer time" in log.warnings[0] and "1 damaged line(s)" in log.warnings[1]


@pytest.mark.parametrize(
    ("name", "peak_mib", "duration_s"),
    [("psrecord.txt", 49.277, 4.028), ("psrecord-1.4.csv", 68.71875, 3.0108)],
)
def test_psrecord_is_one_process_with_no_pid(name, peak_mib, duration_s):
    log = Opened(LOGS / name)
    (process,) = log.report["processes"]
    assert process["pid"] is None and process["peak_rss_bytes"] == round(peak_mib * MIB)
    assert log.state.time_s == pytest.approx(duration_s, abs=1e-4) and not log.warnings


def test_psrecord_s_leak_is_forecast_against_a_limit(path):
    header = (LOGS / "psrecord.txt").read_text().splitlines(True)[0]
    rows = "".join(f"{s:12.3f} {5:12.3f} {100 + s:12.3f} {900:12.3f}\n" for s in range(200))
    log = Opened(path, f"{header}{rows}Process finished (199.50 seconds)\n", 1000 * MIB)
    assert log.findings == [("leak", "Real (MB)", True)]
    assert log.report["findings"][0]["limit_in_s"] == pytest.approx(701, rel=0.05)
    with pytest.raises(InputError, match="line 203: time starts again"):
        Opened(path, (header + rows) * 2)


@pytest.mark.parametrize(
    "header",
    [
        "time_s,memory.used [MiB],b_kb",
        "timestamp,memory.used [GiB],b_kb",
        "timestamp,memory.used [MiB],rss (MiB)",
    ],
)
def test_a_memory_csv_may_borrow_a_name_from_nvidia_smi(path, header):
    assert (
        list(Opened(path, f"{header}\n0,5,6\n").state.curves.of(metrics.RSS))
        == header.split(",")[1:]
    )


def test_a_memory_csv_draws_each_column_under_its_header(path):
    path.write_text("time_s,Total (MiB),[b]x (MiB)\n5,1,2\n6,3,\n7,4,\n8,5,6\n")
    state = open_source(str(path)).snapshot()
    assert {name: curve(each) for name, each in state.curves.of(metrics.RSS).items()} == {
        "Total (MiB)": [1, 3, 4, 5],
        "[b]x (MiB)": [2, None, 6],
    }
    assert state.time_s == 8 and state.began is None and not state.processes.known


@pytest.mark.parametrize(
    "stamp",
    [
        "2026-01-15T10:00:0{}Z",
        "176847120{}",
        "Thu Jan 15 10:00:0{} UTC 2026",
        "Thu Jan 15 10:00:0{} AM UTC 2026",
        *("15.01.2026 10:00:0{}", "15/01/2026 10:00:0{}", "1/15/2026 10:00:0{} AM"),
        "15 Jan 2026 10:00:0{}",
    ],
)
def test_a_memory_csv_with_a_wall_clock_says_when_it_began(path, stamp):
    log = Opened(path, f"time,rss (MiB)\n{stamp.format(4)},6\n{stamp.format(1)},5\n")
    is_local = not re.search(r"Z|UTC|^\d{9}", stamp)
    start_s = datetime(2026, 1, 15, 10, 0, 1).timestamp() if is_local else 1768471201
    assert log.state.began == Began(0, start_s, None, "") and log.state.time_s == 3


def test_helion_s_searches_are_named_by_the_file_beside_them(path):
    log = Opened(LOGS / "helion-1.6.csv")
    assert log.best == [("matmul", 0.0215), ("softmax", 0.0093)]
    assert log.report["trials"] == {"total": 7, "ok": 4, "failed": 1, "wrong": 1, "timeout": 1}
    assert log.report["best"][0]["config"] == {
        "block_sizes": [64, 64],
        "indexing": "pointer",
        "loop_orders": [[0, 1]],
        "num_warps": 4,
        "range_flattens": [None, True],
    }
    assert log.state.time_s == 2.41 and log.state.trials.latest[0].outcome.compile_ms == 500
    alone = Opened(path, "".join((LOGS / "helion-1.6.csv").read_text().splitlines(True)[:-1]))
    assert alone.best == [("helion", 0.0215)] and alone.state.state == "interrupted"


def test_an_older_helion_csv_is_read_and_never_run(path, tmp_path):
    code = f"[open({str(tmp_path / 'ran')!r}, 'w')]"
    header = "timestamp_s,config_index,generation,status,perf_ms,compile_time_s,config"
    log = Opened(path, f'{header}\n1.50,1,0,ok,0.5,,"Config(a={code}, b=(1, 2))"\n')
    assert log.report["best"][0]["config"] == {"a": code, "b": [1, 2]}
    assert not (tmp_path / "ran").exists()


def test_kernel_tuner_s_cache_gives_its_winner_and_failure(path):
    text = (LOGS / "kernel-tuner-1.5.json").read_text()
    log = Opened(path, text)
    (best,) = log.report["best"]
    assert (best["shape"], best["config"]) == ({"problem_size": 262144}, {"unroll": 8, "stride": 1})
    assert best["time_ms"] == pytest.approx(0.1778, abs=1e-4) and 0 < best["spread_ms"] < 0.01
    assert log.report["trials"] == {"total": 6, "ok": 5, "failed": 1} and not log.warnings
    assert log.state.state == "finished" and log.state.began.unix_s == pytest.approx(
        1798200410.88, abs=0.01
    )
    for options in ({}, {"indent": 4, "sort_keys": True}):
        assert Opened(path, json.dumps(json.loads(text), **options)).content == log.content
    older = re.sub(r', "timestamp": "[^"]*"', "", text).replace("__error__", "time")
    assert Opened(path, older).report["trials"] == log.report["trials"]


def test_an_unfinished_or_torn_cache_keeps_every_whole_result(path):
    text = (LOGS / "kernel-tuner-1.5.json").read_text()
    unfinished = Opened(path, text.removesuffix("}\n}") + ",")
    assert (unfinished.state.done, unfinished.state.state) == (6, "interrupted")
    assert not unfinished.warnings
    for end in range(text.index('"1,2"'), len(text) - 3, 37):
        assert Opened(path, text[:end]).state.done == text[:end].count('+00:00"}')
    torn = Opened(path, re.sub(r'(\n"4,1".{40}).*', r"\1", text))
    assert torn.state.done == 5 and "The first is line 26" in torn.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Dear Ada,\nthe build is green.\nBob\n", "holds nothing that gpumon knows"),
        ("97 %, 9000 MiB, 7000 MiB\n98 %, 9100 MiB, 6900 MiB\n", "without its header"),
        ("pid, used_gpu_memory [MiB]\n7, [N/A]\n", "no process's memory"),
        ("timestamp, memory.used [MiB]\n", "an nvidia-smi log with no readings"),
        (
            "timestamp, memory.used [MiB]\n02/03/2026 11:40, 5\n03/03/2026 11:40, 5\n",
            "line 2: '02/03/2026 11:40' may be day or month first",
        ),
        ("index;memory.used [MiB]\n0;1.180\n", "line 2: '1.180' may have decimals or thousands"),
        (
            "0: index, memory.used\n0: 0, 5\n1: index, memory.used\n1: 0, 5\n",
            "line 3: '0:' and '1:' both",
        ),
        ('{"tune_params_keys": ["x"], "cache": {', "a Kernel Tuner cache with no results"),
        ("time_s,a (GiB)\n0,99999999999\n", "line 2: '99999999999' under"),
        ("time_s,kind,message\n", "with no rows"),
        (b"PK\x03\x04abc", "a zip archive"),
        (b"PAR1abcdefghPAR1", "damaged or incomplete Parquet"),
        (b"\x80\x04\x95\x01\x02\x03\x04\x05 a pickle", "binary data"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(path, content, message):
    with pytest.raises(InputError) as refusal:
        Opened(path, content)
    assert str(path) in str(refusal.value) and message in str(refusal.value)
