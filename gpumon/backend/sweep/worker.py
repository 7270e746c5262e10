"""The backend's handle on one worker process."""

import asyncio
import contextlib
import os
import re
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpumon.backend.policy import Ending, Usage
from gpumon.backend.recorder import Freed
from gpumon.backend.sampling.allocators import ChosenGpu, reserved_bytes
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.streams import LineSocket, PipeReader
from gpumon.backend.sweep import rules
from gpumon.backend.sweep.card import Card, Tenant
from gpumon.backend.sweep.messages import Compare, FromWorker, Measure, decode_from_worker
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.schedule import Assignment
from gpumon.backend.sweep.spawner import Spawned
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Role
from gpumon.sensors import memory
from gpumon.worker import LAST_STACK_SIGNAL

_STACK_PATIENCE_S = 1.0
_TASKS_IN_A_FINAL = 12
_RESTING_PERCENT = 5


class Worker:
    def __init__(
        self,
        spawned: Spawned,
        number: int | None,
        card: Card | None,
        monitor: PoolMonitor,
        gpus: GpuWatch,
        on_message: Callable[["Worker", FromWorker | None], None],
        on_output: Callable[[], None],
    ) -> None:
        assert spawned.process.pid
        self._process, self._monitor, self._gpus = spawned.process, monitor, gpus
        self.pid = spawned.process.pid
        role: Role = "worker" if number else "spare"
        self.source = monitor.announce(self.pid, role, role)
        self.number = number
        """Its number in the pool, which its successor takes over. A spare has none."""
        self.card = card
        self.is_loaded = False
        """Whether it has come as far as it can with no context on its GPU."""
        self.ready = False
        self.tasks = 0
        self.has_raised = False
        self.allocators: dict[int, dict[str, int | None]] = {}
        self.started_s = time.monotonic()
        self.began_s = 0.0
        """When its task, or its loading, began, on the run's clock."""
        self.timed_s = 0.0
        """The same, for when it last asked to have its device to itself."""
        self.outside_left_bytes: int | None = None
        """What it left on its GPU, outside PyTorch's allocator, between its last two rests."""
        self.rest_bytes: int | None = None
        """What it and its children held when it last had no task."""
        self.warm_bytes: int | None = None
        """The same, after its first task."""
        self.grown_bytes = 0
        """The most above that which the task in hand has been seen to take."""
        self.fresh_file_bytes = 0
        self.job: Assignment | None = None
        self.trace_folder: str | None = None
        """Set while its candidates are to run under a tracer."""
        self.finalist: int | None = None
        """Whose code is running, during a comparison."""
        self.retire: Ending | None = None
        """Why it is to end when its task does."""
        self.ending: Ending | None = None
        """Why it is being ended now."""
        self.ending_since_s = 0.0
        self.killed_at_s: float | None = None
        self.freed: Freed | None = None
        """What it and its children held when its end was decided."""
        self.is_replaced = True
        self.link = LineSocket(
            spawned.pipe, lambda line: on_message(self, decode_from_worker(line))
        )
        self.stdout = PipeReader(spawned.stdout, on_output, secrets=monitor.secrets)
        self.stderr = PipeReader(spawned.stderr, on_output, secrets=monitor.secrets)
        self.stacks = PipeReader(
            spawned.stacks, on_output, keep_start=True, secrets=monitor.secrets
        )
        self._oom_kills = memory.host().oom_kills() or 0
        self._fallback: asyncio.TimerHandle | None = None
        self._busy_before_s = 0.0
        self._busy_since_s: float | None = time.monotonic()

    @property
    def label(self) -> str:
        return f"Worker {self.number}" if self.number else "The spare worker"

    @property
    def gpu(self) -> ChosenGpu | None:
        return self.card.gpu if self.card else None

    @property
    def tenant(self) -> Tenant | None:
        return self.card.tenants.get(self.pid) if self.card else None

    @property
    def is_traced(self) -> bool:
        return bool(self.trace_folder and self.job and isinstance(self.job.task, Measure))

    @property
    def is_opening(self) -> bool:
        return not self.ready and (self.card is None or self.tenant is not None)

    def gpu_at(self, ordinal: int) -> ChosenGpu | None:
        return self.gpu

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def oom_killer_struck(self) -> bool:
        return (memory.host().oom_kills() or 0) > self._oom_kills

    @property
    def busy_s(self) -> float:
        """Time on the task in hand, or on starting. Waiting for a turn does not count."""
        since_s = self._busy_since_s
        return self._busy_before_s + (0 if since_s is None else time.monotonic() - since_s)

    @property
    def task_s(self) -> float:
        """The same, but timing all the finalists in turns counts as that many tasks."""
        in_turns = self.job and isinstance(self.job.task, Compare) and self.finalist is None
        return self.busy_s / (_TASKS_IN_A_FINAL if in_turns else 1)

    @property
    def held_bytes(self) -> int:
        """With its children, as last read."""
        return self._monitor.held_bytes(self._monitor.tree.branch(self.pid))

    @property
    def is_resting(self) -> bool:
        """It and its children, when they were last sampled."""
        shares = [each.cpu_percent for each in self._monitor.tree.branch(self.pid)]
        return None not in shares and sum(filter(None, shares)) < _RESTING_PERCENT

    @property
    def driver_bytes(self) -> int | None:
        return self._gpus.held_by([each.pid for each in self._monitor.tree.branch(self.pid)])

    @property
    def gpu_bytes(self) -> int | None:
        """The driver's figure for it and its children, or else what PyTorch reserves."""
        return self.driver_bytes or reserved_bytes(self)

    def usage(self, limits: Limits) -> Usage:
        """Only what a cap needs is read."""
        if not limits.max_rss_bytes and not limits.max_gpu_memory:
            return Usage()
        # The largest process, not the sum: a forked child reports its parent's pages too.
        branch = self._monitor.read_branch(self.pid)
        rss_bytes = max((member.rss_bytes or 0 for member in branch), default=None)
        gpu = self._gpus.identify(self.gpu) or self.gpu
        sizes = [each.total_bytes for each in ([gpu] if gpu else self._gpus.gpus)]
        return Usage(rss_bytes, self.gpu_bytes, min(filter(None, sizes), default=None))

    def reason_to_kill(self, limits: Limits) -> Ending | None:
        if self.job and isinstance(self.job.task, Measure | Compare):
            return rules.reason_to_kill(limits, self.task_s, self.usage(limits))
        if self.job or not self.ready:
            return rules.reason_to_kill_loading(limits, self.busy_s)
        return None

    def stop_clock(self) -> None:
        self._busy_before_s, self._busy_since_s = self.busy_s, None

    def start_clock(self) -> None:
        self._busy_since_s = time.monotonic()

    def note_rest(self) -> None:
        self.rest_bytes = self._monitor.held_bytes(self._monitor.read_branch(self.pid))

    def note_held(self) -> None:
        if self.job and self.rest_bytes:
            self.grown_bytes = max(self.grown_bytes, self.held_bytes - self.rest_bytes)

    def extend_deadlines(self, seconds: float) -> None:
        """The whole job stood still for this long. Its clock may have been stopped since."""
        self._busy_before_s -= min(seconds, self.busy_s)
        self.ending_since_s += seconds

    def begin(self, job: Assignment) -> None:
        self.job, self.outside_left_bytes = job, None
        self.turn_to(None)
        self.link.send(
            replace(job.task, trace_folder=self.trace_folder) if self.is_traced else job.task
        )

    def turn_to(self, finalist: int | None) -> None:
        """What went before is no evidence about what comes next."""
        self.finalist, self.grown_bytes = finalist, 0
        self.stderr.forget()
        self.stacks.forget()
        self._oom_kills = memory.host().oom_kills() or 0
        self._busy_before_s = 0.0
        self.start_clock()

    def kill(self, with_stack: bool = False) -> None:
        if self.killed_at_s is not None:
            return
        self.killed_at_s = time.monotonic()
        if self.exit_code is not None:
            return
        # Still our unreaped child, so neither its PID nor its group can be another process's.
        if with_stack:
            os.kill(self.pid, LAST_STACK_SIGNAL)
            self._fallback = asyncio.get_running_loop().call_later(_STACK_PATIENCE_S, self._sigkill)
        else:
            self._sigkill()

    def _sigkill(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(OSError):  # it has no group until it has started
                os.killpg(self.pid, signal.SIGKILL)
            os.kill(self.pid, signal.SIGKILL)

    def read_to_end(self) -> None:
        """A result that was sent just before the end still counts."""
        for stream in (self.link, self.stdout, self.stderr, self.stacks):
            stream.drain()
            stream.close()

    def close(self) -> None:
        if self._fallback:
            self._fallback.cancel()
        with contextlib.suppress(ValueError):  # raised for a process that would not die
            self._process.close()

    def describe_end(self, ending: Ending) -> str:
        """How it ended, with its last line on stderr if it ended by itself."""
        said = self.stderr.tail().rpartition("\n")[2][:300] if ending.cause == "crash" else ""
        return f"{ending.reason}: {said}" if said else ending.reason

    def place_in(self, path: str | None) -> str | None:
        """``file:line``, if its last stack went through this file."""
        match = re.search(rf'File "{re.escape(path or "")}", line (\d+)', self.stack() or "")
        return f"{path}:{match[1]}" if match else None

    def stack(self) -> str | None:
        """Its Python stack at the end, without gpumon's own frames."""
        lines = self.stacks.tail().partition("\nExtension modules:")[0].splitlines()
        own = ("/gpumon/worker/", "/multiprocessing/", 'File "<string>"')
        kept = [line for line in lines if not any(part in line for part in own)]
        threads = [each for each in "\n".join(kept).split("\n\n") if not _is_bare_thread(each)]
        return "\n\n".join(threads).strip() if any("File " in line for line in kept) else None


def _is_bare_thread(text: str) -> bool:
    return text.strip().startswith("Thread ") and "File " not in text
