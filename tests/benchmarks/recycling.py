"""Tasks that wait, as on a GPU, in one worker that imports torch and is replaced every 16."""

import statistics
import subprocess
import sys
import time

from support import GPUMON, Run

from gpumon.protocol.events import Trial, TrialStarted, WorkerChanged

ROUNDS = 3
TASK = """
import time
import torch, triton
import gpumon

def wait(_):
    time.sleep(0.1)

@gpumon.kernel({"i": range(64)})
def k(config, shape, device):
    wait(None)
    return int  # gpumon times this as well, which its peers are spared
"""
# Only the workers import the task, so no peer's parent pays for torch.
PEER = """
import multiprocessing, sys

def wait(i):
    import task
    task.wait(i)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    if sys.argv[1] == "pebble":
        import pebble
        with pebble.ProcessPool(1, max_tasks=16, context=context) as pool:
            list(pool.map(wait, range(64)).result())
    else:
        with context.Pool(1, maxtasksperchild=16) as pool:
            pool.map(wait, range(64), chunksize=1)
"""


def seconds(command):
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - began


def gaps_ms(run):
    """From a worker's last result to the next candidate's start, where a spare was ready."""
    ready_s = {}
    for event in run.events(WorkerChanged):
        if event.phase == "ready":
            ready_s.setdefault(event.source, event.time_s)
    for last, following in zip(run.events(Trial), run.events(TrialStarted)[1:], strict=False):
        if following.source != last.source and ready_s[following.source] < last.time_s:
            yield (following.time_s - last.time_s) * 1000


def run(folder):
    (folder / "task.py").write_text(TASK)
    (folder / "peer.py").write_text(PEER)
    ours, peers, gaps = [], {"pebble": [], "multiprocessing.Pool": []}, []
    for number in range(ROUNDS):
        out = folder / f"run{number}"
        options = ["--workers", "1", "--max-tasks", "16", "--device", "cpu", "--out", out]
        ours.append(seconds([*GPUMON, "tune", folder / "task.py", *options]))
        Run(out).assert_each_once(64)
        gaps += gaps_ms(Run(out))
        for name, times in peers.items():
            times.append(seconds([sys.executable, folder / "peer.py", name]))
    mine = statistics.median(ours)
    for name, times in peers.items():
        theirs = statistics.median(times)
        yield f"{mine:.1f} s: {mine / theirs:.2f} of {name} ({theirs:.1f} s)"
    longest = f"the longest gap was {max(gaps):.1f} ms" if gaps else "no gap to measure"
    yield f"a spare was ready at {len(gaps)} of {3 * ROUNDS} recycles; {longest}"
