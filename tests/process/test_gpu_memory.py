"""GPU memory through the real pynvml, on the stand-in driver."""

import json
from pathlib import Path

from support import gpumon, grid_spec, reached

GIB = 1 << 30


def last(state, index=0):
    series = list(state.gpu_memory.values())
    return series[index].last if len(series) > index else None


def test_each_gpu_is_sampled_as_nvidia_smi_would_show_it(tmp_path, start, drivers):
    drivers('gpu 0 name="Big" total=80G used=2G reserved=512M', "gpu 1 total=na")
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--workers", 1)
    pid = reached(tmp_path, "gate")
    run.until(lambda state: last(state) == 2 * GIB)
    drivers("gpu 0 total=80G used=9G reserved=512M", "gpu 1 total=na", f"proc 0 pid={pid} mem=7G")
    run.until(lambda state: last(state) == 9 * GIB and state.workers[1].gpu_bytes == 7 * GIB)
    big, unified = run.report()["gpus"]
    assert (big["name"], big["total_bytes"], big["peak_used_bytes"]) == ("Big", 80 * GIB, 9 * GIB)
    assert (unified["total_bytes"], unified["peak_used_bytes"]) == (None, None)
    gpumon("export", run.path, "--table", "samples", "-o", "samples.jsonl")
    rows = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    assert {(row["source"], row["value"]) for row in rows if row["metric"] == "gpu_used_bytes"} == {
        (big["uuid"], 2 * GIB),
        (big["uuid"], 9 * GIB),
        (unified["uuid"], None),
    }


def test_with_no_driver_there_are_no_gpus_and_no_sampler(tmp_path, start, drivers):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"))
    state = run.until(lambda state: state.gpus_found)
    assert (state.gpus_found.gpus, state.gpus_found.problem) == ([], None)
    run.until(lambda state: all(each.name != "GPU sampler" for each in state.alive.values()))


def test_a_hung_driver_is_a_gap_and_the_run_goes_on(tmp_path, start, drivers):
    drivers("gpu 0 used=1G")
    run = start(grid_spec(tmp_path, 10**6))
    run.until(lambda state: last(state) == GIB)
    drivers("gpu 0 used=3G", "fault nvidia call=memory hang=600")
    before = len(run.state.trials)
    state = run.until(lambda state: state.gpus_found.problem and last(state) is None)
    assert len(state.trials) > before
    drivers("gpu 0 used=2G")
    run.until(lambda state: last(state) == 2 * GIB and not state.gpus_found.problem)


def test_a_crashed_sampler_is_replaced(tmp_path, start, drivers):
    drivers("gpu 0 used=1G")
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"))
    run.until(lambda state: last(state) == GIB)
    (sampler,) = [each for each in run.backend.children() if "gpu_sampler" in str(each.cmdline())]
    sampler.kill()
    run.until(lambda state: any(notice.kind == "sensor" for notice in state.notices))
    drivers("gpu 0 used=2G")
    run.until(lambda state: last(state) == 2 * GIB)
