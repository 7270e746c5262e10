"""`gpumon run --tune`, on unmodified scripts under Triton's interpreter."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support import GPUMON, Run, gpumon, is_running, reached, wait_for

from gpumon.protocol.events import ProcessStarted, Trial
from gpumon.sources.folder import FolderSource

JOBS = Path(__file__).parent.parent / "jobs"
HEAD = """
import os, sys, time, torch, triton, triton.language as tl
from pathlib import Path
x = torch.arange(100.0)
"""
GATED = """
def gate(named):
    if named["BLOCK"] == 512 and named["n"] == 90 and not Path("open").exists():
        Path("gate.reached").write_text(str(os.getpid()))
        while not Path("open").exists():
            time.sleep(0.02)

@triton.autotune(
    [triton.Config({"BLOCK": b}, pre_hook=gate) for b in (128, 256, 512)],
    key=["n"],
    do_bench=lambda call, quantiles: [call() or 1.0] * 3,
)
@triton.jit
def double(source, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(source + at, mask=at < n), mask=at < n)

Path("script").write_text(str(os.getpid()))
for n in (100, 90):
    double[(1,)](x, out := torch.zeros(100), n)
    print(int(out.sum()), flush=True)
"""


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def script(body):
    Path("job.py").write_text(HEAD + textwrap.dedent(body))
    return "--", sys.executable, "job.py"


def rows(run, kernel):
    tables = FolderSource(run.folder).trial_tables()
    return [row for table in tables for row in table.to_pylist() if row["kernel"] == kernel]


def statuses(run, kernel, parameter):
    trials = [each for each in run.state.trials.latest if each.candidate.kernel == kernel]
    found = {each.candidate.config[parameter]: each.outcome.status for each in trials}
    assert len(found) == len(trials), "a config has two rows"
    return found


def workers_of(run):
    return {each.pid for each in run.events(ProcessStarted) if each.role in ("worker", "spare")}


def log(name):
    return Path(f"{name}.log").read_text().splitlines()


def test_a_scripts_kernels_are_tuned_in_workers_and_it_goes_on_with_right_winners(monkeypatch):
    Path("beside").mkdir()
    Path("beside/__init__.py").write_text("print('True beside', file=open('top.log', 'a'))")
    Path("beside/helpers.py").write_text(
        "import triton, triton.language as tl\n@triton.jit\ndef plus_one(v):\n    return v + 1\n"
    )
    monkeypatch.setenv("PYTHONPATH", ".")
    options = ["--tune", "--out", "run", "--workers", 2, "--timeout", 20]
    done = gpumon("run", *options, "--", sys.executable, JOBS / "triton_tuned.py", timeout=600)
    run = Run("run")
    assert done.stdout == "done\n" and "Traceback" not in done.stderr
    assert log("top") == ["True beside", "True "]

    failed = {m: s for m, s in statuses(run, "modes", "MODE").items() if s != "ok"}
    wrong = dict.fromkeys(("off", "half", "idle0", "idle1", "idle2", "idle3"), "wrong")
    assert failed == {"aborts": "crashed", "hangs": "timeout", "raises": "failed", **wrong}
    assert Counter(row["status"] for row in rows(run, "modes"))["wrong"] == 6
    assert "7 of 16 configs worked, and 6 gave a wrong result." in done.stderr
    errors = {row["error"] for row in rows(run, "modes")}
    assert 'InterpreterError: tl.static_assert(MODE != "raises")' in errors

    assert statuses(run, "number", "BLOCK") == {16: "wrong", 128: "ok", 256: "ok"}
    assert statuses(run, "in_place", "BLOCK") == {32: "ok", 64: "ok", 128: "ok"}
    assert set(log("layout")) == {f"{who} ((2,), 4, True, 100.0)" for who in (False, True)}
    assert log("layout").count("True ((2,), 4, True, 100.0)") == 1
    calls = len(log("hooks")) // 2
    assert calls >= 2 and Counter(log("hooks")) == {"False pre": calls, "False post 64": calls}

    trials, workers = run.events(Trial), workers_of(run)
    assert len({each.candidate.id for each in trials}) == len(trials)
    copies = [each for each in trials if each.candidate.kernel.startswith("copy")]
    assert Counter(
        (each.candidate.kernel, each.candidate.shape["AMOUNT"], each.pid in workers)
        for each in copies
    ) == {
        ("copy", 1, True): 2,
        ("copy #2", 1, True): 3,
        ("copy", 2, False): 3,
        ("copy", 3, False): 3,
        ("copy", 4, True): 2,
        ("copy", 5, True): 2,
    }
    assert [each.message for each in run.notices("warning")] == [
        "copy is tuned in place, since Stubborn times its configs in a way of its own.",
        "copy is tuned in place, since it cannot be sent to a worker: "
        "TypeError: cannot pickle '_thread.lock' object.",
        "homesick is tuned in place, since no config worked in a worker: "
        "AssertionError: not at home.",
        "indirect is tuned in place, since its argument addresses holds an address in the job's "
        "memory.",
    ]
    assert all(each.message in done.stderr for each in run.notices("warning", "tuned"))
    assert not any(map(psutil.pid_exists, workers))


def test_a_space_is_checked_against_the_launch_as_made_and_its_winner_is_used():
    job = script("""
    def define(*decorators):
        def scale(source, out, n, factor, BLOCK: tl.constexpr, SLOW: tl.constexpr = 0):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, factor * tl.load(source + at, mask=at < n), mask=at < n)
            tl.store(out + 100, 0.0)
        kernel = triton.jit(scale)
        if hasattr(kernel, "add_pre_run_hook"):
            kernel.add_pre_run_hook(seen)
        for decorator in decorators:
            kernel = decorator(kernel)
        return kernel

    SCRIPT = os.getpid()
    def seen(*args, **kwargs):
        if os.getpid() == SCRIPT:
            print(kwargs.get("BLOCK") or args[4])

    def launch(kernel, grid, n, *more):
        for factor in (2.0, 3.0):
            kernel[grid](x, out := torch.zeros(101), n, factor, *more)
            assert torch.equal(out[:n], factor * x[:n])

    follows = lambda meta: (128 // meta["BLOCK"],)
    launch(define(), (2,), 100, 64)
    launch(define(triton.heuristics({"BLOCK": lambda named: 16})), follows, 99)
    own = [triton.Config({"BLOCK": b, "SLOW": 1}) for b in (8, 32)]
    launch(keyless := define(triton.autotune(own, [])), follows, 98)
    launch(keyless, follows, 97)
    sys.exit("FAIL" in os.environ)
    """)
    options = ["--kernel", "scale", "--space", "BLOCK=32,128", "--workers", 1]
    failing = {**os.environ, "FAIL": "\udcff"}  # which is no UTF-8
    done = gpumon("run", "--tune", *options, "--out", "run", *job, env=failing, expect=1)
    assert gpumon("resume", "run", timeout=600).stdout == done.stdout
    state = Run("run").state
    tried = sorted(
        (each.candidate.shape["n"], each.candidate.config["BLOCK"], each.outcome.status)
        for each in state.trials.latest
    )
    assert tried == [
        *((n, block, "ok") for n in (97, 98) for block in (8, 32, 128)),
        *((99, block, "ok") for block in (16, 32, 128)),
        *((100, 32, "wrong"), (100, 64, "ok"), (100, 128, "ok")),
    ]
    best = [str(each.trial.candidate.config["BLOCK"]) for each in state.trials.winners()]
    if not importlib.metadata.version("triton").startswith("3.4."):
        assert done.stdout.split() == [block for block in best for _ in range(2)]


def test_partial_sums_may_differ_in_layout_but_no_config_may_drop_values_or_write_too_far():
    job = script("""
    def tuned(*blocks):
        configs = [triton.Config({"BLOCK": b}, num_warps=2**n) for n, b in enumerate(blocks)]
        return lambda function: triton.autotune(configs, [])(triton.jit(function))

    def sums(source, out, partial, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < n, other=0)
        tl.store(out + at, values + (BLOCK == 128), mask=at < n)
        tl.store(partial + tl.program_id(0), tl.sum(values))

    follows = lambda meta: (triton.cdiv(100, meta["BLOCK"]),)
    tuned(128, 16, 32, 64)(sums)[follows](x, torch.empty(100), torch.zeros(7), 100)

    @tuned(32, 32, 64, 16)
    def drops_a_tail(source, partial, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < 100 - 2 * (BLOCK == 16), other=0)
        tl.store(partial + tl.program_id(0), tl.sum(values))

    drops_a_tail[follows](x, torch.zeros(7))
    warmed = tuned(32, 32, 32, 64, 16)(drops_a_tail.fn.fn)  # on zeros, all of them give zeros
    warmed[follows](torch.zeros(100), torch.zeros(7))

    @tuned(64, 128, 256)
    def normalise(source, out, BLOCK: tl.constexpr):  # its total is 1, whatever it leaves out
        at = tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < 100, other=0)
        tl.store(out + at, values / tl.sum(values), mask=at < 100)

    normalise[follows](x, torch.empty(100))

    def unmasked(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    tuned(64, 128, 256)(unmasked)[(1,)](torch.zeros(64))
    tuned(32, 32, 64)(unmasked)[(1,)](torch.zeros(3, 32)[1])
    """)
    done = gpumon("run", "--tune", "--workers", 1, "--out", "run", *job)
    trials = Run("run").state.trials.latest
    assert "still tuning" not in gpumon("report", "run").stdout
    assert len(trials) == 22 and "No majority" not in done.stderr
    assert {
        (each.candidate.kernel, each.candidate.config["BLOCK"], each.outcome.status)
        for each in trials
        if each.outcome.status != "ok"
    } == {
        *(("sums", 128, "wrong"), ("drops_a_tail", 16, "wrong"), ("normalise", 64, "wrong")),
        ("drops_a_tail #2", 16, "wrong"),
        *(("unmasked", 128, "wrong"), ("unmasked", 256, "wrong"), ("unmasked #2", 64, "wrong")),
    }


def test_a_model_tries_a_part_of_each_keys_configs_and_the_job_uses_its_winners():
    job = script("""
    configs = [triton.Config({"A": a, "B": b}) for a in range(10) for b in range(10)]

    @triton.autotune(configs, ["n"])
    @triton.jit
    def fill(out, n, A: tl.constexpr, B: tl.constexpr):
        tl.store(out, n)

    for n in (5, 6):
        fill[(1,)](x, n)
        print(int(x[0]), *fill.best_config.kwargs.values())
    """)
    options = ["--search", "model", "--trials", 6, "--workers", 1, "--out", "run"]
    done = gpumon("run", "--tune", *options, *job)
    run = Run("run")
    tried = [(e.candidate.shape["n"], *e.candidate.config.values()) for e in run.events(Trial)]
    assert [each[0] for each in tried] == [5] * 6 + [6] * 6 and len(set(tried)) == 12
    best = [(each["shape"]["n"], each["config"]) for each in run.report()["best"]]
    assert done.stdout.splitlines() == [f"{n} {config['A']} {config['B']}" for n, config in best]
    assert done.stderr.count("Tried 6 of 100 candidates") == 2


def test_options_alone_are_tuned_once_for_sizes_that_are_alike():
    job = script("""
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0), n)
    for n, block in [(65, 4), (66, 4), (99, 4), (80, 4), (66, 5), (33, 4)]:
        fill[(n,)](x, n, block)
        assert x[n - 1] == n
    """)
    options = ["--kernel", "fill", "--space", "num_warps=2", "--workers", 1, "--out", "run"]
    gpumon("run", "--tune", *options, *job)
    tuned = {(best["shape"]["n"], best["shape"]["BLOCK"]) for best in Run("run").report()["best"]}
    assert tuned == {(65, 4), (80, 4), (66, 5), (33, 4)}


@pytest.mark.parametrize(
    ("kernel", "space", "said"),
    [
        ("fil", "BLOCK=1", "the job launched no Triton kernel of that name. It launched fill."),
        ("fill", "BLOK=1", "it has no parameter BLOK. It has BLOCK, num_warps"),
    ],
)
def test_a_kernel_or_a_parameter_that_is_not_there_is_named(kernel, space, said):
    job = script("""
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)
    fill[(1,)](x, 4)
    assert x[3] == 1
    """)
    assert said in gpumon("run", "--tune", "--kernel", kernel, "--space", space, *job).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--kernel k --space A=1", "--kernel needs --tune"),
        ("--trials 3", "--trials needs --tune"),
        ("--tune --kernel k", "go together"),
        ("--tune --kernel k --space A", "PARAM=V1,V2"),
        ("--tune --kernel k --space A=1,,2", "PARAM=V1,V2"),
        ("--tune --kernel k --space A=1 --space A=2", "twice"),
        ("--tune --kernel k" + "".join(f" --space {n}=1,2,3,4" for n in "ABCDEFG"), "16,384"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(options, said):
    done = gpumon("run", *options.split(), "--", "touch", "started", expect=2)
    assert said in done.stderr and not Path("started").exists()


def start_gated(*options):
    """Returns once the second key's last config is held in a worker."""
    command = [*GPUMON, "run", "--tune", "--workers", "1", "--out", "run", *options, *script(GATED)]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    wait_for(Path("gate.reached").exists, 300)
    return job, psutil.Process(reached(".", "gate")), Run("run")


