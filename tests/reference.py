"""The reference run: a week at 1 Hz of 8 GPUs and 64 workers, with a million trials.

Its numbers are drawn, not measured, but they go through the real writer.
"""

import itertools
import os
import random
import time
from pathlib import Path

import numpy as np

from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Footprint, Gpu, Outcome, Request, Resources
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.runlog.segments import SEGMENT_BYTES
from gpumon.runlog.writing import write_run

MIB, GIB, PAGE = 1 << 20, 1 << 30, 4096
WEEK_S, TRIALS, RECYCLED = 7 * 86400, 1_000_000, 20_000
SPIKE_BYTES = 40 * GIB
KERNELS = ("matmul", "attention", "layernorm", "softmax")
SHAPES = [{"M": m, "N": n} for m in (512, 1024, 4096) for n in (1024, 8192)]
SPACE = {
    "BLOCK_M": (16, 32, 64, 128, 256),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "BLOCK_K": (16, 32, 64, 128),
    "GROUP_M": (1, 2, 4, 8, 16, 32, 64),
    "SPLIT_K": (1, 2, 4),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (1, 2, 3, 4, 5),
}
REQUEST = Request("reference", "python", "/", limits=Limits(workers=64, timeout_s=300))


def spike_at(seconds):
    """The one sample in which worker 7 holds ``SPIKE_BYTES``."""
    return seconds * 5 // 8


def _trial(draw, number, kernel, shape, config):
    candidate = Candidate(number, kernel, shape, config)
    if draw.random() < 0.02:
        needed = config["BLOCK_M"] * config["BLOCK_K"] * config["num_stages"] * 8
        error = f"OutOfResources: shared memory, Required: {needed}, Hardware limit: 232448"
        return candidate, Outcome("out_of_resources", error=error)
    slowness = 1 + abs(config["BLOCK_M"] - 128) / 64 + abs(config["num_warps"] - 4) / 3
    time_ms = shape["M"] * shape["N"] / 4e7 * slowness * draw.lognormvariate(0, 0.3)
    left = draw.randrange(0, 1500) * PAGE
    return candidate, Outcome(
        "ok",
        time_ms,
        time_ms * draw.random() / 40,
        draw.randrange(20, 400),
        checked=True,
        compile_ms=draw.lognormvariate(7, 0.5),
        flops=2.0 * shape["M"] * shape["N"] * 1024,
        resources=Resources(draw.randrange(32, 255), 0, config["BLOCK_M"] * config["BLOCK_K"] * 4),
        footprint=Footprint(left, left + draw.randrange(9000) * PAGE, 0, shape["M"] << 14, True),
    )


