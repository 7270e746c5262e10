"""From ``run --tune`` to ``apply()``, with real compiles, on two models of stand-in GPU."""

import json
import re
import subprocess
import sys

from support import Run, gpumon, write_spec

JOB = """
    import json, torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": n}) for n in (128, 32)], ["N"])
    @triton.jit
    def limited(out, N: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK * 4 == N)
        tl.store(out + tl.arange(0, BLOCK), 0)

    @triton.jit
    def plain(out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 64)
        tl.store(out + tl.arange(0, BLOCK), 0)

    def launch(n):
        out = torch.empty(512, device="cuda")
        limited[(1,)](out, n)
        compiled = plain[(1,)](out, n, 16, num_warps=1)
        return [limited.best_config.kwargs["BLOCK"], *compiled.src.constants.values()]

    if sys.argv[1:]:
        import winners
        for each in winners.WINNERS:  # the stand-in's times are all alike
            each["config"].update({"BLOCK": 32} if each["kernel"] == "plain" else {})
        winners.apply()
        found = [launch(512), hasattr(limited, "bench_time"), launch(128)]
        torch.cuda.set_device(1)
        print(json.dumps([*found, launch(512)]))
    else:
        launch(512)
"""


def test_a_winner_serves_only_its_own_gpu_and_the_shapes_that_it_compiles_for(tmp_path, cuda):
    cuda("gpu 0 name=H100 total=8G", "gpu 1 name=A100 total=8G")
    job = [sys.executable, write_spec(tmp_path, JOB)]
    space = ["--kernel", "plain", "--space", "BLOCK=32,64"]
    gpumon("run", "--out", "run", "--tune", "--workers", 1, *space, "--", *job)
    assert {best["kernel"] for best in Run("run").report()["best"]} == {"limited", "plain"}
    gpumon("export", "run", "-o", "winners.py")
    done = subprocess.run([*job, "apply"], capture_output=True, text=True)
    assert json.loads(done.stdout or "0") == [[128, 32], False, [32, 16], [128, 16]], done.stderr
    assert re.findall("gpumon winners: .* since (.*)", done.stderr) == [
        "it raised CompileTimeAssertionFailure.",
        "its values were checked only on another shape or grid.",
        *["it was tuned on H100, not on A100."] * 2,
    ]
