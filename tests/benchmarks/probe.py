"""What the probe adds to each event, and to the start of a Python."""

import contextlib
import statistics
import subprocess
import sys
import textwrap
import time

from probe_support import Listener
from support import Run, gpumon

STARTS = 40

# A batch fits the socket's buffer, and the pause lets it empty, so nothing is dropped or delayed.
TIMER = """
    import statistics

    def print_us(action):
        batches = []
        for _ in range(200):
            began = time.thread_time()
            for _ in range(50):
                action()
            batches.append((time.thread_time() - began) / 50)
            time.sleep(0.005)
        print(statistics.median(batches) * 1e6)

    SHAPE = {"m": 1024, "n": 1024, "k": 1024}
    CONFIG = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}
"""

EVENTS = f"""{TIMER}
    import json, socket
    from _gpumon_probe.candidate import RunningCandidate as Candidate, label

    about = label("triton", "0" * 32, "kernel", SHAPE, CONFIG, "cpu")
    print_us(lambda: Candidate(about).timed(1.0, [1.0, 0.9, 1.1], 0.2))

    plain = socket.socket(socket.AF_UNIX)
    plain.connect(os.environ["GPUMON_PROBE"])
    plain.sendall(b'{{"type": "hello"}}\\n')

    def send_plainly():
        start = dict(type="plain", id=1, **about)
        end = dict(type="plain", id=1, status="ok", time_ms=1.0, result=[1.0, 0.9, 1.1])
        for message in (start, end):
            plain.sendall(json.dumps(message).encode() + b"\\n")

    print_us(send_plainly)
"""

CANDIDATES = f"""{TIMER}
    os.environ["TRITON_INTERPRET"] = "1"
    import triton, triton.language as tl

    config = triton.Config(CONFIG)

    @triton.autotune([config], list(SHAPE), do_bench=lambda *a, **k: [1.0, 0.9, 1.1])
    @triton.jit
    def kernel(m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
        pass

    kernel.nargs = SHAPE
    print_us(lambda: kernel._bench(config=config))
"""


def start_ms(listener, environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)
    elapsed_ms = (time.perf_counter() - began) * 1000
    while listener.read(0):
        pass
    return elapsed_ms


def wrapped(folder, name, script):
    """What a script prints under the real `gpumon run`, and how many trials that recorded."""
    command = [sys.executable, "-c", "import os, time\n" + textwrap.dedent(script)]
    printed = gpumon("run", "--out", folder / name, "--", *command).stdout
    return printed, Run(folder / name).state.done, command


def run(folder):
    printed, trials, _ = wrapped(folder, "events", EVENTS)
    probed_us, plain_us = (float(word) / 2 for word in printed.split())
    yield (
        f"{probed_us:.1f} µs to report an event, over {2 * trials:,}; "
        f"json.dumps and a blocking send take {plain_us:.1f} µs"
    )
    printed, trials, command = wrapped(folder, "candidates", CANDIDATES)
    probed_us, plain_us = float(printed), float(subprocess.check_output(command))
    yield (
        f"{(probed_us - plain_us) / 2:.1f} µs an event with Triton's hook and the replay key: each "
        f"of {trials:,} empty candidates takes {probed_us:.1f} µs, and plain {plain_us:.1f} µs"
    )
    with contextlib.closing(Listener(folder)) as listener:
        probed = listener.environment()
        plain = {**probed, "PYTHONPATH": ""}
        pairs = [(start_ms(listener, plain), start_ms(listener, probed)) for _ in range(STARTS)]
        plain_ms, probed_ms = map(statistics.median, zip(*pairs, strict=True))
        yield (
            f"{probed_ms - plain_ms:.1f} ms added to a Python's start: {probed_ms:.1f} ms, and "
            f"plain {plain_ms:.1f} ms (medians of {STARTS})"
        )