def events(
    seconds, trials, recycled=0, workers=64, gpus=8, seed=0, host="node", ends=True, every_s=1
):
    """With 64 workers and 8 GPUs, each second has 100 readings.

    A worker's RSS climbs until it is recycled, and in half of the samples it also moves by some
    MiB. A GPU's load, power and temperature are drawn afresh for every sample.
    """
    draw, noise = random.Random(seed), np.random.default_rng(seed)
    uuids = [f"GPU-{seed:08x}-0000-0000-0000-{n:012x}" for n in range(gpus)]
    configs = [dict(zip(SPACE, each, strict=True)) for each in itertools.product(*SPACE.values())]
    draw.shuffle(configs)
    groups = list(itertools.product(KERNELS, SHAPES))
    serials, sources = itertools.count(1), [""] * workers
    rss, used = np.zeros(workers, np.int64), np.full(gpus, 6000, np.int64)

    def seat(index, time_s):
        sources[index] = source = f"p{next(serials)}"
        rss[index] = draw.randrange(700, 760) * MIB // PAGE
        yield p.ProcessStarted(time_s, source, 1000 + int(source[1:]), "worker", "worker")
        yield p.WorkerChanged(time_s, source, "ready", index + 1, uuids[index % gpus])

    def sample(second):
        now_s = round(second + draw.random() / 500, 4)
        rss[:] += (noise.normal(60, 700, workers) * (noise.random(workers) < 0.5)).astype(np.int64)
        used[:] += noise.integers(-40, 41, gpus) * (noise.random(gpus) < 0.3)
        np.clip(used, 1000, 30000, out=used)
        sizes = (rss * PAGE).tolist()
        if second == spike_at(seconds):
            sizes[6 % workers] = SPIKE_BYTES
        total = sum(sizes) - workers * 200 * MIB + draw.randrange(4096) * 1024
        yield p.Sample(
            now_s,
            {
                metrics.RSS: dict(zip(sources, sizes, strict=True)),
                metrics.PSS: {metrics.JOB: total},
                metrics.AVAILABLE: {metrics.HOST: 500 * GIB - total - draw.randrange(9999) * 1024},
                metrics.LIMIT: {metrics.HOST: 512 * GIB},
                metrics.SWAP: {metrics.HOST: 0},
            },
        )
        figures = {
            metrics.GPU_USED: used * 2 * MIB,
            metrics.GPU_BUSY: noise.integers(60, 101, gpus),
            metrics.GPU_POWER: noise.normal(420, 40, gpus).round(1),
            metrics.GPU_TEMPERATURE: noise.integers(64, 68, gpus),
        }
        now_s = round(now_s + 0.003 + draw.random() / 500, 4)
        yield p.Sample(
            now_s, {m: dict(zip(uuids, v.tolist(), strict=True)) for m, v in figures.items()}
        )
        return sizes

    yield p.Began(0, time.time() - seconds, 999, host, 512 * GIB)
    yield p.GpusFound(0, [Gpu(uuid, n, "Test GPU", 80 * GIB) for n, uuid in enumerate(uuids)])
    yield p.Planned(
        0, "reference", "reference", "cuda", "Test GPU", "measured", [*KERNELS], trials, True, {}
    )
    for index in range(workers):
        yield from seat(index, 0)
    done = retired = 0
    for second in range(seconds):
        if second % every_s == 0:
            sizes = yield from sample(second)
        due = (second + 1) * trials // seconds - done
        for nth in range(due):
            index, (kernel, shape) = done % workers, groups[done % len(groups)]
            config = configs[done // len(groups) % len(configs)]
            candidate, outcome = _trial(draw, done, kernel, shape, config)
            source, at_s = sources[index], round(second + 0.1 + 0.8 * nth / due, 6)
            yield p.TrialStarted(at_s, candidate, source, sizes[index])
            where = (source, 1000 + int(source[1:]), index + 1, uuids[index % gpus], sizes[index])
            yield p.Trial(round(at_s + 0.7 / due, 6), candidate, outcome, "measured", *where)
            done += 1
        while retired < (second + 1) * recycled // seconds:
            index, retired, at_s = retired % workers, retired + 1, second + 0.95
            message = f"Worker {index + 1} retired after 50 candidates."
            yield p.Notice(at_s, "retire", message, "task limit", index + 1, sizes[index])
            yield p.ProcessEnded(at_s, sources[index])
            yield from seat(index, at_s)
    if ends:
        yield p.StateChanged(seconds, "finished")


def store(path, run_events, segment_bytes=SEGMENT_BYTES, request=REQUEST):
    folder = RunFolder.create(
        Path(path), Meta(FORMAT, Path(path).name, time.time(), "test", request)
    )
    write_run(folder, run_events, segment_bytes)
    return RunFolder.open(folder.path)


def cached(name, make_events, scratch):
    """A week takes minutes to write, so $GPUMON_BENCHMARK_CACHE may name a folder to keep it in."""
    path = Path(os.environ.get("GPUMON_BENCHMARK_CACHE") or scratch) / name
    return RunFolder.open(path) if (path / "status.json").exists() else store(path, make_events())


def week(scratch, share=1.0):
    sizes = [round(each * share) for each in (WEEK_S, TRIALS, RECYCLED)]
    return cached(f"week-{share:g}", lambda: events(*sizes), scratch)
