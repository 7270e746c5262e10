"""Jobs on libraries that have changed under gpumon's hooks, and on a device that is lost."""

import importlib.metadata
import sys
from pathlib import Path

import pytest
from doctored import doctor
from probe_support import JOBS, needs, needs_version
from support import Run, gpumon, write_spec

AUTOTUNER = "triton/runtime/autotuner.py"
SEARCH = "tinygrad/codegen/opt/search.py"
POOL = "torch/_inductor/compile_worker/subproc_pool.py"


def run_job(script, *options):
    Path("job.py").write_text(script)
    done = gpumon("run", "--out", "run", *options, "--", sys.executable, "job.py")
    return done, Run("run")


def misfits(run):
    return [each["message"] for each in run.report()["findings"] if "not fit" in each["message"]]


@pytest.mark.parametrize("name", ["ast", "resource"])
def test_the_probe_does_not_run_a_file_of_the_job_s_that_has_a_standard_module_s_name(name):
    Path("own").mkdir()
    Path(f"own/{name}.py").write_text("print('mine')")
    script = "import multiprocessing\nprint(multiprocessing.Pool(1).map(abs, [-1, -2, -3], 1))\n"
    Path("own/job.py").write_text(f"{script}import {name}")
    done = gpumon("run", "--max-tasks=1", sys.executable, "own/job.py")
    assert done.stdout == "[1, 2, 3]\nmine\n"
    assert f"{name}.py hides Python" in done.stderr


TRITON_JOB = """
import os
os.environ.update(TRITON_INTERPRET="1", TRITON_PRINT_AUTOTUNING="1")
import triton, triton.language as tl

times = iter([[2.0] * 3, [1.0] * 3])
triton.runtime.autotuner.do_bench = do_bench = lambda *args, **options: next(times)

@triton.autotune([triton.Config({"B": b}) for b in (1, 2)], ["n"])
@triton.jit
def kernel(n, B: tl.constexpr):
    pass

vars(kernel)["do_bench"] = do_bench
kernel[(1,)](8)
print("winner", kernel.best_config.kwargs["B"])
"""


@needs("triton")
@pytest.mark.parametrize(
    "changes",
    [
        [(r"\b_bench\b", "_measure")],
        [(r"_bench\(self, \*args, config,", "_bench(self, config, *args,"),
         (r"_bench\(\*args, config=config,", "_bench(config, *args,")],
        [(r"return ((self\.)?do_bench\(kernel_call.*)", r"return dict(times=\1)"),
         (r"(self\._bench\(\*args, config=config, \*\*kwargs\))", r"\1['times']")],
    ],
    ids=["renamed", "signature", "result"],
)  # fmt: skip
def test_a_changed_triton_is_named_and_read_from_its_log(tmp_path, monkeypatch, changes):
    monkeypatch.setenv("PYTHONPATH", str(doctor(tmp_path / "site", AUTOTUNER, *changes)))
    done, run = run_job(TRITON_JOB)
    (misfit,) = misfits(run)
    assert f"autotuner of Triton {importlib.metadata.version('triton')}" in misfit
    assert "winner 2" in done.stdout and misfit in done.stderr
    assert [each["config"]["B"] for each in run.report()["best"]] == [2]
    assert {trial.outcome.status for trial in run.state.trials.latest} == {"ok"}


@needs("tinygrad", "clang")
def test_a_tinygrad_whose_timings_have_changed_is_named_and_read_from_its_log(
    tmp_path, monkeypatch
):
    changes = [(r"return tms\n", "return tms, factor\n"), (r"try: tms = _t", "try: tms, _ = _t")]
    monkeypatch.setenv("PYTHONPATH", str(doctor(tmp_path / "site", SEARCH, *changes)))
    monkeypatch.setenv("PARALLEL", "0")
    monkeypatch.setenv("DEBUG", "2")
    done, run = run_job((JOBS / "tinygrad_beam.py").read_text())
    (misfit,) = misfits(run)
    assert f"tinygrad {importlib.metadata.version('tinygrad')}: in _time_program" in misfit
    assert "result correct" in done.stdout and misfit in done.stderr
    assert {t.outcome.status for t in run.state.trials.latest if t.candidate.kernel == "beam"} == {
        "ok"
    }


@needs_version("torch", "2.9")
def test_caps_are_unenforced_on_a_compile_pool_whose_orders_have_changed(tmp_path, monkeypatch):
    changes = [
        (r'return (msg_header, job_id, data|MsgHeader.*, b"")\n', r"return \1, 0\n"),
        (r"data = _recv_msg", "data, _ = _recv_msg"),
    ]
    monkeypatch.setenv("PYTHONPATH", str(doctor(tmp_path / "site", POOL, *changes)))
    script = (
        "import operator\n"
        "from torch._inductor.compile_worker.subproc_pool import SubprocPool\n"
        "pool = SubprocPool(1)\n"
        "print([each.result() for each in [pool.submit(operator.neg, n) for n in range(4)]])\n"
        "pool.shutdown()\n"
    )
    done, run = run_job(script, "--max-tasks", 1)
    assert done.stdout == "[0, -1, -2, -3]\n"
    assert "does not fit the compile pool of PyTorch 2." in done.stderr
    assert run.report()["caps"] == [{"name": "max_tasks", "state": "unenforced", "acted": 0}]


