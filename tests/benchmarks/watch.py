"""What `gpumon watch` costs, beside nvitop in a terminal of the same size at the same time."""

import contextlib
import sys
import time

import reference
from played import play
from sampling import GPUS, cpu_s, running
from support import GPUMON, build_drivers
from terminal import Terminal

from gpumon.protocol.commands import Stop
from gpumon.sources.folder import FolderSource

SETTLE_S, MEASURE_S = 10, 45


def shares(terminals):
    """Of a core, and the bytes a second that each sends to its terminal."""

    def after(seconds):
        until_s = time.monotonic() + seconds
        while time.monotonic() < until_s:
            for terminal in terminals:
                terminal.read()
        return [(cpu_s(each.process.pid), len(each.received)) for each in terminals]

    before, late = after(SETTLE_S), after(MEASURE_S)
    assert all(each.process.poll() is None for each in terminals)
    pairs = zip(before, late, strict=True)
    return [((b[0] - a[0]) / MEASURE_S, (b[1] - a[1]) / MEASURE_S) for a, b in pairs]


def measure(folder, workers, size, standin):
    """A real backend plays the reference run, and nvitop has as many processes on its GPUs."""
    share = 3600 / reference.WEEK_S * workers / 64
    sizes = 3600, round(reference.TRIALS * share), round(reference.RECYCLED * share)
    backend, played = play(folder / "run", *sizes, per_s=0, workers=workers)
    (folder / "go").touch()
    with contextlib.ExitStack() as stack:
        stack.callback(backend.wait)
        stack.callback(FolderSource(played).send, Stop())
        pids = [stack.enter_context(running(["sleep", "600"])).pid for _ in range(workers)]
        lines = [f"gpu {n} total=80G used=40G" for n in range(GPUS)]
        lines += [f"proc {n % GPUS} pid={pid} mem=1G" for n, pid in enumerate(pids)]
        (folder / "gpus").write_text("\n".join(lines) + "\n")
        variables = {"LD_LIBRARY_PATH": str(standin), "STANDIN_GPUS": str(folder / "gpus")}
        ours = stack.enter_context(Terminal([*GPUMON, "watch", played.path], *size))
        theirs = stack.enter_context(Terminal([sys.executable, "-m", "nvitop"], *size, **variables))
        ours.until("GPU 7")
        theirs.until(lambda: b"80.00GiB" in theirs.received)
        (own, sent), (peer, _) = shares([ours, theirs])
    return (
        f"{workers} workers at {size[0]}x{size[1]}: {own:.2%} of a core, {own / peer:.2f} of "
        f"nvitop ({peer:.2%}); {sent / 1000:.1f} kB/s to the terminal"
    )


def run(folder):
    standin = build_drivers(folder)
    yield measure(folder / "small", 8, (80, 24), standin)
    yield measure(folder / "large", 64, (200, 60), standin)
