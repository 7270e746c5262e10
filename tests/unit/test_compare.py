import json

import pytest
from msgspec.structs import replace
from small_runs import command, stored, timed, trial

from gpumon.protocol import events as p
from gpumon.protocol.records import Outcome
from gpumon.runlog import provenance

FAILED = Outcome("failed", error="no")


def memory(mib):
    return [
        p.ProcessStarted(0, "p1", 11, "worker", "w"),
        p.Sample(0, {"rss_bytes": {"p1": mib << 20}}),
    ]


def test_each_kernel_gets_its_verdict_and_memory_is_compared(tmp_path):
    a = stored(
        tmp_path / "a",
        *memory(100),
        *(timed(1, name, 1.0) for name in ("slower", "faster", "broken", "only_a")),
        timed(2, "same", 1.0, 0.1, shape={"m": 1, "n": 2}),
        timed(2, "noisy", 1.0, 0.5),
        timed(3, "untimed", 1.0, timing="interpreted"),
        trial(4, FAILED, "fixed"),
    )
    b = stored(
        tmp_path / "b",
        *memory(150),
        *(timed(1, *each) for each in (("slower", 1.1), ("faster", 0.5), ("fixed", 1.0))),
        timed(2, "same", 1.08, 0.1, shape={"n": 2, "m": 1}),
        timed(2, "noisy", 1.3, 0.5),
        timed(3, "untimed", 9.0, timing="interpreted"),
        timed(3, "only_b", 1.0),
        *(trial(n, FAILED, "broken") for n in (4, 5)),
        p.Found(5, "leak", "worker:11", "It leaks.", bytes_per_s=1024.0),
    )
    provenance.store(b.path, {"triton": "9"})
    found = json.loads(command("compare", a.path, b.path, "--json"))
    order = ["broken", "slower", "faster", "fixed", "noisy", "same", "only_a", "only_b", "untimed"]
    assert [(each["kernel"], each["verdict"]) for each in found["kernels"]] == [
        (v, v) for v in order
    ]
    assert found["kernels"][1]["change_percent"] == pytest.approx(10)
    keys = ("failures", "peak_host_bytes", "leak_bytes_per_s", "peak_gpu_bytes")
    assert [found["a"][key] for key in keys] == [1, 100 << 20, None, None]
    assert [found["b"][key] for key in keys] == [2, 150 << 20, 1024, None]
    assert found["environment"]["triton"] == {"a": None, "b": "9"}
    printed = command("compare", a.path, b.path)
    assert all(each in printed for each in ("+10.0%", "no longer works", "+50%", "3.52 MiB/h"))


def test_what_else_may_explain_a_change_is_said_beside_it(tmp_path):
    a = stored(tmp_path / "a", replace(timed(1, "k", 0.012), contended=True))
    b = stored(tmp_path / "b", trial(1, Outcome("ok", 0.002, 0.0, 100, timed_by="cuda_graph")))
    assert "faster, A was contended, only B in a CUDA graph" in command("compare", a.path, b.path)


@pytest.mark.parametrize(
    ("later", "percent", "code", "said"),
    [
        (timed(1, "k", 1.2), "10", 1, "k is 20.0% slower"),
        (timed(1, "k", 1.2), "25%", 0, "1 slower"),
        (timed(1, "k", 0.5), "0", 0, "1 faster"),
        (timed(1, "k", 1.01), "0", 0, "does not count"),
        (trial(1, FAILED), "10", 1, "k no longer works"),
        (timed(1, "other", 1.0), "10", 2, "nothing to check"),
        (timed(1, "k", 1.0), "nan", 2, "not a percentage"),
    ],
)
def test_fail_slower_serves_ci(tmp_path, later, percent, code, said):
    a, b = stored(tmp_path / "a", timed(1, "k", 1.0)), stored(tmp_path / "b", later)
    assert said in command("compare", a.path, b.path, "--fail-slower", percent, expect=code)