def scratch_of(worker):
    return Path(worker.environ()["GPUMON_CONTROL"]).parent


def test_a_restart_and_a_resume_after_ctrl_c_repeat_no_config_and_leave_no_tensors():
    job, worker, run = start_gated("--restarts", "1")
    scratch = scratch_of(worker)
    assert list(scratch.glob("launches/*/tensors"))
    Path("gate.reached").unlink()
    os.kill(int(Path("script").read_text()), signal.SIGKILL)
    wait_for(Path("gate.reached").exists, 300)
    assert not is_running(worker) and len(list(scratch.glob("launches/*/tensors"))) == 1
    os.killpg(job.pid, signal.SIGINT)
    assert job.communicate()[0] == "9900\n9900\n" and job.returncode == -signal.SIGINT
    assert run.finish().state == "stopped"
    wait_for(lambda: not scratch.exists())

    Path("open").touch()
    assert gpumon("resume", "run", timeout=600).stdout == "9900\n8010\n"
    trials = [each.candidate for each in run.events(Trial)]
    tried = [(each.shape["n"], each.config["BLOCK"]) for each in trials]
    assert tried == [(n, block) for n in (100, 90) for block in (128, 256, 512)]
    assert [each.id for each in trials] == list(range(6)) and run.state.state == "finished"


def test_a_script_tunes_in_place_when_the_backend_dies():
    job, worker, run = start_gated()
    run.backend.kill()
    wait_for(lambda: not is_running(worker))
    Path("open").touch()
    assert job.communicate(timeout=300)[0] == "9900\n8010\n" and job.returncode == 0
