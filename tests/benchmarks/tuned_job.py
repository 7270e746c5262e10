"""A script with 54 matmul configs, from a cold cache: `gpumon run --tune` against the plain script.

The compiles are real. The GPU is the tests' stand-in, so no kernel's time means anything.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from support import GPUMON, Run, build_cuda

ROUNDS = int(os.environ.get("ROUNDS", 2))
TILES = {
    "tiles of 64 to 256, as in Triton's tutorial": "[64, 128, 256], [64, 128, 256], [32, 64]",
    "tiles of 32 to 128, which compile quickly": "[32, 64, 128], [32, 64, 128], [32, 64]",
}
JOB = """
import itertools, torch, triton, triton.language as tl

GRID = itertools.product(TILES, [2, 3, 4])
CONFIGS = [triton.Config({"BM": m, "BN": n, "BK": k}, num_stages=s) for m, n, k, s in GRID]

@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def matmul(a, b, c, n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, n, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * n + inner[None, :], mask=inner[None, :] < n, other=0)
        right = tl.load(b + inner[:, None] * n + columns, mask=inner[:, None] < n, other=0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total.to(tl.float16), mask=(rows < n) & (columns < n))

a, b, c = (torch.randn(1024, 1024, device="cuda", dtype=torch.float16) for _ in range(3))
matmul[lambda meta: (1024 // meta["BM"], 1024 // meta["BN"])](a, b, c, 1024)
torch.cuda.synchronize()
"""


def wall_s(command, standin):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, **standin, "TRITON_CACHE_DIR": cache}
        began = time.monotonic()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.monotonic() - began


def run(folder):
    (folder / "gpus").write_text("gpu 0 name=H100 total=16G\n")
    libraries = str(build_cuda(folder))
    standin = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), libraries)
    standin |= {"LD_PRELOAD": f"{libraries}/libcuda.so.1", "STANDIN_GPUS": str(folder / "gpus")}
    for name, tiles in TILES.items():
        (folder / "job.py").write_text(JOB.replace("TILES", tiles))
        job, plain_s, tuned_s = [sys.executable, str(folder / "job.py")], [], []
        for number in range(ROUNDS):
            out = tempfile.mkdtemp(dir=folder)
            tuned = [*GPUMON, "run", "--tune", "--workers", "2", "--out", out, "--", *job]
            for command, times_s in [(job, plain_s), (tuned, tuned_s)][:: -1 if number % 2 else 1]:
                times_s.append(wall_s(command, standin))
            assert Run(out).state.done == 54 and not Run(out).notices("warning")
        plain, tuned = statistics.median(plain_s), statistics.median(tuned_s)
        compiles_ms = [each.outcome.compile_ms for each in Run(out).state.trials.latest]
        yield f"{name} (a compile takes {statistics.mean(compiles_ms) / 1000:.2f} s):"
        yield f"  plain {plain:.1f} s, --tune with 2 workers {tuned:.1f} s: {tuned / plain:.2f}"
