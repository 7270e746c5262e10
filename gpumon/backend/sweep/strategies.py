"""The strategy that a request asks for.

The model runs in a process of its own, so NumPy never holds the loop up or adds to the backend.
"""

import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from gpumon.backend.context import RunContext
from gpumon.backend.recorder import Recorder
from gpumon.backend.streams import LineSocket
from gpumon.errors import GpumonError
from gpumon.protocol.events import Message, encode
from gpumon.protocol.records import Candidate, SearchEnd
from gpumon.search.grid import GridSearch, Shard
from gpumon.search.strategy import List, Listed, Strategy, Told
from gpumon.units import format_duration

_MAX_DEATHS = 3
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")}
_LONG_S = 1.5 * 3600
_PACE_TRIALS, _PACE_S = 8, 120.0


class ModelSetup(Message, frozen=True):
    seed: int
    max_trials: int | None
    stops_itself: bool
    keeps_first: bool
    warm_start: tuple[str, ...]


class AskModel(Message, frozen=True):
    pass


class ModelAnswer(Message, frozen=True):
    candidate: Candidate | None
    listing: List | None
    end: SearchEnd | None
    notes: list[str]


def strategy_for(context: RunContext, is_own: Callable[[int], bool] = lambda _: True) -> Strategy:
    """The model only learns from a result whose candidate's id is not this sweep's own."""
    request = context.request
    if request.strategy == "model":
        return ModelProcess(context, is_own)
    is_shard = request.parts and not request.job
    return GridSearch(
        request.trials, Shard(request.part or 0, request.parts or 1) if is_shard else None
    )


@functools.cache
def _say_once(recorder: Recorder, note: str) -> None:
    """Each of a job's launches has a model of its own."""
    recorder.notice("warm_start", note)


class ModelProcess(Strategy):
    """Stands for the model in ``model_main``. One that dies is replaced, and told all again."""

    def __init__(self, context: RunContext, is_own: Callable[[int], bool]) -> None:
        self._context, self._is_own, request = context, is_own, context.request
        stops_itself = request.trials is None and request.budget_s is None
        # A launch's first candidate is the job's own config, which any search must hold.
        sources = tuple(dict.fromkeys(filter(None, (request.reuse, *request.warm_start))))
        setup = ModelSetup(
            request.seed or 0, request.trials, stops_itself, bool(request.job), sources
        )
        self._history = bytearray(encode(setup))
        self._child: tuple[subprocess.Popen[bytes], LineSocket] | None = None
        self._answer: Candidate | List | None = None
        self._is_asked = self._needs_news = False
        self._open = self._deaths = 0
        """How many of its answers a worker has yet to act on."""

    def ask(self) -> Candidate | List | None:
        if answer := self._answer:
            self._answer, self._open = None, self._open + 1
            return answer
        if self._child and self._child[1].closed:
            self.close()
            self._deaths += 1
            if self._deaths >= _MAX_DEATHS:
                log = self._context.folder.backend_log
                raise GpumonError(f"The search's model keeps dying. See {log}.")
        if not self._child and not self._open:  # a successor would not know what is being tried
            self._context.shortage.attempt(self._start)
        if self._child and not (self._is_asked or self._needs_news):
            self._is_asked = self._needs_news = True
            self._child[1].send(AskModel())
        return None

    def offer(self, listed: Listed) -> list[Candidate]:
        self.has_found_any |= bool(listed.candidates)
        self._pass_on(encode(listed))
        return []

    def tell(self, told: Told) -> None:
        line = encode(told if self._is_own(told.candidate.id) else replace(told, source="the job"))
        self._history += line
        self._pass_on(line)

    def close(self) -> None:
        if self._child:
            (process, link), self._child = self._child, None
            link.close()
            process.kill()
            process.returncode = -signal.SIGKILL  # it is reaped as a stray, and not by Popen
            del self._context.children.names[process.pid]

    def _pass_on(self, line: bytes) -> None:
        self._open, self._needs_news = max(0, self._open - 1), False
        if self._child:
            self._child[1].send_bytes(line)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "gpumon.backend.sweep.model_main", str(os.getpid())],
                stdin=theirs.fileno(),
                cwd="/",  # `-m` imports from here
                env=os.environ | _ONE_THREAD,
            )
            self._context.children.names[process.pid] = "model"
            self._child = process, LineSocket(ours.detach(), self._on_line)
        self._is_asked = self._needs_news = False
        self._child[1].send_bytes(bytes(self._history))

    def _on_line(self, line: bytes) -> None:
        answer = msgspec.json.decode(line, type=ModelAnswer)
        self._is_asked, self._answer = False, answer.candidate or answer.listing
        self._needs_news &= self._answer is None
        self._deaths *= answer.candidate is None
        for note in answer.notes:
            _say_once(self._context.recorder, note)
        if answer.end:
            self.left, self.end = 0, answer.end
            self.close()
        self._context.step_soon()


class LongSweepNote:
    """Says once that trying every candidate would take hours."""

    def __init__(self, context: RunContext) -> None:
        self._context, request = context, context.request
        self._is_due = request.strategy != "model" and not (
            request.trials or request.budget_s or request.target or request.part
        )
        self._first: tuple[int, float] | None = None

    def check(self, done: int, total: int) -> None:
        """The pace is counted from the first result, which has also paid for starting up."""
        context = self._context
        if not (self._is_due and done):
            return
        now_s = context.current.clock.worked_s(context.recorder.now())
        done_then, then_s = self._first = self._first or (done, now_s)
        count, spent_s = done - done_then, now_s - then_s
        is_known = count >= _PACE_TRIALS or (count >= 2 and spent_s >= _PACE_S)
        if is_known and (left_s := (total - done) * spent_s / count) >= _LONG_S:
            self._is_due = False
            context.recorder.notice(
                "long_sweep",
                f"At this pace, the other {total - done:,} candidates will take about "
                f"{format_duration(round(left_s / 600) * 600)}. --search model tries only "
                "those that may win, and stops by itself.",
            )
