"""A real tuning script under `gpumon run`, beside the same script alone."""

import os
import subprocess
import sys
import time
from pathlib import Path

from support import GPUMON

SCRIPT = Path(__file__).parent.parent / "jobs" / "inductor_autotune.py"
ROUNDS = 4
STARTS = 15


def seconds(command, folder):
    environment = {**os.environ, "TMPDIR": str(folder)}
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - began


def in_turns(command, rounds, folder):
    """The seconds of each plain and each wrapped run, in the order ABBA."""
    plain, wrapped = [], []
    for number in range(rounds):
        turns = [(plain, command), (wrapped, [*GPUMON, "run", "--", *command])]
        for times, each in turns[:: -1 if number % 2 else 1]:
            times.append(seconds(each, folder))
    return plain, wrapped


def run(folder):
    seconds([sys.executable, SCRIPT], folder)  # fills what no later run starts without
    plain, wrapped = in_turns([sys.executable, SCRIPT], ROUNDS, folder)
    yield (
        f"Inductor max-autotune: {sum(wrapped) / sum(plain):.3f} of its plain time "
        f"({min(plain):.1f} to {max(plain):.1f} s plain, {min(wrapped):.1f} to {max(wrapped):.1f})"
    )
    plain, wrapped = in_turns([sys.executable, "-c", "import time; time.sleep(1)"], STARTS, folder)
    added_ms = 1000 * (sorted(wrapped)[STARTS // 2] - sorted(plain)[STARTS // 2])
    yield f"a job that only waits: {added_ms:.0f} ms added to the whole command"
