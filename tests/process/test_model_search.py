"""`--search model` through the real command, on made-up spaces whose times are looked up."""

import math

import pytest
from support import gpumon, reached, write_spec

from gpumon.formats.exports.charts import charts
from gpumon.protocol.events import Trial
from gpumon.views import search

HUGE = """
SPACE = {"block": range(16, 4097, 16), "warps": [1, 2, 4, 8, 16], "layout": ["row", "col", "tile"]}
SPACE |= {"unroll": range(1, 2001), "split": range(1, 1001)}

@gpumon.kernel(SPACE, [{"n": 1}, {"n": 2}], where=lambda c, s: c["block"] * c["warps"] <= 4096)
def k(config, shape, device):
    import math
    note("began", "x")
    if (count := len((HERE / "began").read_text().split())) in (10, 20):
        wait_at(f"gate{count}")
    if config["warps"] == 16:
        raise ValueError("too many warps")
    ms = shape["n"] * (1 + abs(math.log(config["block"] / 256))) * (1 + (config["layout"] != "col"))
    return gpumon.Case(lambda: None, timer=lambda run: ms)
"""
BOWL = """
@gpumon.kernel({"x": range(1, 41), "y": range(1, 41)})
def k(config, shape, device):
    ms = %s * (1 + ((config["x"] - 29) ** 2 + (config["y"] - 11) ** 2) / 50)
    return gpumon.Case(lambda: None, timer=lambda run: ms)
"""


def models_of(run):
    children = run.backend.children()
    return [each for each in children if "gpumon.backend.sweep.model_main" in each.cmdline()]


def test_a_search_of_billions_repeats_nothing_though_its_model_and_backend_are_killed(
    start, tmp_path
):
    spec = write_spec(tmp_path, HUGE)
    run = start(spec, "--search", "model", "--trials", 30, "--workers", 1, "--device", "cpu")
    reached(tmp_path, "gate10")
    [model] = models_of(run)
    assert not any("numpy" in each.path for each in run.backend.memory_maps())
    model.kill()
    (tmp_path / "gate10").touch()
    reached(tmp_path, "gate20")
    run.ctl("set", "--workers", 2)
    run.backend.kill()
    run.finish()
    gpumon("resume", run.path)
    trials = [each.candidate for each in run.events(Trial)]
    assert len({(str(each.shape), str(each.config)) for each in trials}) == len(trials) == 30
    assert all(each.config["block"] * each.config["warps"] <= 4096 for each in trials)
    report = run.report()
    assert [each["shape"] for each in report["best"]] == [{"n": 1}, {"n": 2}]
    assert report["search"]["end"] == "trials" and report["search"]["space"] > 10**9


def test_it_stops_by_itself_and_says_why_and_teaches_a_run_on_a_slower_gpu(tune, tmp_path):
    first = tune(write_spec(tmp_path, BOWL % 1), "--search", "model", "--device", "cpu")
    state = first.state
    assert state.done == state.plan.total < 400 and state.trials.winners()[0].time_ms <= 1.05
    said = " ".join(first.stdout.split())
    assert f"Tried {state.done} of 1,600 candidates" in said and "unlikely to gain 2%" in said
    falls, least_ms = [], math.inf
    for number, trial in enumerate(first.events(Trial), 1):
        if trial.outcome.time_ms < least_ms:
            least_ms = trial.outcome.time_ms
            falls.append({"trials": number, "time_ms": pytest.approx(least_ms)})
    assert search.reported(state)["best_so_far"] == falls
    assert "Best time, by trials spent" in [each.title for each in charts(state, None)]

    slower = write_spec(tmp_path, BOWL % 3, "slower.py")
    second = tune(slower, "--warm-start", first.path, "--trials", 3, "--device", "cpu")
    assert f"starts from {state.done} results" in second.stdout + second.stderr
    assert second.state.done == 3 and 3 <= second.state.trials.winners()[0].time_ms <= 3.15

    options = "--search", "model", "--seed", 7, "--trials", 1, "--device", "cpu"
    [trial] = tune(slower, "--reuse", second.path, *options).events(Trial)
    assert trial.reused and trial.outcome.time_ms <= 3.15
