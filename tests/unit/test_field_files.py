"""Made-up files in the shapes of those that people bring, and their right readings."""

import json
import random
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from imports_support import Opened
from support import LOGS, MIB

from gpumon.errors import InputError
from gpumon.formats.exports.charts import sheet
from gpumon.protocol import metrics
from gpumon.protocol.events import Step
from gpumon.sources.opening import open_source
from gpumon.views.comparison import Comparison

FIELD = LOGS.parent / "field"
ROUNDS = 5
START = datetime(2026, 3, 2, 23, 59)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def peaks(log, metric=metrics.RSS):
    return {name: each.peak / MIB for name, each in log.state.curves.of(metric).items()}


def gpu_peaks(log):
    return [each["peak_used_bytes"] / MIB for each in log.report["gpus"]]


def notes(log):
    return " ".join(log.warnings)


@pytest.mark.parametrize(
    ("name", "duration_s", "peaks_mib", "note"),
    [
        ("memory-date-and-time.csv", 60, [3080], ""),
        ("memory-clock-only.csv", 50, [416], "pass midnight"),
        ("memory-beside-other-units.csv", 10, [7250], "'gpu_util(%)', 'temperature(C)'"),
        ("smi-four-gpus-no-index.log", 5, [310, 17100, 320, 6200], "those of 4 GPU(s)"),
        ("smi-month-first.csv", 600, [9121], "month first"),
        ("smi-no-header.csv", 20, [11900], "memory.used, memory.total"),
        ("inductor-precompiling.log", 60, [], "left out 32 slower choice(s)"),
    ],
)
def test_a_file_s_length_and_peaks(name, duration_s, peaks_mib, note):
    log = Opened(FIELD / name)
    assert log.state.time_s == duration_s and [*peaks(log).values(), *gpu_peaks(log)] == peaks_mib
    assert note in notes(log) and "damaged" not in notes(log) and bool(note) == bool(log.warnings)


def test_a_gpu_log_without_memory_says_so_and_gives_its_peaks():
    said = notes(Opened(FIELD / "smi-power-only.csv"))
    assert "no memory.used" in said and "262 W" in said


@pytest.mark.parametrize(
    ("header", "row", "kept"),
    [
        ("pid,rss_bytes,cpu_percent,threads", "7,9000000,-1,{n}", ["rss_bytes"]),
        ("pid,used_memory", "7,9000000", ["used_memory"]),
        ("rss,tokens_seen,gpu (MiB)", "9000000,{n}0000000,5", ["rss", "gpu (MiB)"]),
        ("rss,steps,fds,remark", "9000000,{n}0000000,{n},fine", ["rss"]),
        ("disk (MB/s),heap_kb,load", "{n},9000,55%", ["heap_kb"]),
        ("used,busy,power", "900 MiB,55 %,100.5 W", ["used"]),
        ("rss_mb,read_bytes,bytes_sent,mem_faults", "9" + ",{n}0000000" * 3, ["rss_mb"]),
        ("rss_mb,disk_used_gb,delta_mb", "900,{n},-{n}", ["rss_mb"]),
        ("main_bytes,worker", "9000000,8000000", ["main_bytes", "worker"]),
        (
            "date_parser,tiny,page,power_mw",
            "9000000,500000,8192,250000",
            ["date_parser", "tiny", "page"],
        ),
    ],
)
def test_only_sizes_are_judged(path, header, row, kept):
    rows = "".join(f"{n},{row.format(n=n)}\n" for n in range(200))
    log = Opened(path, f"time_s,{header}\n{rows}")
    assert list(peaks(log)) == kept and not log.findings
    assert all(repr(name) in notes(log) for name in header.split(",") if name not in kept)


