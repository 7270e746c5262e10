"""A sweep shares each GPU among its workers, and with other programs."""

import csv
from pathlib import Path

import pytest
from support import GPU_0, GPU_1, TAKE, gpu_spec, gpumon, reached, write_spec

from gpumon.findings.kinds import in_words
from gpumon.protocol.events import Retimed

TWO_ON_ONE = ("--device", "cuda:0", "--workers", 2)
SLOWER_EACH = "os.environ['STANDIN_KERNEL_US'] = str(20 * 2**i)"


def gpus_of(run):
    return {trial.gpu for trial in run.state.trials.latest}


@pytest.mark.parametrize("options", [(), ("--max-tasks", 4)], ids=["workers", "spares"])
def test_a_candidate_that_fits_alone_is_never_out_of_memory(tmp_path, tune, cuda, options):
    setup = f"big = take([5000, 100, 5000, 7400, 5000, 9000][i]); {SLOWER_EACH}; time.sleep(0.1)"
    run = tune(gpu_spec(tmp_path, 6, setup, "lambda: big[:8].zero_()"), *TWO_ON_ONE, *options)
    statuses = {i: outcome.status for i, outcome in run.outcomes("i").items()}
    assert statuses == {**dict.fromkeys(range(5), "ok"), 5: "out_of_memory"}
    (final,) = run.events(Retimed)
    assert [each.id for each in final.finalists if each.time_ms] == [0, 1, 2]


def test_a_candidate_that_makes_do_with_less_is_timed_with_all(tmp_path, tune, cuda):
    setup = """
    try:
        workspace, kernel_us = take(5000), 50
    except torch.OutOfMemoryError:
        kernel_us = 500
    os.environ["STANDIN_KERNEL_US"] = str(kernel_us)
    """
    run = tune(gpu_spec(tmp_path, 2, setup), *TWO_ON_ONE)
    assert all(outcome.time_ms < 0.4 for outcome in run.outcomes("i").values())


def test_the_libraries_own_words_for_no_memory_are_understood(tmp_path, tune, cuda):
    body = (
        TAKE
        + """
import triton, triton.language as tl

@triton.jit
def fill(out):
    tl.store(out, 1)

@gpumon.kernel(space={"library": ["cublas", "triton"]})
def k(config, shape, device):
    a = torch.empty(8, 8, device=device)
    rest = take(torch.cuda.mem_get_info()[0] >> 20)
    return lambda: (rest, a @ a if config["library"] == "cublas" else fill[(1,)](a))
"""
    )
    run = tune(write_spec(tmp_path, body), "--device", "cuda:0", "--workers", 1, expect=1)
    cublas, triton = map(run.outcomes("library").get, ("cublas", "triton"))
    assert (cublas.status, triton.status) == ("out_of_memory", "out_of_memory")
    assert "CUBLAS_STATUS_ALLOC_FAILED" in cublas.error and "[CUDA]: out of memory" in triton.error


def test_a_candidate_waits_for_memory_that_another_program_holds(tmp_path, start, cuda):
    other = cuda.other_program(0, 4096)
    run = start(
        gpu_spec(tmp_path, 3, "take(100 if i else 5000)"), "--device", "cuda:0", "--workers", 1
    )
    run.until(lambda state: state.done == 2 and run.notices("waiting"))
    other.kill()
    run.finish()
    run.assert_each_once(3)


def test_a_candidate_goes_to_the_gpu_that_has_room_for_it(tmp_path, tune, cuda):
    cuda("gpu 0 name=H100 total=4G", "gpu 1 name=H100 total=8G")
    run = tune(gpu_spec(tmp_path, 4, "take(5000); time.sleep(0.5)"), "--workers", 2)
    run.assert_each_once(4)
    assert gpus_of(run) == {GPU_1}


@pytest.mark.parametrize("at_import", ["", "take(1)"], ids=["plain", "touches CUDA as it loads"])
def test_exclusive_process_mode_works_through_restarts(tmp_path, tune, cuda, at_import):
    cuda("gpu 0 compute_mode=3")
    spec = gpu_spec(tmp_path, 5, SLOWER_EACH)
    spec.write_text(spec.read_text() + at_import)
    run = tune(spec, "--workers", 2, "--max-tasks", 2)
    run.assert_each_once(5)
    assert len({trial.pid for trial in run.state.trials.latest}) == 3 and not run.state.findings
    assert run.report()["best"][0]["retimed"]


