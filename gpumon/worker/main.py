"""A worker's life: load the spec, then do what the backend asks until it is killed."""

import base64
import contextlib
import functools
import io
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpumon import prctl
from gpumon.errors import InputError
from gpumon.worker.bench import Bench
from gpumon.worker.channel import Channel, Json
from gpumon.worker.failures import describe, record_stack_at_death
from gpumon.worker.finals import Contender, Final
from gpumon.worker.memory import MemoryWatch
from gpumon.worker.search import Point, Search
from gpumon.worker.startup import start


def main(pipe: "Connection[Any, Any]", stacks: "Connection[Any, Any]", backend_pid: int) -> None:
    prctl.die_with_parent(backend_pid)
    prctl.adopt_orphans()  # so that a compiler's daemon stays in this worker's tree
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # the kernel's OOM killer is to take this, not the backend
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a death from outside, not the candidate's error
    record_stack_at_death(stacks.fileno())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    channel = Channel(os.dup(pipe.fileno()))
    pipe.close()
    try:
        _serve(channel)
    except InputError as error:
        channel.send("refused", message=str(error), bad_input=True)
    except Exception as error:
        channel.send("refused", message=describe(error), bad_input=False)
    channel.receive()


def _serve(channel: Channel) -> None:
    load = channel.receive()
    os.chdir(load["cwd"])
    name, spec, device = start(
        load["spec"],
        None if load["source"] is None else base64.b64decode(load["source"]),
        load["device"],
        load["target"],
        functools.partial(channel.request, "shared") if load["pinned"] else None,
    )
    search = Search(spec, load["seed"])
    memory = MemoryWatch(lambda each: channel.send("allocators", devices=each), load["interval_s"])
    bench = Bench(device, channel.request, memory.look)
    memory.look()
    channel.send(
        "ready",
        spec=name,
        kernels=[kernel.name for kernel in spec.kernels],
        identity={**spec.identity(), "the search space": search.fingerprint()},
        device=device.kind,
        device_name=device.name(),
        timing=device.timing,
        gpus=device.gpus(),
    )

    def point(candidate: Json) -> Point:
        found = search.point(candidate["id"])
        assert found is not None
        return found

    while True:
        task = channel.receive()
        if task["type"] == "count":
            total, exact = search.count()
            channel.send("counted", total=total, exact=exact)
        elif task["type"] == "list":
            candidates, position = search.batch(task["position"], task["count"])
            channel.send("listed", candidates=candidates, position=position)
        elif task["type"] == "measure":
            memory.begin()
            outcome = bench.measure(point(task["candidate"]), task["best_ms"])
            outcome["footprint"] = memory.end()
            _flush_output()
            channel.send("measured", outcome=outcome, poisoned=bench.poisoned)
        else:
            pairs = zip(task["candidates"], task["first_ms"], strict=True)
            contenders = [Contender(each["id"], point(each), first_ms) for each, first_ms in pairs]
            final = Final(bench, contenders, lambda who: channel.send("running", finalist=who))
            result = final.run(task["apart"])
            memory.look()
            _flush_output()
            channel.send("compared", **result, poisoned=bench.poisoned)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # a candidate may have closed or replaced it
            stream.flush()
