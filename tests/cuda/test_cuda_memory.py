"""GPU memory in a sweep: readings, caps, leaks and the guard, through the real allocator."""

import json
import sys
from pathlib import Path

import pytest
from support import GIB, GPU_0, GPU_1, MIB, TAKE, Run, gpu_spec, gpumon, reached, write_spec

from gpumon.findings.kinds import in_words
from gpumon.protocol import metrics

FLUSH, CONTEXT = 256 * MIB, 400 * MIB
ONE = ("--device", "cuda:0", "--workers", 1)
OUTSIDE = "assert not ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), %d << 20)"


def test_the_allocator_is_reported_while_a_candidate_runs(tmp_path, start, cuda):
    setup = """
    del x
    take(2048)
    KEPT.append(take(1024))  # half of the block that was just freed
    try:
        take(1 << 20)
    except torch.OutOfMemoryError:
        wait_at("gate")
    """
    run = start(gpu_spec(tmp_path, 1, setup, "work"), *ONE)
    reached(tmp_path, "gate")
    expected = {
        "allocated_bytes": FLUSH + GIB,
        "active_bytes": FLUSH + GIB,
        "reserved_bytes": FLUSH + 2 * GIB,
        "inactive_split_bytes": GIB,
        "alloc_retries": 1,
        "alloc_ooms": 1,
    }
    run.until(lambda state: state.processes.workers[1].allocators == {GPU_0: expected})
    run.until(lambda state: ("fragmentation", "GPU 0") in state.findings)
    state = run.until(
        lambda state: state.processes.workers[1].gpu_bytes == CONTEXT + FLUSH + 2 * GIB
    )
    assert state.curves.allocator("Worker 1")[metrics.ACTIVE].last == FLUSH + GIB
    assert run.report()["gpus"][0]["allocator_peaks"]["inactive_split_bytes"] >= GIB
    gpumon("export", run.path, "--table", "samples", "-o", "samples.jsonl")
    rows = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    assert {(r["source"], r["gpu"]) for r in rows if r["metric"] == "active_bytes"} == {
        (f"worker:{state.processes.workers[1].pid}", GPU_0)
    }


def test_a_trial_s_peak_is_exact_or_says_that_it_is_not(tmp_path, tune, cuda):
    cuda("gpu 0 total=80G", "gpu 1 throttle=32")
    setup = """
    del x
    take([4096, 2048, 5120][i])
    torch.cuda.empty_cache()
    if len(KEPT) < 2:
        KEPT.append(take(1024))
    """
    run = tune(gpu_spec(tmp_path, 3, setup, "work"), *ONE)
    footprints = [outcome.footprint for outcome in run.outcomes("i").values()]
    assert [(f.gpu_left_bytes, f.gpu_peak_bytes, f.gpu_peak_exact) for f in footprints] == [
        (GIB, 4 * GIB, True),
        (GIB, GIB, False),
        (0, 5 * GIB, True),
    ]
    assert not run.state.findings, "another GPU's throttling is not this job's"


def test_a_worker_that_uses_no_gpu_makes_no_context(tmp_path, tune, cuda):
    run = tune(gpu_spec(tmp_path, 1, ""), "--device", "cpu")
    assert run.state.trials.statuses == {"ok": 1} and not cuda.claims()
    assert (
        not run.state.curves.of(metrics.ALLOCATED)
        and run.state.trials.latest[0].outcome.timed_by == "clock"
    )


@pytest.mark.parametrize(
    ("driver", "cap", "trials"),
    [("", "25%", 1), ("fault 0 call=procs error=not_supported", "2G", 2)],
)
def test_a_cap_acts_on_the_driver_s_figure_or_else_on_reserved_bytes(
    tmp_path, tune, cuda, driver, cap, trials
):
    cuda("gpu 0 total=8G", driver)
    spec = gpu_spec(
        tmp_path,
        3,
        "KEPT.append(take(1500 if i == 0 else 400))",
    )
    run = tune(spec, *ONE, "--max-gpu-memory", cap)
    run.assert_each_once(3)
    assert [trial.pid for trial in run.state.trials.latest].count(
        run.state.trials.latest[0].pid
    ) == trials
    assert run.notices("restart")[0].reason == "over the 2 GiB GPU cap"


def test_a_cap_is_refused_by_the_figure_that_would_enforce_it(tmp_path, cuda):
    said = gpumon("tune", gpu_spec(tmp_path, 1, ""), "--max-gpu-memory", "500M", expect=2).stderr
    assert "a fresh worker already takes 656 MiB" in said


def test_a_worker_far_over_its_cap_is_killed(tmp_path, start, cuda):
    setup = f"""
    if not (HERE / "gate").exists():
        {OUTSIDE % 1024}; {OUTSIDE % 1536}
        wait_at("gate")
    """
    run = start(gpu_spec(tmp_path, 1, setup), *ONE, "--max-gpu-memory", "2G")
    run.until(lambda _: run.notices("kill"))
    (tmp_path / "gate").touch()
    assert run.notices("kill")[0].reason == "reached 3.14 GiB, far over the 2 GiB GPU cap"
    run.finish()
    run.assert_each_once(1)


@pytest.mark.parametrize("size", ["200%", "0%", "lots", "12"])
def test_a_bad_gpu_cap_is_refused(size):
    assert "--max-gpu-memory" in gpumon("tune", "--max-gpu-memory", size, expect=2).stderr