def test_a_gpu_s_load_does_not_tell_rows_apart_and_a_rank_in_any_order_does(path):
    rng = random.Random(1)
    rows = "".join(f"{n},900,{rng.randint(20, 99)},{rng.randrange(4)}\n" for n in range(400))
    log = Opened(path, f"time_s,mem_mb,gpu,rank\n{rows}")
    assert sorted(peaks(log)) == [f"mem_mb of rank {rank}" for rank in range(4)]


@pytest.mark.parametrize("names", ["date,clock", "day,time"])
def test_one_half_of_a_time_may_have_any_name(path, names):
    log = Opened(path, f"{names},rss_mb\n2026-03-02,23:59:00,9\n2026-03-04,00:01:00,9\n")
    assert log.state.time_s == 86_520 and not log.warnings


@pytest.mark.parametrize(
    ("header", "first", "last", "duration_s"),
    [
        ("date,hour", "2026-03-02,23", "2026-03-04,1", 26 * 3600),
        ("Date,Hour,Min", "13/03/2026,23,5", "14/03/2026,0,0", 55 * 60),
        ("hour,minute,second", "9,59,50", "10,0,2", 12),
        ("month,day,year,hour,minute", "2,28,2026,23,59", "3,1,2026,0,1", 120),
        ("time,hour,minute", "09:00:00,9,0", "09:00:07,9,0", 7),
        ("elapsed", "23:59:00", '"1 day, 0:01:00"', 120),
        ("elapsed", "0 days 00:00:00", "2-00:00:05", 172_805),
    ],
)
def test_a_time_may_come_in_parts(path, header, first, last, duration_s):
    log = Opened(path, f"{header},rss_mb\n{first},9\n{header},rss_mb\n{last},9\n")
    assert log.state.time_s == duration_s and "damaged" not in notes(log)


def test_sizes_that_may_be_ps_s_kilobytes_get_a_note(path):
    assert "count as bytes: 'rss'" in notes(Opened(path, "time,rss\n0,5123456\n1,5123460\n"))


@pytest.mark.parametrize(
    ("header", "row", "peaks_mib"),
    [
        ("vsz,rss", "9216000,1025024", [9000, 1001]),
        ("vsz,rss", f"{9000 * MIB},{1001 * MIB}", [9000, 1001]),
        ("kbmemused,%memused", "1025024,30.1", [1001]),
    ],
)
def test_ps_and_sar_print_kilobytes(path, header, row, peaks_mib):
    log = Opened(path, f"time,{header}\n0,{row}\n1,{row}\n")
    assert list(peaks(log).values()) == peaks_mib


def turns(header, row, gpus=4, seconds=120, before="", gap_ms=3):
    """GPU 1 leaks, and the others are steady."""
    lines = [] if "{header}" in before else [header]
    for second in range(seconds):
        now = START + timedelta(seconds=second)
        lines += [before.format(header=header, now=now)] * bool(before)
        for gpu in range(gpus):
            used = 1000 * gpu + 300 + 4 * second * (gpu == 1)
            stamp = now + timedelta(milliseconds=gap_ms * gpu)
            smi = f"{stamp:%Y/%m/%d %H:%M:%S.%f}"[:-3]
            lines.append(row.format(t=stamp, smi=smi, gpu=gpu, used=used, free=24000 - used))
    return "\n".join([*lines, ""])


