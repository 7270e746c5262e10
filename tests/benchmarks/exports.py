"""The time and memory that `gpumon export` takes for a table of trials.

$GPUMON_BENCHMARK_TRIALS chooses the sizes, as in 100000,1000000,10000000.
"""

import functools
import os
import statistics
import subprocess
import sys
import time

import reference
from support import GPUMON, MIB

TRIALS_A_SECOND = 1000
REPEATS = 3
# A child's peak begins at its parent's, so a small parent stands between.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""


def export(run_path, output):
    """Seconds from the command's start to its end, and its peak RSS."""
    command = [sys.executable, "-S", "-c", MEASURE, *GPUMON, "export", run_path, "-o", output]
    began = time.monotonic()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    elapsed_s, size_bytes = time.monotonic() - began, output.stat().st_size
    output.unlink()
    return elapsed_s, int(done.stdout) * 1024, size_bytes, done.stderr


def run(folder):
    for trials in map(int, os.environ.get("GPUMON_BENCHMARK_TRIALS", "100000,1000000").split(",")):
        events = functools.partial(reference.events, max(1, trials // TRIALS_A_SECOND), trials)
        stored = reference.cached(f"trials-{trials}", events, folder)
        for ending in ("csv", "jsonl", "parquet"):
            runs = [export(stored.path, folder / f"trials.{ending}") for _ in range(REPEATS)]
            times_s, peaks, sizes, messages = zip(*runs, strict=True)
            assert all(f"Wrote {trials:,} rows" in message for message in messages)
            yield (
                f"{trials:,} trials to .{ending}: {statistics.median(times_s):.1f} s, "
                f"at most {max(peaks) / MIB:.0f} MiB of memory, a file of {sizes[0] / MIB:,.0f} MiB"
            )
