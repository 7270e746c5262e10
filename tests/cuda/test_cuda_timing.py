"""Which way each kind of GPU work is timed. The stand-in's kernels take what they are told to."""

import pytest
from support import TAKE, write_spec

ONE = ("--device", "cuda:0", "--workers", 1)
DRIVER = """
cuda = ctypes.CDLL("libcuda.so.1")

def launch(stream=None):
    assert not cuda.cuLaunchKernel(None, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
"""
KINDS = (
    TAKE
    + DRIVER
    + """
@gpumon.kernel(space={"i": [0, 1]}, shapes=[{"kind": kind} for kind in os.environ["KINDS"].split()])
def k(config, shape, device):
    x, own, kind = torch.empty(8, device=device), ctypes.c_void_p(), shape["kind"]
    cuda.cuStreamCreate(ctypes.byref(own), 1)
    os.environ["STANDIN_KERNEL_US"] = "1000" if kind in ("long", "own_stream", "reset") else "3"
    return {
        "long": x.zero_,
        "tiny": x.zero_,
        "many": lambda: [x[:4].zero_() for _ in range(3)] and time.sleep(0.0003),
        "waits": lambda: x.sum().item(),
        "spoils": lambda: (torch.randn(8, device=device), cuda.cuCtxSynchronize()),
        "own_stream": lambda: launch(own),
        "tiny_own_stream": lambda: launch(own),
        "default_stream": lambda: (x.zero_(), launch()),
        "reset": gpumon.Case(x.zero_, reset=lambda: [x.zero_() for _ in range(3)]),
        "random": lambda: torch.randn(8, device=device),
    }[kind]
"""
)
EXPECTED = {
    "long": ("events", 1, 1.5),
    "tiny": ("cuda_graph", 0.003, 0.0033),
    "many": ("cuda_graph", 0.009, 0.01),
    "waits": ("events", 0.003, 1),
    "own_stream": ("gpu_wait", 1, 20),
    "tiny_own_stream": ("gpu_wait", 0.003, 20),
    "default_stream": ("events", 0.006, 1),
    "reset": ("events", 1, 1.5),
    "spoils": ("events", 0.003, 1),
    "random": ("cuda_graph", 0.003, 0.0033),
}


def test_each_kind_of_work_is_timed_its_own_way(tmp_path, tune, cuda, monkeypatch):
    monkeypatch.setenv("KINDS", " ".join(EXPECTED))
    run = tune(write_spec(tmp_path, KINDS), *ONE)
    rows = {t.candidate.shape["kind"]: t.outcome for t in run.state.trials.latest}
    best = {each["shape"]["kind"]: each for each in run.report()["best"]}
    for kind, (method, least_ms, most_ms) in EXPECTED.items():
        assert (kind, rows[kind].timed_by, best[kind]["timed_by"]) == (kind, method, method)
        assert least_ms * 0.99 <= best[kind]["time_ms"] <= most_ms, kind
    assert "in a CUDA graph" in run.stdout
    assert [notice.reason for notice in run.notices("restart")] == ["a graph capture failed"]


def test_finalists_on_both_sides_of_the_line_are_timed_alike(tmp_path, tune, cuda):
    body = (
        TAKE
        + """
@gpumon.kernel(space={"launches": [3, 4, 6]})
def k(config, shape, device):
    x = torch.empty(8, device=device)
    return lambda: [x.zero_() for _ in range(config["launches"])]
"""
    )
    run = tune(write_spec(tmp_path, body), *ONE)
    (group,) = run.state.trials.groups.values()
    assert [each.timed_by for each in group.final.finalists] == ["cuda_graph"] * 3
    assert group.winner().time_ms == pytest.approx(0.006, rel=0.1)


def test_gpu_work_that_a_spec_launches_without_pytorch_is_waited_for(tmp_path, tune, cuda):
    body = (
        DRIVER
        + """
@gpumon.kernel(space={"error": [700, 0]})
def k(config, shape, device):
    os.environ.update(STANDIN_KERNEL_US="1000", STANDIN_CUDA_ERROR=str(config["error"]))
    assert "torch" not in sys.modules
    return launch
"""
    )
    outcomes = tune(write_spec(tmp_path, body), "--workers", 1).outcomes("error")
    assert outcomes[700].status == "failed"
    assert outcomes[0].timed_by == "gpu_wait" and outcomes[0].time_ms >= 1