QUERY = "$ nvidia-smi --query-gpu=memory.used,memory.total,power.draw --format=csv,noheader,nounits"
DMON = "# gpu   pwr gtemp mtemp    sm    fb  bar1\n# Idx     W     C     C     %    MB    MB"
DMON_DT = "#Date       Time        gpu    fb  bar1\n#YYYYMMDD   HH:MM:SS    Idx    MB    MB"
GPU_LOGS = {
    "bursts": turns("timestamp, memory.used [MiB]", "{smi}, {used} MiB"),
    "slow bursts": turns("timestamp, memory.used [MiB]", "{smi}, {used} MiB", gap_ms=120),
    "hardly a pause": turns("timestamp, memory.used [MiB]", "{smi}, {used} MiB", gap_ms=240),
    "no clock, one header": turns("memory.used [MiB]", "{used} MiB"),
    "a header each time": turns("memory.used [MiB]", "{used}", before="{header}"),
    "date each time": turns("memory.used [MiB]", "{used}", before="{now:%c}\n{header}"),
    "the command each time": turns(QUERY, "{used}, 24000, [N/A]", before="{header}"),
    "no header": turns("", "{smi}, {gpu}, Small Board, 24000 MiB, {free} MiB, {used} MiB, 0 %"),
    "no header or index": turns("", "{smi}, [N/A], {used} MiB, 24000 MiB, 55, 80.5 W"),
    "its own clock": turns("Date,Time,index,memory.used [MiB]", "{t:%x,%r},{gpu},{used}"),
    "dmon": turns(DMON, "  {gpu}  50  40  -  97  {used}  3"),
    "dmon, many headers": turns(DMON, "  {gpu}  50  40  -  97  {used}  3", before="{header}"),
    "dmon -o DT": turns(DMON_DT, " {t:%Y%m%d   %X}  {gpu}  {used}  3"),
    "dmon -o T": turns("#Time  gpu  fb\n#HH:MM:SS  Idx  MB", "{t:%X}  {gpu}  {used}"),
    "dmon -o D": turns("#Date  gpu  fb\n#YYYYMMDD  Idx  MB", " {t:%Y%m%d}  {gpu}  {used}"),
    "dmon as CSV": turns("#Time, gpu, fb\n#HH:MM:SS, Idx, MB", "{t:%X}, {gpu}, {used}"),
}


@pytest.mark.parametrize("name", GPU_LOGS)
def test_a_leak_on_one_of_four_gpus_is_found(path, name):
    log = Opened(path, GPU_LOGS[name])
    assert gpu_peaks(log) == [300, 1776, 2300, 3300] and log.state.time_s == 119
    assert log.findings == [("leak", "GPU 1", True)] and "damaged" not in notes(log)


def test_one_reading_of_several_gpus(path):
    text = turns("timestamp, memory.used [MiB]", "{smi}, {used} MiB", seconds=1)
    assert gpu_peaks(Opened(path, text)) == [300, 1300, 2300, 3300]


def test_a_lost_row_does_not_swap_the_gpus_for_good(path):
    lines = GPU_LOGS["bursts"].splitlines(True)
    del lines[444]
    assert gpu_peaks(Opened(path, "".join(lines))) == [300, 1776, 2300, 3300]


@pytest.mark.parametrize("row", ["{smi}, {used} MiB", "{used} MiB"])
def test_one_gpu_stays_one_when_its_log_is_restarted(path, row):
    rng, header = random.Random(1), "timestamp, " * ("smi" in row) + "memory.used [MiB]"
    lines = turns(header, row, gpus=1).splitlines(True)
    lines = [line.replace("300 ", f"{rng.randint(300, 9000)} ") for line in lines]
    assert len(gpu_peaks(Opened(path, "".join(lines[:60] + lines[:1] + lines[60:])))) == 1


def test_without_a_header_what_is_free_is_not_taken_for_the_total(path):
    rows = "".join(f"0 %, {used} MiB, {20000 - used} MiB\n" for used in (2, 2, 1900, 19990, 4))
    assert gpu_peaks(Opened(path, rows)) == [19990]


def test_one_odd_cell_changes_no_guess(path):
    text = (FIELD / "smi-no-header.csv").read_text().replace("5200 MiB", "52")
    assert gpu_peaks(Opened(path, text)) == gpu_peaks(Opened(path, text.replace(", ", ";")))
    assert gpu_peaks(Opened(path, text)) == [11900]
    text = (FIELD / "smi-month-first.csv").read_text().replace("Small Board", "[N/A]", 1)
    assert gpu_peaks(Opened(path, text)) == [9121]


