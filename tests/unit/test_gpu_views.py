"""What is said of each GPU, and what a trace has of it."""

import json
import math
from collections import defaultdict
from pathlib import Path

import eight_gpus
import pytest
from small_runs import command, stored
from support import GIB

from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.runlog.packing import pack, unpack
from gpumon.sources.opening import open_source
from gpumon.state.dots import Dots
from gpumon.state.run import RunState
from gpumon.views import gpus, memory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("runs") / "eight", *eight_gpus.events()).path


def live_until(time_s):
    state = RunState(eight_gpus.REQUEST)
    for event in eight_gpus.events():
        if event.time_s <= time_s:
            state.apply(event)
    return state


def test_the_gpu_that_is_worst_off_comes_first_in_either_tense(run):
    assert gpus.first_used(live_until(10)) == "GPU-0" and not gpus.troubles(live_until(10))
    assert gpus.troubles(live_until(45)) == {"GPU-6": ("throttled: heat", "warn")}
    live = live_until(100)
    assert gpus.troubles(live) == {"GPU-5": ("leaks 1.76 TiB/h", "bad")}
    live.apply(p.withdrawn(live.findings["leak", "GPU 5"].found))
    assert not gpus.troubles(live)
    words = [each.words for each in gpus.troubles(open_source(str(run)).snapshot()).values()]
    assert words == ["leaked 1.76 TiB/h", "was throttled: heat"]


def test_memory_is_split_by_the_driver_s_figures_or_else_by_pytorch_s():
    state = live_until(10)
    sizes = [[(p.pid, size // GIB) for p, size in gpus.holders(state, f"GPU-{n}")] for n in (5, 3)]
    assert sizes == [[(105, 9), (113, 4)], [(103, 3)]]
    assert gpus.others_curve(state, "GPU-2").last == 20 * GIB
    assert gpus.others_curve(state, "GPU-3").peak is None
    assert gpus.in_brief(state, gpus.rows(state)[7]) == ("8 of 80 GiB", "90% · 60 °C")


def test_an_exported_table_of_samples_keeps_the_split(run):
    command("export", run, "-o", "s.parquet", "--table", "samples")
    held = open_source("s.parquet").snapshot().curves.holders("GPU-5")
    assert {name: each.peak // GIB for name, each in held.items()} == {
        "Worker 6": 53,
        "Worker 14": 4,
    }


def test_a_trace_has_each_gpu_s_readings_under_its_name_and_none_that_was_not_given(run):
    command("export", run, "-o", "t.trace.json")
    entries = json.loads(Path("t.trace.json").read_text())["traceEvents"]
    headings = {e["pid"]: e["args"]["name"] for e in entries if e["name"] == "process_name"}
    counters = defaultdict(list)
    for entry in (each for each in entries if each["ph"] == "C" and "GPU" in each["name"]):
        assert headings[entry["pid"]] == f"{entry['name'][:5]}: Big"
        counters[entry["name"]].append((entry["ts"] // 10**6, entry["args"]))
    assert counters["GPU 0 Worker 9"] == [(0, {"MiB": 4096}), (50, {"MiB": 0})]
    assert counters["GPU 2 other programs"][0] == (0, {"MiB": 20480})
    firsts = [counters[f"GPU 1 {name}"][0][1] for name in ("load", "temperature", "power")]
    assert firsts == [{"%": 90}, {"°C": 60}, {"W": 400}]
    throttled = [(at_s, *value.values()) for at_s, value in counters["GPU 6 throttled"]]
    assert throttled == [(0, 0), (40, 1), (60, 0)]
    assert not {"GPU 7 power", "GPU 3 other programs", "GPU 3 job"} & counters.keys()


def test_a_total_below_its_parts_is_explained_and_no_other(run):
    command("export", run, "-o", "r.html")
    assert memory.SHARED_ONCE in Path("r.html").read_text()
    state = RunState(eight_gpus.REQUEST)
    state.apply(p.ProcessStarted(0, "p", 1, "main", "job"))
    state.apply(p.Sample(1, {metrics.RSS: {"p": GIB}, metrics.PSS: {metrics.JOB: GIB}}))
    assert not memory.shares_pages(state)


def test_dots_that_an_earlier_release_packed_have_no_shape():
    dots = live_until(3).curves.dots
    old = {name: getattr(dots, name) for name in ("times_s", "heights", "kernels", "numbers")}
    assert len(set(dots.tags)) == 4 and math.fsum(unpack(pack(old), Dots).tags) == 0
    assert len(unpack(pack(old), Dots).tags) == 4
