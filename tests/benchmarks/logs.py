"""How fast a job's output is read for its tuners' lines, from the file to its last event."""

import gzip
import random
import shutil
import time
from pathlib import Path

from gpumon.formats.imports import read_log
from gpumon.protocol.events import Step, Trial
from gpumon.sources.opening import open_source

SAMPLES = Path(__file__).parent.parent / "data" / "logs"
SIZE_BYTES = 256_000_000
REPEATS = 3
OTHER_OUTPUT = [
    "INFO trainer.py:{n}] epoch {m} step {n}: loss={x:.4f}, lr={x:.2e}, grad_norm={x:.3f}, "
    "tokens/s={n}, eta=0:{m}:{m}",
    "node07:{n}:{n} [{m}] NCCL INFO Channel {m}/0 : 3[3] -> 4[4] via P2P/CUMEM",
    '  File "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", line {n}, '
    "in _call_impl",
    "/opt/venv/lib/python3.11/site-packages/torch/cuda/amp/grad_scaler.py:{n}: FutureWarning: "
    "this function is deprecated, and will be removed in a future release.",
    "\x1b[32mINFO\x1b[0m Saving checkpoint to /scratch/runs/{n}/step_{n}.safetensors ({x:.1f} GB)",
    " {m}%|█████▌    | {n}/9000 [{m}:{m}<{m}:{m}, {x:.2f}it/s]",
    '{{"step": {n}, "loss": {x:.6f}, "eval": {{"accuracy": {x:.4f}, "f1": {x:.4f}}}}}',
    "DEBUG dataloader: fetched shard {n} of s3://corpus/tokenized/part-{n}.bin in {x:.3f} s",
]


def write_log(path, size_bytes, tuner_share):
    """Every line has a timestamp and a rank. The tuners' lines are the samples', in turn."""
    chance = random.Random(0)
    names = ("inductor-2.13-cpu.log", "triton-forms.log", "tinygrad-steps.log")
    blocks = [(SAMPLES / name).read_text().splitlines() for name in names]
    blocks.append((SAMPLES / "tinygrad-0.14-beam-debug2.log").read_text().splitlines()[:60])
    others = [
        chance.choice(OTHER_OUTPUT).format(
            n=chance.randrange(9000), m=chance.randrange(10, 60), x=chance.random() * 9
        )
        for _ in range(20_000)
    ]
    second = 0
    with path.open("w") as file:
        while file.tell() < size_bytes:
            for block in blocks:
                second += 1
                clock = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_772_000_000 + second))
                lines = chance.choices(others, k=round(len(block) * (1 / tuner_share - 1))) + block
                file.write("".join(f"{clock},120 [rank0]: {line}\n" for line in lines))


def _read(path):
    return sum(isinstance(event, Trial | Step) for event in read_log(path, None).events)


def _open(path):
    state = open_source(str(path)).snapshot()
    return state.done + len(state.steps)


def _timed(what, read, path, size_bytes):
    seconds = []
    for _ in range(REPEATS):
        began_s = time.perf_counter()
        count = read(path)
        seconds.append(time.perf_counter() - began_s)
    return f"{what}: {size_bytes / 1e6 / sorted(seconds)[1]:.0f} MB/s, {count:,} trials and steps"


def run(folder):
    path, packed = folder / "job.log", folder / "job.log.gz"
    write_log(path, SIZE_BYTES, 0.01)
    size_bytes = path.stat().st_size
    yield _timed(f"{size_bytes / 1e6:.0f} MB, 1% tuners' lines, read", _read, path, size_bytes)
    yield _timed("the same, read, stored and opened", _open, path, size_bytes)
    with path.open("rb") as plain, gzip.open(packed, "wb", 6) as file:
        shutil.copyfileobj(plain, file)
    yield _timed("the same, gzipped, read", _read, packed, size_bytes)
    for share in (0.01, 0.1):
        write_log(path, SIZE_BYTES // 10, share)
        what = f"a tenth of the size, {share:.0%} tuners' lines, read"
        yield _timed(what, _read, path, path.stat().st_size)