def test_dmon_s_thermal_violations_are_a_throttle(path):
    log = Opened(path, "# gpu pviol tviol\n# Idx % bool\n" + "0 40 0\n1 0 1\n" * 120)
    assert log.findings == [("throttled", "GPU 1", True)]


APPS = "used_gpu_memory [MiB]"
PROCESS_LOGS = {
    "whole": turns(
        f"timestamp, gpu_uuid, pid, process_name, {APPS}",
        "{smi}, GPU-220671b6-4e9c, 410{gpu}, /usr/bin/python, {used} MiB",
    ),
    "no clock": turns(f"{APPS}, pid", "{used}, 410{gpu}"),
    "a header each time": turns(f"pid, {APPS}", "410{gpu}, {used} MiB", before="{header}"),
    "no header": turns("", "{smi}, 410{gpu}, python, {used} MiB"),
    "one process on four GPUs": turns(f"timestamp, pid, {APPS}", "{smi}, 4101, {used} MiB"),
    "commas in a name": turns(f"pid, name, {APPS}", "410{gpu}, /opt/a --h=0,i,1, {used} MiB"),
    "pmon, spaces in a name": turns("# gpu  pid  fb  command", "0  410{gpu}  {used}  Web Content"),
    "pmon, a header now and then": turns("# gpu pid fb", "0 410{gpu} {used}").replace(
        "0 4101 1500", "# gpu pid fb\n0 4101 1500"
    ),
    "pmon": turns("# gpu  pid  type  fb  command", "0  410{gpu}  C  {used}  python\n1  -  -  -  -"),
}


@pytest.mark.parametrize("name", PROCESS_LOGS)
def test_the_process_that_leaks_on_a_gpu_is_named(path, name):
    log = Opened(path, PROCESS_LOGS[name])
    assert list(peaks(log).values()) == [300, 1776, 2300, 3300]
    assert log.state.time_s == pytest.approx(119, abs=0.01) and "damaged" not in notes(log)
    assert [(each["kind"], each["pid"]) for each in log.report["findings"]] == [("leak", 4101)]
    assert all("GPU" in each for each in peaks(log)) and "Host" not in sheet("", log.state, None)


def test_pmon_without_memory_is_refused_with_a_remedy(path):
    with pytest.raises(InputError, match="pmon needs -s m"):
        Opened(path, "# gpu  pid  type  sm  command\n0  4101  C  90  python\n")


@pytest.mark.parametrize(
    ("header", "row", "leaking"),
    [
        ("time,gpu_id,mem_mb", "{t},{gpu},{used}", "mem_mb of gpu_id 1"),
        ("time,name,rss (MB)", "{t},job{gpu},{used}", "rss (MB) of name job1"),
        ("time,local_rank,mem_mb", "{t},{gpu},{used}", "mem_mb of local_rank 1"),
        ("time,task,cpu,mem", "{t},job{gpu},250m,{used}Mi", "mem of task job1"),
        ("time,mem", "{t:%X},{used} MiB", "mem, row 2"),
    ],
)
def test_a_memory_csv_may_have_a_row_for_each_process(path, header, row, leaking):
    log = Opened(path, turns(header, row))
    assert list(peaks(log).values()) == [300, 1776, 2300, 3300]
    assert log.findings == [("leak", leaking, True)] and "rows are t" in notes(log)


def test_mprof_s_children_and_calls(path):
    lines = ["CMDLINE /usr/bin/python train.py --name a,b"]
    for second in range(120):
        lines += [f"MEM 80.500000 {1776418200 + second}.1000"]
        lines += [f"CHLD 4101 {50 + 4 * second}.000000 {1776418200 + second}.1020"]
        lines += [f"CHLD 4102 20.000000 {1776418200 + second}.1040"] * (10 < second < 20)
    lines += ["MEM 0.000000 1776418320.1000"]
    lines += ["FUNC __main__.load 20.5 1776418201.0 50.5 1776418202.0 0"] * 2
    lines[1:1] = ["FUNC __main__.f 20.5 1776418201.0 20.5 1776418202.0 0"] * 500
    log = Opened(path, "\n".join([*lines, ""]))
    processes = [(each["pid"], each["peak_rss_bytes"] / MIB) for each in log.report["processes"]]
    assert processes == [(None, 80.5), (4101, 526), (4102, 20)] and log.state.time_s == 120
    assert [(each["kind"], each["pid"]) for each in log.report["findings"]] == [("leak", 4101)]
    assert len(log.warnings) == 1 and "60 MiB in '__main__.load'" in notes(log)


