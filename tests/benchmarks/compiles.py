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
    import time, triton
    real_compile, spent_s = triton.compiler.compile, []
    def timed_compile(*args, **options):
        began = time.perf_counter()
        kernel = real_compile(*args, **options)
        spent_s.append(time.perf_counter() - began)
        return kernel
    triton.compiler.compile = timed_compile
    for config in CONFIGS:
        matmul(config, SHAPE, "cpu").run()
    print(sum(spent_s))
"""


def execute(command):
    """How long it took, with a cold cache, and what it printed."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_CACHE_DIR": cache}
        began = time.monotonic()
        done = subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.monotonic() - began, done.stdout


def run(folder):
    spec = folder / "spec.py"
    spec.write_text(SPEC)
    wall_s, outside_s = {0: [], 1: [], 2: []}, {0: [], 1: []}  # by workers; 0 is the plain loop
    for number in range(ROUNDS):
        for turn in range(3):
            workers, out = (number + turn) % 3, folder / f"run-{number}-{turn}"
            if workers:
                options = ["--target", "cuda:90", "--workers", str(workers), "--out", out]
                elapsed_s, _ = execute([*GPUMON, "tune", spec, *options])
                state = Run(out).state
                assert state.trials.statuses == {"ok": 200}
                compiling_s = sum(trial.outcome.compile_ms for trial in state.trials.latest) / 1000
            else:
                elapsed_s, printed = execute([sys.executable, spec])
                compiling_s = float(printed)
            wall_s[workers].append(elapsed_s)
            outside_s.get(workers, []).append(elapsed_s - compiling_s)
    for workers, times in wall_s.items():
        name = f"{workers} worker(s)" if workers else "plain loop"
        rounds = ", ".join(f"{each:.1f}" for each in times)
        yield f"{name}: {sum(times) / sum(wall_s[0]):.2f} of the loop ({rounds} s)"
    loop, ours = (statistics.median(outside_s[workers]) for workers in (0, 1))
    yield f"outside Triton's compiler: {loop:.1f} s in the loop, {ours:.1f} s with one worker"
