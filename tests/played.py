"""A real backend whose subject plays the reference run's events, at any pace."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import reference

from gpumon.backend import run, sealer
from gpumon.backend.heartbeat_thread import HeartbeatThread
from gpumon.protocol.commands import Reply, Stop
from gpumon.protocol.events import Began
from gpumon.runlog.folder import RunFolder

_SLICE_S = 0.01


class Player:
    """``per_s`` events a second, or in real time if that is 0. It starts once ``go`` exists."""

    def __init__(self, context, events, per_s):
        self._context, self._events, self._per_s = context, events, per_s
        self.monitor, self.gpus = mock.Mock(), mock.Mock()
        # A mock would keep its calls.
        self.monitor.sample_host = self.monitor.last_total_bytes = self.gpus.sample = lambda *_: (
            None
        )
        self.gpus.holders_of = lambda _: {}
        self.monitor.makeups.shares_of = lambda *_: {}
        self.monitor.findings, self.monitor.total.droppable_bytes = list, int
        self.stacks = mock.Mock(stacks_of=lambda *_: None)
        self._time_s, self._noted_s = 0.0, -1e9
        context.recorder.now = lambda: self._time_s

    def begin(self):
        self._task = asyncio.ensure_future(self._play())

    async def _play(self):
        beside = self._context.folder.path.parent
        while not (beside / "go").exists():
            await asyncio.sleep(0.01)
        began = breathed = time.monotonic()
        with (beside / "backend.csv").open("w") as sizes:
            sizes.write("time_s,backend (B)\n")
            for count, event in enumerate(self._events):
                due = began + (count / self._per_s if self._per_s else event.time_s)
                if due - (now := time.monotonic()) > _SLICE_S or now - breathed > _SLICE_S:
                    await asyncio.sleep(max(0, due - now))
                    breathed = time.monotonic()
                self._time_s = event.time_s
                self._context.recorder.record(event)
                if event.time_s - self._noted_s >= 300:
                    self._noted_s = event.time_s
                    print(
                        event.time_s,
                        psutil.Process().memory_info().rss,
                        sep=",",
                        file=sizes,
                        flush=True,
                    )
        (beside / "rate").write_text(str(count / (time.monotonic() - began)))
        self._context.end("finished", None)

    def handle_command(self, command):
        if isinstance(command, Stop):
            self._context.end("stopped", None)
        return Reply(True, "Done.")

    def step(self):
        return 1.0

    def _nothing(self, *_):
        return None

    recall = poll = reap = busy_s = printed_bytes = extend_deadlines = _nothing

    async def close(self):
        self._task.cancel()


def play(path, seconds, trials, recycled, per_s, segment_bytes=0, workers=64, every_s=1):
    """Starts the backend, and returns its process and its folder."""
    folder = reference.store(path, [])
    arguments = [folder.path, seconds, trials, recycled, per_s, segment_bytes, workers, every_s]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(
        [sys.executable, __file__, *map(str, arguments)], env=environment, start_new_session=True
    )
    while not folder.status().socket:
        assert process.poll() is None
        time.sleep(0.02)
    return process, folder


async def _serve(folder, seconds, trials, recycled, per_s, segment_bytes, workers, every_s):
    folder.lock()
    heartbeat = HeartbeatThread(folder)
    if segment_bytes:
        run.SEGMENT_BYTES, sealer._LAST_WAIT_S = segment_bytes, 200
    events = reference.events(seconds, trials, recycled, workers, ends=False, every_s=every_s)
    events = itertools.filterfalse(lambda each: isinstance(each, Began), events)
    if 0 < per_s < 10**6:
        events = list(events)  # drawing them must not be what holds the pace back
    parent, _ = socket.socketpair()
    backend = run.Run(folder, None, heartbeat, lambda context: Player(context, events, per_s))
    await backend.serve(parent.detach())
    heartbeat.end()
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(RunFolder.open(Path(sys.argv[1])), *map(int, sys.argv[2:])))