def test_each_search_of_a_triton_log_keeps_its_winner(path):
    log = Opened(FIELD / "triton-no-keys.log")
    assert [each["config"]["TILE_M"] for each in log.report["best"]] == [16, 64, 64, 128]
    assert "numbered" in notes(log)
    keyed = "Triton autotuning for function f,\nwith key as (8,),\nbest config selected: B: {};\n"
    log = Opened(path, "".join(map(keyed.format, (1, 2, 1))))
    assert [each["config"]["B"] for each in log.report["best"]] == [1, 2]


def test_a_triton_log_that_is_cut_short_names_the_config_in_hand(path):
    cut, earlier = ((FIELD / f"triton-{n}.log").read_text() for n in ("cut-short", "no-keys"))
    for text in (cut, earlier + cut, cut + earlier):
        run = Opened(path, text).report["run"]
        assert run["state"] == "interrupted" and "trying TILE_M: 256," in run["reason"]
    assert Opened(path, cut + earlier.replace("scan_fwd", "gate_mm")).state.state == "finished"
    ranks = [f"[rank{n}]: {line}" for line in cut.splitlines(True)[:2] for n in (0, 1)]
    won = "[rank0]: Triton autotuning for function gate_mm; best config selected: TILE_M: 32;\n"
    assert "TILE_M: 64" in Opened(path, "".join(ranks) + won).report["run"]["reason"]


def test_an_older_tinygrad_s_search():
    log = Opened(FIELD / "tinygrad-0.10-beam.log")
    assert log.best[0] == ("beam", 0.40275) and log.state.done == 7


def test_what_tinygrad_times_is_not_always_a_kernel(path):
    run = "*** NV  3 {:30} {}mem  0.02 GB tm  409.10us/  0.52ms (17.30 GFLOPS)\n"
    names = ("batched 32", "<batched 8>", "enc/dec 4.00 KB", "empty 4 dtypes.float", "r_16")
    text = "".join(run.format(name, args) for name in names for args in ("", "arg  3 "))
    log = Opened(path, text + "   0.60s:  912.40 ticks   1/   3      96   96\n")
    assert log.best == [("r_16", 0.4091)] and log.state.done == 2
    assert "left out 8 line(s)" in notes(log) and "1 line(s) of tinygrad's searches" in notes(log)


def test_steps_in_seconds(path):
    log = Opened(FIELD / "tinygrad-steps-in-seconds.log")
    steps = [each for each in log.events if isinstance(each, Step)]
    assert [each.run_ms for each in steps] == [95_000] + [2500] * 9
    assert [each.step for each in steps if each.non_finite] == [8, 9, 10]
    assert log.findings == [("non_finite_loss", "Steps", True)]
    assert Opened(path, "    7 2.50 s run, 9.1 loss, 1.0 GB used\n").state.time_s == 2.5
    with pytest.raises(InputError, match="nothing that gpumon knows"):
        Opened(path, "case 7 0.04 s step, 12 fields written\n")


