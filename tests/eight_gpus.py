"""A made-up sweep of 50 kernels and shapes on eight GPUs, each of which has its own story.

GPU 2 has another program, GPU 3's driver lists no processes, GPU 5 leaks, GPU 6 is throttled for a
while, and GPU 7 gives no power. Workers N and N + 8 share a GPU, and worker 9 leaves halfway.
"""

from support import GIB

from gpumon.protocol import events as p
from gpumon.protocol import metrics as m
from gpumon.protocol.records import Candidate, Gpu, Outcome, Request

SECONDS = 100
REQUEST = Request("eight", "python", "/")
UUIDS = [f"GPU-{n}" for n in range(8)]
SHAPES = [(f"kernel{k}", {"n": n}) for k in range(5) for n in (1, *range(10, 19))]


def best_ms(index):
    return 0.01 * 1.2**index


def _sample(second):
    held = {(w, UUIDS[w % 8]): (4 + (w == 5) * second // 2) * GIB for w in range(16)}
    if second >= SECONDS // 2:
        del held[8, UUIDS[0]]
    job = {uuid: sum(size for (_, on), size in held.items() if on == uuid) for uuid in UUIDS}
    return {
        m.GPU_USED: job | {"GPU-2": job["GPU-2"] + 20 * GIB},
        m.GPU_JOB: job | {"GPU-3": None},
        m.GPU_BUSY: dict.fromkeys(UUIDS, 90),
        m.GPU_TEMPERATURE: dict.fromkeys(UUIDS, 60),
        m.GPU_POWER: dict.fromkeys(UUIDS, 400) | {"GPU-7": None},
        m.GPU_THROTTLE: dict.fromkeys(UUIDS, 0) | {"GPU-6": m.HEAT * (40 <= second < 60)},
        m.GPU_HELD: {f"p{w}@{on}": size for (w, on), size in held.items() if on != "GPU-3"},
    }


def events():
    """Each shape takes three times its best, and later its best."""
    yield p.GpusFound(
        0, [Gpu(u, n, "Big", 80 * GIB, power_limit_w=700) for n, u in enumerate(UUIDS)]
    )
    for w in range(16):
        yield p.ProcessStarted(0, f"p{w}", 100 + w, "worker", "worker")
        yield p.WorkerChanged(0, f"p{w}", "ready", w + 1, UUIDS[w % 8])
    yield p.Sample(0, {m.ALLOCATED: {"p3@GPU-3": GIB}, m.RESERVED: {"p3@GPU-3": 3 * GIB}})
    for second in range(SECONDS):
        rss = {f"p{w}": GIB for w in range(16)}
        yield p.Sample(second, {m.RSS: rss, m.PSS: {m.JOB: 6 * GIB}})
        yield p.Sample(second, _sample(second))
        index = second % len(SHAPES)
        outcome = Outcome("ok", best_ms(index) * (3 if second < len(SHAPES) else 1), 0, 100)
        yield p.Trial(second, Candidate(second, *SHAPES[index], {}), outcome, "measured", "p0", 100)
        yield p.Notice(second, "restart", "Restarted.", "max RSS", 1 + second % 2, GIB)
        if second == 30:
            yield p.Notice(second, "crash", "Worker 3 crashed.", "crashed", 3)
    yield p.Found(
        SECONDS, "leak", "GPU 5", evidence={"gpu": "GPU-5"}, bytes_per_s=GIB / 2, level="alarm"
    )
