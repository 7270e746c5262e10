import dataclasses
import itertools
import json
import random
import re
import time
import tracemalloc
from pathlib import Path

import pytest

from gpumon.formats.tuner_logs.entries import LoggedTrial
from gpumon.formats.tuner_logs.reader import TunerLogParser
from gpumon.formats.tuner_logs.recorder import LogRecorder
from gpumon.protocol.events import Step

LOGS = {path.stem: path.read_bytes() for path in Path(__file__).parents[1].glob("data/logs/*.log")}
BEAM = LOGS["tinygrad-0.14-beam-debug2"]
each_log = pytest.mark.parametrize("log", [LOGS[name] for name in sorted(LOGS)], ids=sorted(LOGS))


def read(*chunks):
    reader = TunerLogParser()
    chunks = [chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks]
    entries = [entry for chunk in chunks for entry in reader.feed(chunk)] + reader.close()
    return [each for each in entries if not getattr(each, "left_out", 0)]


def same(entries, others):
    return repr(entries) == repr(others)  # NaN is not equal to itself


def cut_up(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([1, 10, 300])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def prefixed(log, prefix):
    lines = log.split(b"\n")[:-1]
    return [prefix.format(n=n).encode() + line + b"\n" for n, line in enumerate(lines)]


def test_real_inductor_tables():
    trials = read(LOGS["inductor-2.13-cpu"])
    assert len(trials) == 12
    assert len({trial.shape["inputs"] for trial in trials}) == 6
    shape = {
        "inputs": "64x256, 1459233x1, 512x256",
        "strides": "[256, 1], [1, 0], [256, 1]",
        "dtypes": "float32, float32, float32",
    }
    config = {"choice": "cpp_CppMicroGemmFP32Vec_0"}
    assert trials[0] == LoggedTrial("inductor", "packed_linear", shape, config, "ok", 0.1737)


def test_inductor_forms_of_every_age():
    trials = read(LOGS["inductor-forms"])
    assert [(trial.kernel, trial.time_ms) for trial in trials] == [
        ("mm", 0.0212),
        ("mm", 0.0265),
        ("addmm", 0.011),
        ("addmm", 0.022),
        ("unknown", None),
        ("bmm", 0.008),
        ("bmm", 0.01),
    ]
    assert (trials[4].status, trials[4].config) == ("out_of_resources", {})
    assert trials[4].error.startswith("No valid triton configs. OutOfResources")
    expected = {"choice": "triton_bmm_7", "ACC_TYPE": "tl.float32", "BLOCK_K": 32, "EVEN_K": True}
    assert expected.items() <= trials[6].config.items()


def test_inductor_rows_without_a_usable_time():
    trials = read(
        "AUTOTUNE mm(8x8, 8x8)\n  mm 0.0000 ms <DIVIDED BY ZERO ERROR>\n"
        "  triton_mm_1 inf ms 0.0% TILE=(1, 2), EPS=1e-05, BIG=inf\n"
    )
    assert [(trial.status, trial.time_ms) for trial in trials] == [("ok", None), ("failed", None)]
    assert trials[1].config == {
        "choice": "triton_mm_1",
        "TILE": "(1, 2)",
        "EPS": 1e-5,
        "BIG": "inf",
    }


CALLER = "TritonTemplateCaller(/cache/a.py, BLOCK_M=16, num_warps=4)"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"UserWarning: Timed out benchmarking choice '{CALLER}'. It will be ignored.", "timeout"),
        (f"UserWarning: Failed to benchmark choice '{CALLER}'. It will be ignored.", "failed"),
        (f"Marking choice as failed due to timeout: {CALLER}", "timeout"),
        (f"Exception out of resource: threads for benchmark choice {CALLER}", "out_of_resources"),
    ],
)
def test_choices_that_inductor_drops_keep_their_config(line, status):
    (trial,) = read(line + "\n")
    assert (trial.status, trial.config) == (status, {"BLOCK_M": 16, "num_warps": 4})


def test_a_reason_that_names_a_gpu_belongs_to_its_failure():
    (trial,) = read(
        "[rank1]: Runtime error during autotuning: \n[rank0]: loading\n"
        "[rank1]: CUDA out of memory. GPU 0 is full.\n[rank1]: Ignoring this choice.\n"
    )
    assert (trial.status, trial.error) == ("out_of_memory", "CUDA out of memory. GPU 0 is full.")