def test_t4_results(path):
    log, whole = (
        Opened(FIELD / "kernel-tuner-t4.json"),
        (FIELD / "kernel-tuner-t4.json").read_text(),
    )
    assert log.report["trials"] == {"total": 3, "ok": 2, "failed": 1} and not log.warnings
    assert log.report["best"][0]["config"] == {"threads": 256, "unroll": 2}
    assert log.best == [("unknown", 0.75)] and log.state.state == "finished"
    other = json.loads(whole.replace('"ms"', '""')) | {"metadata": {"timeunit": "microseconds"}}
    other["results"][1]["correctness"] = 0
    log = Opened(path, json.dumps(other))
    assert log.best == [("unknown", pytest.approx(0.0019))] and log.report["trials"]["wrong"] == 1
    assert Opened(path, whole[:-300]).state.state == "interrupted"


@pytest.mark.parametrize("is_t4", [False, True])
@pytest.mark.parametrize(
    ("objective", "best", "note"),
    [
        ("energy", 39, "lowest 'energy', its objective. That lower is better is a guess"),
        ("GFLOPS/W", 30, "highest 'GFLOPS/W', its objective. That higher is better is a guess"),
        ("energy_j", 39, "lowest 'energy_j'"),
        ("wear", 39, "lower is better is a guess"),
        (["energy", "time"], 39, "first of 2 objectives"),
        ("unrecorded", 0, "rank last, by their time"),
    ],
)
def test_kernel_tuner_s_own_objective_chooses_the_winner(path, is_t4, objective, best, note):
    figures = [
        {"time": 1.0 + x, "energy": 50 - x, "wear": -x, "GFLOPS/W": -abs(x - 30)}
        | {"energy_j": str(50 - x)}
        for x in range(40)
    ]
    cache = {str(x): {"x": x, **each} for x, each in enumerate(figures)}
    file = {"tune_params_keys": ["x"], "objective": objective, "cache": cache}
    if is_t4:
        measured = ([{"name": n, "value": v} for n, v in each.items()] for each in figures)
        objectives = [objective] if isinstance(objective, str) else objective
        file = {
            "results": [
                {"configuration": {"x": x}, "measurements": each, "objectives": objectives}
                for x, each in enumerate(measured)
            ]
        }
    log = Opened(path, json.dumps(file))
    (winner,) = log.report["best"]
    assert (winner["config"], winner["time_ms"]) == ({"x": best}, best + 1) and note in notes(log)


def test_compare_keeps_the_winners_of_another_objective(tmp_path):
    for count in (30, 40):
        cache = {str(x): {"x": x, "time": str(1 + x), "energy": 50 - x} for x in range(count)}
        file = {"tune_params_keys": ["x"], "objective": "energy", "cache": cache}
        (tmp_path / str(count)).write_text(json.dumps(file))
    both = Comparison(*(open_source(str(tmp_path / name)) for name in ("30", "40")))
    (row,) = both.document()["kernels"]
    assert (row["a"]["config"], row["b"]["config"]) == ({"x": 29}, {"x": 39})


def test_helion_s_cells_may_have_no_break_spaces(path):
    text = (LOGS / "helion-1.6.csv").read_text()
    assert Opened(path, text.replace(" ", "\xa0", 5)).content == Opened(path, text).content


@pytest.mark.parametrize(
    "name", [*GPU_LOGS | PROCESS_LOGS, *sorted(each.name for each in FIELD.glob("*-*"))]
)
def test_a_damaged_file_is_read_or_refused(path, name):
    text, rng = (
        (GPU_LOGS | PROCESS_LOGS).get(name) or (FIELD / name).read_text(),
        random.Random(name),
    )
    pieces = [
        "",
        "\n",
        ",",
        " ",
        ":",
        "-",
        "#",
        "9" * 12,
        "[N/A]",
        "pid",
        "0",
        '"',
        "\nMEM 1.0 2.0\n",
    ]
    for _ in range(ROUNDS):
        damaged = text[: rng.randint(1, 1500)]
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged) + 1)
            damaged = damaged[:at] + rng.choice(pieces) + damaged[at + rng.choice([0, 1, 9]) :]
        with suppress(InputError):
            Opened(path, damaged)