@pytest.mark.parametrize(
    ("leak", "words", "options"),
    [
        ("KEPT.append(take(700))", "Live tensors", ("--max-gpu-memory", "80%")),
        (OUTSIDE % 700, "It is outside PyTorch's allocator", ()),
    ],
    ids=["tensors", "outside"],
)
def test_a_leak_is_named_and_held_and_its_finalists_are_timed_again(
    tmp_path, tune, cuda, leak, words, options
):
    spec = gpu_spec(tmp_path, 12, leak + "; os.environ['STANDIN_KERNEL_US'] = str(20 * 2**(i % 6))")
    run = tune(spec, "--device", "cuda:0", "--workers", 2, *options)
    run.assert_each_once(12)
    assert cuda.fullest() < 0.95 and run.report()["best"][0]["retimed"]
    (found,) = run.report()["findings"]
    assert (found["kind"], found["series"], found["bytes_per_trial"]) == (
        "leak",
        "GPU 0",
        700 * MIB,
    )
    assert found["where"]["region"] == ("gpu_tensors" if options else "gpu_other")
    assert found["advice"].startswith(words) and "More is taken" not in found["advice"]
    assert found["pid"] in {trial.pid for trial in run.state.trials.latest}
    restart = run.notices("restart")[0]
    assert restart.freed_bytes > restart.freed_gpu_bytes >= CONTEXT + FLUSH + 700 * MIB
    assert "of it on GPU 0" in restart.message


def test_a_function_that_leaks_with_each_call_is_timed_and_named(tmp_path, tune, cuda):
    setup = "os.environ['STANDIN_KERNEL_US'] = str(100 + 20 * i)"
    run = tune(gpu_spec(tmp_path, 12, setup, "lambda: KEPT.append(take(32).zero_())"), *ONE)
    run.assert_each_once(12)
    assert cuda.fullest() < 0.95 and run.report()["best"][0]["retimed"]
    assert [each["kind"] for each in run.report()["findings"]] == ["leak"]
    assert (
        run.report()["gpus"][0]["peak_used_bytes"] > 0.9 * run.notices("restart")[0].freed_gpu_bytes
    )


def test_a_lone_worker_is_stopped_before_it_takes_another_program_s_room(tmp_path, start, cuda):
    cuda("gpu 0 total=8G")
    other = cuda.other_program(0, 5000)
    setup = f"""
    if not (HERE / "gate").exists():
        {OUTSIDE % 1700}
        wait_at("gate")
    """
    run = start(gpu_spec(tmp_path, 1, setup), "--workers", 1)
    run.until(lambda _: run.notices("kill") and run.notices("waiting"))
    (tmp_path / "gate").touch()
    other.kill()
    run.finish()
    run.assert_each_once(1)


def test_checking_needs_no_more_room_than_the_output_and_its_reference(tmp_path, tune, cuda):
    cuda("gpu 0 total=2G")
    case = "gpumon.Case(lambda: big * 2, lambda: big + big)"
    tune(gpu_spec(tmp_path, 1, "big = take(400)", case), "--workers", 1).assert_each_once(1)


def test_a_leak_leaves_another_program_its_room(tmp_path, tune, cuda):
    cuda("gpu 0 total=8G")
    cuda.other_program(0, 4096)
    # Most candidates leak little, so the large steps cannot be foreseen.
    run = tune(
        gpu_spec(tmp_path, 8, "KEPT.append(take(1900 if i % 3 == 2 else 50))"), "--workers", 2
    )
    run.assert_each_once(8)
    assert cuda.fullest() < 0.95


def test_inputs_that_are_kept_for_every_candidate_are_no_leak(tmp_path, tune, cuda):
    body = "if not KEPT: KEPT.append(take(4900))\ncycle = [take(500)]; cycle.append(cycle)"
    run = tune(gpu_spec(tmp_path, 20, body), *ONE)
    assert run.state.trials.statuses == {"ok": 20}
    assert not run.state.findings and not run.notices("restart", "kill", "retry")


def test_without_the_guard_a_leak_fills_the_gpu_and_still_costs_no_candidate(tmp_path, tune, cuda):
    setup = "KEPT.append(take(1850)); os.environ['STANDIN_KERNEL_US'] = str(20 * 2**i)"
    run = tune(gpu_spec(tmp_path, 6, setup), *ONE, "--no-guard")
    run.assert_each_once(6)
    assert cuda.fullest() > 0.95


def test_a_wrapped_job_that_chooses_its_own_gpu_is_shown_and_named_there(tmp_path, cuda):
    body = (
        "os.environ['CUDA_VISIBLE_DEVICES'] = '1'\n"
        + TAKE
        + ("while not (HERE / 'gate').exists():\n    KEPT.append(take(12)), time.sleep(0.2)\n")
    )
    job = [sys.executable, write_spec(tmp_path, body)]
    gpumon("run", "--out", "run", "--detach", "--interval", 0.25, *job)
    try:
        state = Run("run").until(
            lambda state: any(each.leaks for each in state.processes.alive.values())
        )
    finally:
        Path("gate").touch()
    (main,) = (each for each in state.processes.alive.values() if each.leaks)
    found = state.findings["leak", "GPU 1"].found
    assert list(state.processes.allocators()) == [GPU_1] and list(state.findings) == [
        ("leak", "GPU 1")
    ]
    assert found.pid == main.pid and f"(PID {main.pid}) " in in_words(found).message
    assert (
        in_words(found).advice.startswith("Live tensors")
        and "outside" not in in_words(found).advice
    )