def test_rows_whose_header_is_missing_are_not_given_to_another_table():
    trials = read(
        "AUTOTUNE mm(8x8, 8x8)\n  mm 0.0100 ms 100.0%\nAUTOTUNE takes 1 seconds\n"
        "  forward 0.5000 ms 40.0%\n  triton_bmm_2 0.0200 ms 50.0%\n"
    )
    assert [(trial.kernel, trial.time_ms) for trial in trials] == [("mm", 0.01), ("unknown", 0.02)]


def test_triton_names_winners_and_failures_but_no_times():
    norm, failure, gemm = read(LOGS["triton-forms"])
    config = {"BLOCK": 2048, "num_warps": 8, "num_ctas": 1, "num_stages": 2, "maxnreg": None}
    assert norm == LoggedTrial("triton", "rms_norm", {}, config, "ok", None)
    assert (failure.kernel, failure.status) == ("gemm", "out_of_resources")
    assert (failure.config["BM"], failure.shape) == (256, gemm.shape)
    assert (gemm.kernel, gemm.shape) == ("gemm", {"key": "2048, 2048, 'torch.float16'"})
    assert (gemm.config["policy"], gemm.time_ms) == ("", None)


def test_each_beam_progress_line_is_one_candidate():
    candidates = [trial for trial in read(BEAM) if trial.is_candidate]
    assert len(candidates) == BEAM.count(b"\x1b[K\r")
    assert (candidates[0].config, candidates[0].time_ms) == ({"axes": "32 64 u2 R64"}, 0.09091)
    best = {}
    for trial in sorted(candidates, key=lambda trial: -trial.time_ms):
        best[trial.shape["axes"]] = trial.time_ms
    assert best == {"64x64x64": 0.018, "128x128x128": 0.09031, "256x256x256": 0.7314}


def test_kernel_lines_are_plain_runs_and_copies_are_left_out():
    runs = [trial for trial in read(BEAM) if not trial.is_candidate]
    assert [trial.time_ms for trial in runs] == [0.03924, 0.12206, 0.85775]
    assert (runs[0].kernel, runs[0].shape) == ("r_16_8_4_4_2_64", {"device": "CPU"})


def test_beam_without_colours_gives_the_same_times():
    trials = read(re.sub(rb"\x1b\[\d*[mK]", b"", BEAM))
    assert [trial.time_ms for trial in trials] == [trial.time_ms for trial in read(BEAM)]
    assert trials[0].config == {"axes": "32 64 2 64"}


def test_a_copy_of_the_screen_still_gives_the_best_of_each_round():
    screen = b"\n".join(line.rpartition(b"\r")[2] for line in BEAM.split(b"\n"))
    assert [trial.time_ms for trial in read(screen)][:4] == [0.03653, 0.02205, 0.018, 0.03924]


def test_beam_timeouts_failures_and_debug_forms():
    trials = read(
        "\r   0.52s:        12.50s           1/   7           32   64\x1b[K"
        "*** BEAM COMPILE TIMEOUT\n"
        "\r   0.60s:          infs           2/   7           16   64\x1b[K\r"
        "   0.70s:     3    41 uops      25.00ms compile/       90.91us run          3/   7    8\n"
        "BEAM_SEARCH:\nBEAM failed for opts: [Opt(op=OptOps.LOCAL, axis=1, arg=8)]\n"
        "BEAM_SEARCH: final tm=95.00us, applied_opts=[Opt(op=OptOps.UPCAST, axis=0, arg=4)]\n"
    )
    assert [(trial.status, trial.time_ms, trial.config) for trial in trials] == [
        ("ok", 12500, {"axes": "32 64"}),
        ("timeout", None, {}),
        ("failed", None, {"axes": "16 64"}),
        ("ok", 0.09091, {"axes": "8"}),
        ("failed", None, {"opts": "LOCAL(1, 8)"}),
        ("ok", 0.095, {"opts": "UPCAST(0, 4)"}),
    ]


def test_steps():
    steps = read(LOGS["tinygrad-steps"])
    assert [step.step for step in steps] == [0, 1, 2, 3, 4]
    assert steps[1] == Step(0, 1, 36, 23.5, None, 12.5, 6, 1170, 6_400_000_000, 55555.56)
    assert steps[3] == Step(0, 3, 490, 250, 75, 165, 6, 7, 110_500_000_000, 38800)
    assert (steps[4].loss, steps[4].non_finite) == (None, True)
    assert (steps[4].device_ms, steps[4].devices) == (65, None)


@each_log
@pytest.mark.parametrize(
    "prefix",
    [
        "[rank3]:",
        "2026-01-05T10:00:{n:02}.123456Z ",
        "\x1b[36m(Trainer pid=77)\x1b[0m ",
        "Jan  5 10:00:{n:02} host python[311]: ",
        "[{n:5}.250000] INFO:root:",
    ],
)
def test_prefixes_change_nothing(log, prefix):
    assert same(read(*prefixed(log, prefix)), read(log))


