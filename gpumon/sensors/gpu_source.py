"""One vendor's GPUs, as seen through a sampler process that is replaced when it hangs or dies.

Nothing here waits, so an event loop or a window's timer can drive it.
"""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import msgspec

from gpumon.lines import LineSplitter
from gpumon.protocol.events import decode
from gpumon.protocol.records import Gpu
from gpumon.sensors import visible
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.readings import GpuReading, GpuReadings
from gpumon.sensors.starvation import OwnTime

_DEADLINE_S = 5.0
_START_DEADLINE_S = 60.0  # initialising many GPUs can take far longer than reading them
_FIRST_PAUSE_S = 1.0
_MAX_PAUSE_S = 15.0
_FIRST_REOPEN_S = 10.0
_MAX_REOPEN_S = 300.0
_MAX_UNKILLABLE = 2
_decoder = msgspec.json.Decoder(GpuReadings)

Sampler = subprocess.Popen[bytes]


class GpuSource:
    """``on_sampler`` is told of each process as it starts (True) and before it is ended.

    ``attempt`` is given what starts a process, and may put that off by not calling it.
    """

    def __init__(
        self,
        vendor: str,
        on_sampler: Callable[[Sampler, bool], None] = lambda *_: None,
        environment: Mapping[str, str] = os.environ,
        attempt: Callable[[Callable[[], None]], object] = lambda start: start(),
    ) -> None:
        self.vendor, self._name = vendor, VENDORS[vendor]
        self.gpus: dict[str, Gpu] = {}
        """Every GPU that has ever answered."""
        self.latest: GpuReadings | None = None
        self.is_absent = False
        """There is no such driver, so nothing more is ever asked."""
        self._on_sampler, self._environment = on_sampler, environment
        self._attempt = attempt
        self._sampler: Sampler | None = None
        self._killed: list[Sampler] = []
        self._lines = LineSplitter()
        self._is_starting = False
        self._waited: OwnTime | None = None
        """Since the request that has not been answered yet."""
        self._start_at_s = 0.0
        self._pause_s = _FIRST_PAUSE_S
        self._reopen_at_s: float | None = None
        self._reopen_after_s = _FIRST_REOPEN_S

    def ask(self) -> GpuReadings | None:
        """Request a reading. Returns a gap if the last request is overdue."""
        now_s = time.monotonic()
        if waited := self._waited:
            return self.receive() or self._mind_deadline(waited.check())
        if self._reopen_at_s is not None and now_s > self._reopen_at_s:
            self._reopen_at_s = None  # a GPU that has been reset comes back only to a new process
            self._reopen_after_s = min(2 * self._reopen_after_s, _MAX_REOPEN_S)
            self.close()
        if self._sampler is None:
            self._killed = [each for each in self._killed if each.poll() is None]
            if self.is_absent or now_s < self._start_at_s or len(self._killed) >= _MAX_UNKILLABLE:
                return None
            try:
                self._attempt(self._start)
            except OSError as error:
                return self._give_up(f"The {self._name} sampler cannot start: {error}")
        if self._sampler is None or self._sampler.stdin is None:
            return None
        with contextlib.suppress(OSError):  # its death shows as the end of its output
            self._sampler.stdin.write(b"\n")
        self._waited = OwnTime(self._sampler.pid)
        return None

    def receive(self) -> GpuReadings | None:
        """The answer, if it has come. It has a reading, perhaps empty, for each GPU not pending."""
        if self._sampler is None or self._sampler.stdout is None:
            return None
        try:
            data = os.read(self._sampler.stdout.fileno(), 1 << 16)
        except BlockingIOError:
            return None
        if not data:
            return self._give_up(f"The {self._name} sampler crashed")
        answers = [decode(_decoder, line) for line in self._lines.feed(data)]
        if not answers:
            return None
        self._waited, self._is_starting = None, False
        return self._accept(answers[-1] or GpuReadings(problem="The GPU sampler is garbled"))

    def extend_deadline(self, seconds: float) -> None:
        if self._waited:
            self._waited.seconds = max(0.0, self._waited.check() - seconds)

    def wait(self, timeout_s: float) -> None:
        """Block until there is something to receive."""
        if self._sampler and self._sampler.stdout:
            poller = select.poll()
            poller.register(self._sampler.stdout, select.POLLIN)
            poller.poll(timeout_s * 1000)

    def close(self) -> None:
        sampler, self._sampler, self._waited = self._sampler, None, None
        if sampler and sampler.stdin and sampler.stdout:
            self._on_sampler(sampler, False)
            sampler.kill()
            sampler.stdin.close()
            sampler.stdout.close()
            try:
                sampler.wait(0.05)
            except subprocess.TimeoutExpired:  # a call into a driver can outlast SIGKILL
                self._killed.append(sampler)

    def _start(self) -> None:
        self._sampler = subprocess.Popen(
            [sys.executable, "-m", "gpumon.sensors.gpu_sampler", self.vendor, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",  # `-m` imports from here
            bufsize=0,
        )
        assert self._sampler.stdout
        os.set_blocking(self._sampler.stdout.fileno(), False)
        self._lines, self._is_starting = LineSplitter(), True
        self._on_sampler(self._sampler, True)

    def _mind_deadline(self, waited_s: float) -> GpuReadings | None:
        problem = f"{self._name}'s driver does not answer"
        if waited_s > (_START_DEADLINE_S if self._is_starting else _DEADLINE_S):
            return self._give_up(problem)
        if waited_s > _DEADLINE_S and (self.latest is None or not self.latest.problems):
            return self._gap(problem)
        return None

    def _accept(self, answer: GpuReadings) -> GpuReadings:
        if not answer.readings and not answer.pending:
            if answer.problem or self.gpus:
                problem = answer.problem or f"{self._name}'s driver is gone"
                return self._give_up(problem, answer.remedy)
            self.close()
            self.is_absent, self.latest = True, answer
            return answer
        self._pause_s = _FIRST_PAUSE_S
        answered = {each.gpu.uuid: each for each in answer.readings}
        self._learn([each.gpu for each in answer.readings])
        readings = [
            msgspec.structs.replace(answered[uuid], gpu=gpu)
            if uuid in answered
            else GpuReading(gpu, problem=f"{self._name} GPU {gpu.index} is gone")
            for uuid, gpu in self.gpus.items()
            if uuid in answered or not answer.pending
        ]
        self.latest = msgspec.structs.replace(answer, readings=readings)
        if not self.latest.problems and not answer.pending:
            self._reopen_at_s, self._reopen_after_s = None, _FIRST_REOPEN_S
        elif self._reopen_at_s is None and self.latest.problems:
            self._reopen_at_s = time.monotonic() + self._reopen_after_s
        return self.latest

    def _learn(self, gpus: list[Gpu]) -> None:
        """A GPU keeps the number and the size that it was first seen with."""
        news = {}
        for gpu in gpus:
            known = self.gpus.get(gpu.uuid)
            if known is None or (known.total_bytes is None and gpu.total_bytes):
                news[gpu.uuid] = gpu
        if news:
            every = sorted(
                {**self.gpus, **news}.values(),
                key=lambda gpu: (gpu.index, -1 if gpu.slot is None else gpu.slot),
            )
            self.gpus = {gpu.uuid: gpu for gpu in visible.marked(every, self._environment)}

    def _give_up(self, problem: str, remedy: str | None = None) -> GpuReadings:
        self.close()
        self._start_at_s = time.monotonic() + self._pause_s
        self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)
        return self._gap(problem, remedy)

    def _gap(self, problem: str, remedy: str | None = None) -> GpuReadings:
        readings = [GpuReading(gpu) for gpu in self.gpus.values()]
        self.latest = GpuReadings(readings, problem=problem, remedy=remedy)
        return self.latest
