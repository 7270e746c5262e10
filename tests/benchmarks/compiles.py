"""200 real Triton compiles: gpumon's default settings against a plain loop in one process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from support import GPUMON, Run

ROUNDS = 3
SPEC = """
import itertools
import gpumon
from gpumon.kernels import matmul as built_in

NAMES = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
GRID = itertools.product([16, 32, 64, 128], [16, 32, 64, 128], [16, 32, 64], [4, 8], [2, 3, 4])
CONFIGS = [dict(zip(NAMES, values)) for values in GRID][:200]
SHAPE = {"m": 1024, "n": 1024, "k": 1024}

@gpumon.kernel(CONFIGS, [SHAPE])
def matmul(config, shape, device):
    return built_in.matmul(config, shape, device)

if __name__ == "__main__":
    from gpumon.worker.triton_hooks import compile_for
    compile_for("cuda:90")
    for config in CONFIGS:
        matmul(config, SHAPE, "cpu").run()
"""


def seconds(command):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_CACHE_DIR": cache}
        began = time.monotonic()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.monotonic() - began


def run(folder):
    spec = folder / "spec.py"
    spec.write_text(SPEC)
    plain, ours = [], {1: [], 2: []}
    for number in range(ROUNDS):
        plain.append(seconds([sys.executable, spec]))
        for workers, times in ours.items():
            out = folder / f"run-{number}-{workers}"
            options = ["--target", "cuda:90", "--workers", str(workers), "--out", out]
            times.append(seconds([*GPUMON, "tune", spec, *options]))
            assert Run(out).state.statuses == {"ok": 200}
    yield f"plain loop: {statistics.median(plain):.1f} s"
    for workers, times in ours.items():
        ratios = sorted(mine / theirs for mine, theirs in zip(times, plain, strict=True))
        yield (
            f"{workers} worker(s): {statistics.median(times):.1f} s, "
            f"{statistics.median(ratios):.2f} of the loop ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
