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

ROUNDS = int(os.environ.get("ROUNDS", 1))
TILES = {
    "the tiles of Triton's matmul tutorial": [
        *((128, 256), (256, 128), (64, 256), (128, 128), (128, 64)),
        *((64, 128), (128, 32), (64, 32), (32, 64)),
    ],
    "tiles of 32 to 128": [(m, n) for m in (32, 64, 128) for n in (32, 64, 128)],
}
JOB = """
import torch, triton, triton.language as tl

CONFIGS = [
    triton.Config({"BM": m, "BN": n, "BK": k}, num_stages=s, num_warps=8 if m * n > 1 << 14 else 4)
    for m, n in TILES for k in (32, 64) for s in (2, 3, 4)
]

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
    wall_s([sys.executable, "-c", "import torch, triton"], standin)  # so that neither reads a disk
    for name, tiles in TILES.items():
        (folder / "job.py").write_text(JOB.replace("TILES", str(tiles)))
        job, plain_s, tuned_s = [sys.executable, str(folder / "job.py")], [], []
        for number in range(ROUNDS):
            out = tempfile.mkdtemp(dir=folder)
            tuned = [*GPUMON, "run", "--tune", "--workers", "2", "--out", out, "--", *job]
            for command, times_s in [(job, plain_s), (tuned, tuned_s)][:: -1 if number % 2 else 1]:
                times_s.append(wall_s(command, standin))
            trials = Run(out).state.trials
            assert trials.statuses == {"ok": 54} and not Run(out).notices("warning")
        plain, tuned = statistics.median(plain_s), statistics.median(tuned_s)
        compile_s = statistics.mean(each.outcome.compile_ms for each in trials.latest) / 1000
        yield f"{name} (a compile takes {compile_s:.2f} s):"
        yield f"  plain {plain:.1f} s, --tune with 2 workers {tuned:.1f} s: {tuned / plain:.2f}"
