"""The backend's memory through a long sweep that recycles its workers."""

import subprocess
import sys

import psutil
from support import MIB, Run, gpumon, grid_spec

from gpumon.protocol import metrics
from gpumon.state.processes import OWN

CANDIDATES = 3000


def run(folder):
    gpumon("tune", grid_spec(folder, CANDIDATES), "--out", folder / "run", "--max-tasks", 50)
    state = Run(folder / "run").state
    (peak,) = [
        each.peak_rss_bytes for each in state.processes.known.values() if each.role == "backend"
    ]
    with_helpers = max(
        value for value in state.curves.of(metrics.RSS)[OWN].values if value == value
    )
    command = [sys.executable, "-uc", "print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as python:
        python.stdout.readline()
        bare = psutil.Process(python.pid).memory_info().rss
        python.communicate(b"\n")
    yield (
        f"peak RSS {peak / MIB:.1f} MiB over {state.done:,} candidates: "
        f"{peak / bare:.1f} times an idle Python ({bare / MIB:.1f} MiB)"
    )
    yield f"summed with its helper processes: {with_helpers / MIB:.1f} MiB"