LOOP_SPEC = """
import triton, triton.language as tl

@triton.jit
def count(n, STEP: tl.constexpr):
    for _ in range(0, n, STEP):
        pass

@gpumon.kernel(space={"STEP": [1, 2]})
def k(config, shape, device):
    return lambda: count[(1,)](4, **config) and None
"""


@needs("triton")
def test_a_sweep_on_a_triton_whose_kernels_have_changed_goes_on(tmp_path, monkeypatch, tune):
    site = doctor(tmp_path / "site", "triton/compiler/compiler.py", (r"self\.asm\b", "self.stages"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    run = tune(write_spec(tmp_path, LOOP_SPEC), "--target", "cuda:90", "--workers", 1)
    (misfit,) = misfits(run)
    assert "compiled kernels of Triton" in misfit and misfit in run.stderr
    assert [trial.outcome.status for trial in run.state.trials.latest] == ["ok", "ok"]


@needs("triton")
def test_a_target_that_triton_cannot_compile_for_is_refused(tmp_path, monkeypatch):
    change = (
        r"(def make_llir\(.*\n)",
        r"\1        raise RuntimeError('PassManager::run failed')\n",
    )
    site = doctor(tmp_path / "site", "triton/backends/amd/compiler.py", change)
    monkeypatch.setenv("PYTHONPATH", str(site))
    done = gpumon("tune", write_spec(tmp_path, LOOP_SPEC), "--target", "hip:gfx1030", expect=2)
    assert "empty kernel for hip:gfx1030: " in done.stderr
    assert "PassManager::run failed" in done.stderr or "ld.lld not found" in done.stderr  # 3.4


@needs("triton")
def test_an_old_interpreter_runs_loops_under_a_new_numpy(tmp_path, monkeypatch, tune):
    change = (r"int\(self\.handle\.data(\.squeeze\(\))?\)", "int(self.handle.data)")
    site = doctor(tmp_path / "site", "triton/runtime/interpreter.py", change)
    monkeypatch.setenv("PYTHONPATH", str(site))
    spec = write_spec(tmp_path, f"{LOOP_SPEC}\ntriton.__version__ = '3.6.0'")
    run = tune(spec, "--device", "interpreter", "--workers", 1)
    assert [trial.outcome.status for trial in run.state.trials.latest] == ["ok", "ok"]


LOST_DEVICE = """
import os
os.environ.update(DEV="CPU", BEAM="1", PARALLEL="0", CACHELEVEL="0", BEAM_MIN_PROGRESS="1000000")
from tinygrad import Tensor
from tinygrad.codegen.opt import search

time_call, is_lost = search.time_call, False
search.get_test_global_size.__wrapped__.__code__ = (lambda size, *_: (size, 4.0)).__code__

def time_or_hang(call, *args, **kwargs):
    global is_lost
    (option,) = call.src[0].src[0].arg.applied_opts or [None]
    if option and (option.op.name, option.arg) == ("UPCAST", 2) and REFUSAL:
        raise RuntimeError(REFUSAL)
    if option and (option.op.name, option.arg) == ("UPCAST", 4) and not is_lost:
        is_lost = print("hung", flush=True) or True
    if is_lost:
        raise RuntimeError(LOSS)
    return time_call(call, *args, **kwargs)

search.time_call = time_or_hang
(Tensor.empty(16, 16) + 1).realize()
assert not is_lost
print("done")
"""


@needs("tinygrad", "clang")
@pytest.mark.parametrize(
    ("refusal", "loss"),
    [("Too many resources", "Wait timeout: 30000 ms!"), (None, "no driver's known words")],
)
def test_only_the_candidate_that_hung_the_device_is_skipped_on_restart(refusal, loss):
    done, run = run_job(f"REFUSAL, LOSS = {refusal!r}, {loss!r}\n{LOST_DEVICE}", "--restarts", 1)
    assert done.stdout == "hung\ndone\n"
    outcomes = {t.candidate.config["opts"]: t.outcome.status for t in run.state.trials.latest}
    failed = {options for options, status in outcomes.items() if status != "ok"}
    assert failed == {"UPCAST(0,4)", *(["UPCAST(0,2)"] if refusal else [])}
    # Its launches were shrunk to a quarter.
    assert {t.timing for t in run.state.trials.latest if t.outcome.time_ms} == {"estimated"}
