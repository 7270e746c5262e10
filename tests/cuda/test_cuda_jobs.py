"""Unmodified jobs on the real CUDA stack, with the probe inside them."""

import sys

import pytest
from probe_support import needs_version, probe_fixture  # noqa: F401
from support import GPU_0, GPU_1, MIB, Run, gpumon, write_spec

FORK = """
    import multiprocessing, subprocess, torch

    def start(method, target=os.getpid):
        child = multiprocessing.get_context(method).Process(target=target)
        child.start(), child.join()
"""


def test_the_allocator_is_sampled_only_once_the_job_has_started_cuda(probe, cuda):
    job = probe.start(
        FORK
        + """
    start("fork")
    wait_at("before")
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    kept = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    wait_at("after")
    torch.version.hip = "7.0"
    sys.modules["__main__"].__file__ = None  # or the child would run this script
    start("forkserver")
    """
    )
    probe.until(lambda: probe.reached("before"))
    assert not probe.of("allocators") and not cuda.claims()
    probe.release("before")
    probe.until(lambda: len(probe.of("allocators")) > 3 and probe.reached("after"))
    probe.release("after")
    probe.finish(job)
    last = probe.of("allocators")[-1]
    assert last["gpus"]["0"]["uuid"] == GPU_1
    assert last["devices"]["0"] == {
        "allocated_bytes": MIB,
        "active_bytes": MIB,
        "reserved_bytes": 2 * MIB,
        "inactive_split_bytes": MIB,
        "alloc_retries": 0,
        "alloc_ooms": 0,
    }
    assert [each["kind"] for each in probe.of("warning")] == ["forkserver_on_rocm"]


@pytest.mark.parametrize("use", ["torch.ones(1).cuda()", "x + 1", "torch.cuda.synchronize()"])
def test_a_forked_child_that_wants_the_gpu_is_warned_of(probe, cuda, use):
    probe.run(
        FORK
        + f"""
    x = torch.ones(1, device="cuda")
    start("fork", lambda: {use})
    """
    )
    assert "Error" in probe.errors
    assert [each["kind"] for each in probe.of("warning")] == ["fork_after_cuda"]


@needs_version("torch", "2.9")
def test_a_compiled_model_with_a_data_loader_gets_no_warning_and_its_compiles_are_capped(
    tmp_path, cuda, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    body = """
    import torch
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.warm_pool(), AsyncCompile.wait_pool_ready()
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
    compiled = torch.compile(model)
    for batch in torch.utils.data.DataLoader(torch.randn(32, 64), 8, num_workers=2):
        compiled(batch.cuda()).sum().backward()
    """
    options = ["--out", "run", "--workers", 2, "--max-tasks", 1]
    gpumon("run", *options, "--", sys.executable, write_spec(tmp_path, body))
    run = Run("run")
    assert not [kind for kind, _ in run.state.findings if kind in ("warning", "sensor")]
    assert "reached max tasks (1)" in {notice.reason for notice in run.notices("restart")}


def test_a_triton_script_s_trials_are_recorded_on_their_gpus_and_ranked_by_model(tmp_path, cuda):
    cuda("gpu 0 name=L4", "gpu 1 name=H100")
    body = """
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"
    import torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": b}) for b in (16, 1024)], key=[])
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)

    for ordinal in range(2):
        torch.cuda.set_device(ordinal), fill.cache.clear()
        out = torch.empty(1 << 20, device="cuda")
        fill[lambda meta: (len(out) // meta["BLOCK"],)](out)
    """
    cuda.other_program(1)
    gpumon("run", "--out", "run", "--", sys.executable, write_spec(tmp_path, body))
    trials = [(trial.gpu, trial.contended) for trial in Run("run").state.trials.latest]
    assert trials == [(GPU_1, True)] * 2 + [(GPU_0, False)] * 2
    first, second = Run("run").report()["best"]
    assert (first["config"]["BLOCK"], second["config"]["BLOCK"]) == (1024, 1024)
    assert second["device_name"] == "L4"
