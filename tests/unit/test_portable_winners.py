"""Winners taken out of a run: the module, the table, the lines to paste, and ``gpumon.load``."""

import ast
import json
import math
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from probe_support import every_python
from small_runs import command, stored, trial

import gpumon
from gpumon.protocol.records import Job, Outcome, Request, TimedLaunch

DATA = Path(__file__).parents[1] / "data"
JOB = Request(None, "", "", job=Job("tune.py", "python tune.py"))


def won(number, shape, config, kernel="k", **launch):
    launches = [TimedLaunch(kernel, "c0de", **launch)] if launch else None
    return trial(number, Outcome("ok", 1.0, launches=launches), kernel, shape, config)


def module_of(run):
    command("export", run, "-o", "winners.py")
    return runpy.run_path("winners.py")


@pytest.fixture
def run(tmp_path):
    shapes = [
        (n, dtype, flag)
        for n in (100, 1000)
        for dtype in ("float16", "int8")
        for flag in (False, True)
    ]
    trials = (
        won(i, {"n": n, "dtype": dtype, "causal": flag}, {"i": i})
        for i, (n, dtype, flag) in enumerate(shapes, 1)
    )
    stored(tmp_path / "run", *trials)
    return tmp_path / "run"


def test_sizes_are_near_by_ratio_and_the_rest_must_be_equal(run):
    for look_up in (module_of(run)["config"], gpumon.load(run).best):
        assert look_up("k", n=400, dtype="float16", causal=False) == {"i": 5}
        assert look_up("k", n=300, dtype="torch.int8", causal=True) == {"i": 4}
        assert look_up("k", n=0) == {"i": 1}
        look_up("k", n=1).clear()
        assert look_up("k", n=1) == {"i": 1}
        for kernel, shape in [
            ("j", {}),
            ("k", {"dtype": "float32"}),
            ("k", {"m": 0}),
            ("k", {"n": "a"}),
        ]:
            with pytest.raises(KeyError, match="has no winner"):
                look_up(kernel, **shape)


def test_the_nearest_shape_is_the_one_that_a_search_of_all_finds(tmp_path):
    draw = random.Random(1)
    shapes = [{"m": draw.randint(1, 10**6), "n": draw.randint(1, 10**6)} for _ in range(60)]
    stored(tmp_path / "run", *(won(i, each, each) for i, each in enumerate(shapes[:30], 1)))
    best = gpumon.load(tmp_path / "run").best
    for asked in shapes:
        ratios = [math.prod(max(s[n] / asked[n], asked[n] / s[n]) for n in s) for s in shapes[:30]]
        assert best("k", **asked) == shapes[ratios.index(min(ratios))]