def test_a_gpu_that_refuses_a_context_is_set_aside_until_it_accepts_one(tmp_path, start, cuda):
    cuda("gpu 0 name=H100 compute_mode=2", "gpu 1 name=H100")
    spec = gpu_spec(tmp_path, 4, "i == 3 and wait_at('gate')")
    spec.write_text(spec.read_text() + "take(1)")
    run = start(spec, "--workers", 2, "--max-tasks", 2)
    reached(tmp_path, "gate")  # and nothing is timed beside a set-up, so 2 may be left waiting
    state = run.until(lambda state: state.done and state.findings)
    assert list(state.findings) == [("gpu_refused", "GPU 0")] and gpus_of(run) == {GPU_1}
    assert "busy or unavailable" in in_words(state.findings["gpu_refused", "GPU 0"].found).message
    cuda("gpu 0 name=H100", "gpu 1 name=H100")
    run.until(lambda state: not state.findings["gpu_refused", "GPU 0"].found.active)
    (tmp_path / "gate").touch()
    run.finish()
    assert 0 in {gpu for gpu, *_ in cuda.claims()}
    run.assert_each_once(4)


def test_a_sweep_that_no_gpu_accepts_fails_and_says_why(tmp_path, tune, cuda):
    cuda("gpu 0 compute_mode=3")
    cuda.other_program(0)
    run = tune(gpu_spec(tmp_path, 1, ""), expect=1)
    assert "No GPU accepts a worker. GPU 0: " in run.stderr and "busy or unavailable" in run.stderr


@pytest.mark.parametrize("how", ["listed", "unlisted"])
def test_auto_leaves_out_a_gpu_that_another_program_uses(tmp_path, tune, cuda, how):
    desktop = ("gpu 1 name=H100 used=2G", "proc 1 pid=1 mem=2G type=G")
    cuda("gpu 0 name=H100" + " used=6G" * (how == "unlisted"), *desktop)
    others = {cuda.other_program(0).pid} if how == "listed" else set()
    run = tune(gpu_spec(tmp_path, 4, ""))
    assert "GPU 0 is left out: another program is using it." in run.stderr
    assert {pid for gpu, pid, _ in cuda.claims() if gpu == 0} == others
    assert {(trial.gpu, trial.contended) for trial in run.state.trials.latest} == {(GPU_1, False)}


def test_a_trial_beside_another_program_is_flagged_and_can_still_win(tmp_path, start, cuda):
    setup = """
    is_slowed = i == 0 and not (HERE / "slowed").exists()
    os.environ["STANDIN_KERNEL_US"] = str(5000 if is_slowed else 100 + 50 * i)
    i < 2 and wait_at(["slowed", "quiet"][i])
    """
    run = start(gpu_spec(tmp_path, 8, setup), "--device", "cuda:0", "--workers", 1)
    reached(tmp_path, "slowed")
    other = cuda.other_program(0)
    (tmp_path / "slowed").touch()
    reached(tmp_path, "quiet")
    other.kill()
    run.until(lambda state: state.gpus.latest[GPU_0]["gpu_other_processes"] == 0)
    (tmp_path / "quiet").touch()
    run.finish()
    gpumon("export", run.path, "-o", "trials.csv")
    rows = list(csv.DictReader(Path("trials.csv").read_text().splitlines()))
    assert [row["contended"].lower() for row in rows] == ["true"] + ["false"] * 7
    (best,) = run.report()["best"]
    assert (best["config"], best["contended"]) == ({"i": 0}, False) and best["time_ms"] < 1


def test_a_winner_that_never_had_its_gpu_to_itself_says_so(tmp_path, tune, cuda):
    cuda("gpu 0")
    cuda.other_program(0)
    run = tune(gpu_spec(tmp_path, 2, ""), "--workers", 1)
    assert "on a GPU that another program used" in run.stdout
    assert run.report()["best"][0]["contended"] is True


def test_unlike_gpus_are_never_ranked_together(tmp_path, tune, cuda):
    cuda("gpu 0 name=H100", "gpu 1 name=L4", "gpu 2 name=H100")
    spec = gpu_spec(tmp_path, 6, "")
    run = tune(spec)
    assert "GPU 1 is left out: it is L4" in run.stderr and "--device cuda:1" in run.stderr
    assert GPU_1 not in gpus_of(run) and run.report()["best"][0]["device_name"] == "H100"
    refusal = gpumon("tune", spec, "--device", "cuda:0,1", expect=2).stderr
    assert "cuda:0 is H100 and cuda:1 is L4" in refusal


def test_heat_flags_a_trial_and_the_power_cap_does_not(tmp_path, start, cuda):
    cuda("gpu 0 throttle=4")
    run = start(gpu_spec(tmp_path, 2, "i and wait_at('gate')"), "--workers", 1)
    reached(tmp_path, "gate")
    assert not run.state.findings
    cuda("gpu 0 throttle=36")
    run.until(lambda state: ("throttled", "GPU 0") in state.findings)
    (tmp_path / "gate").touch()
    assert [trial.throttled for trial in run.finish().trials.latest] == [None, "heat"]
