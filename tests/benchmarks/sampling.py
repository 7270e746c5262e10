"""What recording costs, beside psrecord and nvitop watching the same tree at the same time."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
from support import GPUMON, Run, build_drivers, grid_spec, reached, wait_for

PROCESSES = 64
STRANGERS = 1000
GPUS = 8
SETTLE_S, MEASURE_S = 15, 60
CHILD = "import time\nkept = b'x' * (8 << 20)\nwhile True: time.sleep(0.5); kept = kept[::-1]"
NVITOP = """
import sys, time, nvitop
root = nvitop.HostProcess(int(sys.argv[1]))  # the collector holds it only weakly
collector = nvitop.ResourceMetricCollector(root_pids={root.pid}, interval=1)
with collector(tag="run"):
    while True:
        time.sleep(10)
        assert any("gpu_memory" in name for name in collector.collect())
"""


def cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the kernel's clock of that process's CPU time


@contextlib.contextmanager
def running(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
            assert process.poll() is None, f"{command} ended early"
        finally:
            process.terminate()


def measure(folder, peer, describe_gpus=None):
    """Milliseconds of CPU a second: the recording processes, the command's viewer, the peer."""
    folder.mkdir()
    own = 5 if describe_gpus else 4  # backend, janitor, resource tracker, worker, sampler
    setup = f"""
    for _ in range({PROCESSES - own}):
        KEPT.append(subprocess.Popen([sys.executable, "-Sc", {CHILD!r}]))
    (HERE / "started.reached").write_text(str(os.getpid()))
    signal.pause()
    """
    command = [*GPUMON, "tune", grid_spec(folder, 1, setup), "--out", folder / "run", "--workers=1"]
    with running(command) as viewer:
        worker = psutil.Process(reached(folder, "started"))
        run = Run(folder / "run")
        backend = run.backend
        if describe_gpus:
            describe_gpus([child.pid for child in worker.children()])
        with running(peer(backend.pid, folder)) as other:
            time.sleep(SETTLE_S)
            helpers = [each.pid for each in backend.children() if each.pid != worker.pid]
            groups = ([backend.pid, *helpers], [viewer.pid], [other.pid])
            before = [sum(map(cpu_s, pids)) for pids in groups]
            time.sleep(MEASURE_S)
            after = [sum(map(cpu_s, pids)) for pids in groups]
        state = run.state
        assert len(state.processes.alive) == PROCESSES and len(state.gpus.cards) == GPUS * bool(
            describe_gpus
        )
    wait_for(lambda: not run.folder.has_backend())
    return [1000 * (late - early) / MEASURE_S for early, late in zip(before, after, strict=True)]


def psrecord(pid, folder):
    code = "from psrecord.main import main; main()"
    options = ["--include-children", "--interval", "1", "--log", folder / "psrecord.txt"]
    return [sys.executable, "-c", code, str(pid), *options]


def line(case, peer, costs):
    recording, viewer, theirs = costs
    return (
        f"{case}: {recording:.2f} ms/s, {recording / theirs:.2f} of {peer} ({theirs:.1f} ms/s); "
        f"{(recording + viewer) / theirs:.2f} with the command's own viewer"
    )


def run(folder):
    yield line(f"{PROCESSES} processes", "psrecord", measure(folder / "alone", psrecord))
    with contextlib.ExitStack() as stack:
        for _ in range(STRANGERS):
            stack.enter_context(running(["sleep", "600"]))
        costs = measure(folder / "crowded", psrecord)
    yield line(f"with {STRANGERS:,} others", "psrecord", costs)

    def describe_gpus(pids):
        lines = [f"gpu {n} total=80G used=40G" for n in range(GPUS)]
        lines += [f"proc {n % GPUS} pid={pid} mem=1G" for n, pid in enumerate(pids)]
        (folder / "gpus.new").write_text("\n".join(lines) + "\n")
        (folder / "gpus.new").replace(folder / "gpus")

    describe_gpus([])
    before = dict(os.environ)
    os.environ.update(LD_LIBRARY_PATH=str(build_drivers(folder)), STANDIN_GPUS=str(folder / "gpus"))
    try:
        costs = measure(
            folder / "with-gpus",
            lambda pid, _: [sys.executable, "-c", NVITOP, str(pid)],
            describe_gpus,
        )
    finally:
        os.environ.clear()
        os.environ.update(before)
    yield line(f"{GPUS} stand-in GPUs", "nvitop's collector", costs)