@every_python
def test_the_module_needs_only_the_standard_library(run, python):
    command("export", run, "-o", "winners.py")
    code = "import winners; print(winners.config('k', n=900))"
    done = subprocess.run([python, "-S", "-E", "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{'i': 5}\n", "")


def test_a_run_s_text_stays_data(tmp_path):
    text = "a'''\"\"\"\\\n]; open('escaped', 'w') #\r\u2028 " + "long words " * 30
    calls = {"x": "open('escaped', 'w')", "pre_hook": "exit()"}
    trials = [
        won(1, {text: text}, {text: text, "num_warps": text}, text, device_name=text),
        won(2, {}, {"x": "x"}, pre_hook=text, as_python=calls),
    ]
    stored(tmp_path / "run", *trials)
    config = module_of(tmp_path / "run")["config"]
    assert config(text, **{text: text}) == {text: text, "num_warps": text}
    assert config("k") == {"x": "x"}
    (line,) = ast.parse(command("report", "--triton", tmp_path / "run")).body
    assert sum(isinstance(each, ast.Call) for each in ast.walk(line)) == 1
    assert not Path("escaped").exists()


def test_the_module_replaces_only_its_own_kind(run, tmp_path):
    module_of(run), module_of(run)
    Path("train.py").write_text("import winners\n")
    assert "is no module of winners" in command("export", run, "-o", "train.py", expect=2)
    stored(tmp_path / "empty")
    assert "no winner" in command("export", tmp_path / "empty", "-o", "none.py", expect=2)
    assert "no winner" in command("run", "--winners", tmp_path / "empty", "--", "true", expect=2)
    assert sorted(each.name for each in tmp_path.glob("*.py")) == ["train.py", "winners.py"]


def test_a_damaged_run_s_winners_are_not_put_to_work(tmp_path):
    journal = stored(tmp_path / "damaged", trial(1, Outcome("ok", 1))).path / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"trial"', "trial"))
    assert "is damaged" in command("run", "--winners", journal.parent, "--", "true", expect=2)


def test_a_log_s_dtypes_and_tuples_are_written_as_python():
    Path("triton.log").write_text(
        "".join(
            f"Triton autotuning for function gemm,\nwith key as ({n}, 8, 'torch.float16'),\n"
            f"finished after 3.10s,\nbest config selected: BM: {n}, OUT: bf16, PAIR: (1, 2), "
            f"ACT: {act}, num_warps: 4, num_ctas: 1, num_stages: 2, maxnreg: None;\n"
            for n, act in ((64, "relu"), (512, "JITFunction(ops:relu)"))
        )
    )
    first, second = command("report", "--triton", "triton.log").splitlines()[-2:]
    assert "'OUT': triton.language.bfloat16, 'PAIR': (1, 2), 'ACT': 'relu'}, num_warps=4" in first
    assert second.startswith("# BM=512")
    config = module_of("triton.log")["config"]
    assert config("gemm", M=400, N=8)["BM"] == 512
    assert config("gemm", key=(50, 8, "float16"))["PAIR"] == (1, 2)


def test_other_tuners_choices_are_only_comments(tmp_path):
    trials = [
        won(1, {}, {"choice": "triton_mm_3", "BLOCK_M": 32, "num_warps": 4}, "mm"),
        won(2, {}, {"XBLOCK": 64, "num_warps": 4}, "triton_poi_fused_add_0"),
        won(3, {}, {"opts": "UPCAST(0,4)"}, "r_4_4"),
        won(4, {}, {"block_sizes": [64, 64], "num_warps": 4}, "helion"),
    ]
    stored(tmp_path / "run", *trials, request=JOB)
    lines = command("report", "--triton", tmp_path / "run").splitlines()
    assert [line[0] for line in lines] == ["#"] * 4
    assert module_of(tmp_path / "run")["config"]("r_4_4") == {"opts": "UPCAST(0,4)"}


@pytest.mark.parametrize("name", ["format-1", "format-2-shards.gpumon", "format-3", "format-3-job"])
def test_load_and_the_table_of_winners_agree_with_the_commands(name):
    loaded = gpumon.load(DATA / name)
    report = json.loads(command("report", DATA / name, "--json"))
    assert loaded.report == report and bool(report["best"]) != name.endswith("job")
    for table in ("trials", "best", "samples", "steps", "events"):
        command("export", DATA / name, "-o", "t.parquet", "--table", table)
        assert loaded.table(table).equals(pq.read_table("t.parquet"))
    for output in ("best.jsonl", "best.csv", "best.csv", "best.jsonl"):
        command("export", DATA / name, "-o", output, "--table", "best")
    rows = [json.loads(line) for line in Path("best.jsonl").read_text().splitlines()]
    for row, best in zip(rows, report["best"], strict=True):
        same = {key: best[key] for key in row if best.get(key) is not None}
        assert row == row | same and {"kernel", "shape", "config", "ties"} <= same.keys()
        assert loaded.best(best["kernel"], **best["shape"]) == best["config"]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_the_table_of_winners_opens_as_a_source_of_them(tmp_path, ending):
    trials = [won(1, {"n": 1}, {}), won(2, {"n": 2}, {"B": 2}, device_name="H100")]
    trials += [trial(3, Outcome("ok", 0.5), "k", {"n": 1}, {"B": 1, "num_warps": 2})]
    stored(tmp_path / "run", *trials)
    command("export", tmp_path / "run", "-o", f"best.{ending}", "--table", "best")
    before, after = (module_of(each)["WINNERS"] for each in (tmp_path / "run", f"best.{ending}"))
    assert sorted(after, key=str) == before and len(before) == 2


def test_importing_gpumon_is_cheap_and_loading_needs_no_qt():
    code = f"""
import sys, gpumon
assert [name for name in sys.modules if "gpumon" in name and "editable" not in name] == ["gpumon"]
gpumon.record("k", {{}}, time_ms=1)
assert not {{"msgspec", "numpy", "click", "dataclasses"}} & set(sys.modules)
gpumon.load({str(DATA / "format-3")!r}).table("best")
assert not {{"PySide6", "torch", "triton"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_loading_starts_none_of_arrow_s_threads_which_can_abort_python_as_it_exits():
    command("export", DATA / "format-3", "-o", "trials.parquet")
    code = f"""
import os, time, numpy, pyarrow, gpumon
before = set(os.listdir("/proc/self/task"))
for source in ({str(DATA / "format-3")!r}, "trials.parquet"):
    assert len(gpumon.load(source).table("trials"))
while set(os.listdir("/proc/self/task")) - before:  # Arrow's never end
    time.sleep(0.01)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((len, {}, 1), "kernel must be a name"),
        (("k", [64], 1), "config must be a dict"),
        (("k", {}, 1, (512, 512)), "shape must be a dict"),
        (("k", {}, [1.0, 0.9, 1.1]), "time_ms must be one number"),
        (("k", {}, "1"), "time_ms must be one number"),
        (("k", {}, -1), "time_ms must be 0 or more"),
    ],
)
def test_record_names_a_bad_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpumon.record(*arguments)


def test_a_job_with_no_trials_says_how_to_get_them(tmp_path):
    stored(tmp_path / "none", request=JOB)
    stored(tmp_path / "some", won(1, {}, {}), request=JOB)
    for name in ("none", "some"):
        command("export", tmp_path / name, "-o", "page.html")
        for text in (command("report", tmp_path / name), Path("page.html").read_text()):
            assert ("gpumon.record" in text) == (name == "none")