@each_log
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(log, encoding, end):
    assert same(read(log.decode().replace("\n", end).encode(encoding)), read(log))


@pytest.mark.parametrize("name", ["inductor-2.13-cpu", "triton-forms", "tinygrad-0.14-beam-debug2"])
@pytest.mark.parametrize("tag", ["[rank%d]:", "%d: ", "[1,%d]<stdout>:", "trainer-%d  | "])
def test_ranks_may_interleave(name, tag):
    logs = [LOGS[name], LOGS[name].replace(b"64", b"48").replace(b"gemm", b"conv")]
    logs[1] = logs[1].replace(b"rms_norm", b"rms_mean")  # or its searches would be numbered
    first, second = (prefixed(log, tag % rank) for rank, log in enumerate(logs))
    mixed = [line for pair in zip(first, second, strict=True) for line in pair]
    assert sorted(map(repr, read(*mixed))) == sorted(map(repr, read(logs[0]) + read(logs[1])))


def test_an_entry_comes_as_soon_as_its_line_is_whole():
    reader = TunerLogParser()
    assert reader.feed(b"AUTOTUNE mm(8x8, 8x8)\n  mm 0.0100 ms 100.0% ") == []
    assert len(reader.feed(b"\n")) == 1
    assert reader.close() == []


@each_log
def test_a_whole_last_line_needs_no_end(log):
    assert same(read(log.rstrip(b"\n")), read(log))


@each_log
def test_a_cut_line_never_gives_a_wrong_value(log):
    log = log[:1400]
    whole = read(log + b"\n")
    for end in range(len(log) - 100):
        entries = read(log[:end])
        for entry, right in zip(entries[-1:], whole[len(entries) - 1 :], strict=False):
            if isinstance(entry, LoggedTrial):
                assert entry.config.items() <= right.config.items()
                entry = dataclasses.replace(entry, config=right.config, error=right.error)
                if entry.tuner == "triton" and entry.error and not entry.shape:
                    right = dataclasses.replace(right, shape={})  # its key comes after the cut
            assert same(entry, right)


@each_log
def test_single_bytes_give_the_same_entries(log):
    assert same(read(*(log[at : at + 1] for at in range(len(log)))), read(log))


@pytest.mark.parametrize("seed", range(100))
def test_any_bytes_in_any_chunks_give_the_same_sound_entries(seed):
    rng = random.Random(seed)
    noise = [b"\r", b"\n", b"\0", b"\x1b[", b"inf", b"9" * 400, b"[rank1]:", b"x" * 17_000]
    data = b""
    for _ in range(40):
        log = LOGS[rng.choice(sorted(LOGS))]
        start = rng.randrange(len(log))
        data += log[start : start + rng.randrange(500)] + rng.choice([*noise, rng.randbytes(9)])
    entries = read(data)
    assert same(read(*cut_up(data, rng)), entries)
    for entry in entries:
        if isinstance(entry, LoggedTrial):
            json.dumps(dataclasses.asdict(entry), allow_nan=False)
            assert entry.time_ms is None or entry.time_ms > 0


@pytest.mark.parametrize(
    "filler", [" ", "1", "1 ", "a", ",", "(", "\x1b[", "s: ", "AUTOTUNE a(", "*** a 1 ", "a=1,"]
)
def test_odd_lines_are_not_slow(filler):
    odd = filler * (7000 // len(filler))
    known = [line for log in LOGS.values() for line in log.decode().splitlines()[:12]]
    started = time.process_time()
    read(*(f"{odd}{line}{odd}\n" for line in known))
    assert time.process_time() - started < 2


def test_memory_is_bounded():
    reader = TunerLogParser()
    tracemalloc.start()
    try:
        for rank in range(3000):
            reader.feed(f"[rank{rank}]:AUTOTUNE mm({'8x' * 200}8)\n".encode())
        for _ in range(100):
            reader.feed(b"x" * 100_000)
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()


def test_ten_times_as_many_runs_of_a_kernel_add_only_ninety_trials():
    recorder = LogRecorder(itertools.count())
    run = LoggedTrial("tinygrad", "r_16", {}, {}, "ok", 1.0, is_candidate=False)
    kept = [bool(recorder.event(run, 0)) for _ in range(100_000)]
    assert [sum(kept[:count]) for count in (100, 1000, 10_000, 100_000)] == [100, 109, 199, 289]
