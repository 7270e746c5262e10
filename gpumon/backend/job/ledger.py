"""A job's candidates and steps, from its probes and its logs, and what a restart may replay."""

import contextlib
import itertools
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gpumon.backend.inspection_order import InspectionOrder
from gpumon.backend.job.messages import CandidateEnded, CandidateStarted, Compiling
from gpumon.backend.recorder import Recorder
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.recorder import LogRecorder
from gpumon.protocol.events import Step, Trial, TrialStarted
from gpumon.protocol.records import Candidate, Outcome, Status, TimedLaunch, Timing
from gpumon.runlog.files import replacing

_COMPILE = -1
_TRACED = "It ran under a tracer, so its time is not kept"


@dataclass(frozen=True)
class Author:
    """The process that a trial belongs to."""

    source: str
    pid: int
    worker: int | None = None
    rss_bytes: int | None = None
    gpu: str | None = None
    throttled: str | None = None
    contended: bool | None = None
    in_pool: bool = False
    traced_by: InspectionOrder | None = None


@dataclass
class OpenTrial:
    candidate: Candidate
    key: str | None
    author: Author
    began_s: float
    """On the monotonic clock."""
    launches: list[TimedLaunch] | None = None


class Ledger:
    def __init__(self, recorder: Recorder, replay: Path | None = None) -> None:
        self._recorder, self._replay = recorder, replay
        self._answers = replay.with_suffix(".new").open("w+b") if replay else None
        self._replayed_bytes = 0
        self.last_step: int | None = None
        self._ids = itertools.count()
        self.open: dict[tuple[int, int], OpenTrial] = {}
        """By PID and the probe's own id."""
        self._fatal: dict[int, str] = {}
        self._strikes: Counter[str] = Counter()
        self._log = LogRecorder(self._ids)

    def start(self, author: Author, start: CandidateStarted) -> None:
        candidate = self._open(author, start.id, start)
        self.open[author.pid, start.id].launches = start.launches
        self._fatal.pop(author.pid, None)
        started = TrialStarted(self._recorder.now(), candidate, author.source, author.rss_bytes)
        self._recorder.record(started)

    def compile(self, author: Author, compiling: Compiling | None) -> None:
        """It gets no row unless the compile kills or hangs its worker."""
        self.open.pop((author.pid, _COMPILE), None)
        if compiling:
            self._open(author, _COMPILE, compiling)

    def end(self, author: Author, end: CandidateEnded) -> None:
        if (opened := self.open.pop((author.pid, end.id), None)) is None:
            return
        time_ms = end.time_ms if end.status == "ok" else None
        outcome = Outcome(
            end.status,
            time_ms,
            end.spread_ms,
            compile_ms=end.compile_ms,
            error=end.error,
            launches=opened.launches,
        )
        if (order := author.traced_by or opened.author.traced_by) and end.timing != "cached":
            opened.key = None  # so a restart runs it again
            if end.status == "ok":
                order.timings[opened.candidate.kernel] += 1
                outcome = Outcome("skipped", error=_TRACED)
        self._record(author, opened.candidate, outcome, end.timing)
        if opened.key and end.fatal:
            self._fatal[author.pid] = opened.key
        elif opened.key and end.result is not msgspec.UNSET:
            self._keep(key=opened.key, result=end.result)

    def blame(self, place: tuple[int, int], status: Status, error: str, **more: Any) -> None:
        """It killed or hung its process, and is never run again."""
        opened = self.open.pop(place)
        outcome = Outcome(status, error=error, **more)
        self._record(Author(opened.author.source, place[0]), opened.candidate, outcome, "measured")
        if opened.key:
            self._keep(key=opened.key, skip=True)

    def suspect(self, place: tuple[int, int], status: Status, error: str, **more: Any) -> None:
        """It may only have been there. It is blamed if that happens twice."""
        key = self.open[place].key or ""
        self._strikes[key] += 1
        if key and self._strikes[key] > 1:
            self.blame(place, status, error, **more)
        else:
            del self.open[place]

    def abandon(self, pid: int) -> None:
        """A hook in this process has stopped, so the end of its candidate may never be told."""
        self.open = {place: each for place, each in self.open.items() if place[0] != pid}

    def reserve_ids(self, count: int) -> int:
        """For candidates that others record. Returns the first of them."""
        return min(itertools.islice(self._ids, count))

    def is_compile(self, place: tuple[int, int]) -> bool:
        return place[1] == _COMPILE

    def settle(self, has_crashed: bool) -> None:
        """The job has ended. If it crashed, a candidate whose last word was an exception did it."""
        for key in self._fatal.values() if has_crashed else ():
            self._keep(key=key, skip=True)
        self._fatal.clear()
        self.open.clear()

    def write_replay(self, is_new_start: bool) -> None:
        """Answers are kept apart until the next start, so that a job never reads its own."""
        if self._replay and self._answers:
            with contextlib.suppress(OSError):
                self._answers.flush()
                if is_new_start:
                    self._replayed_bytes = self._answers.tell()
                with replacing(self._replay) as file:
                    os.sendfile(file.fileno(), self._answers.fileno(), 0, self._replayed_bytes)

    def add_logged(self, author: Author, entry: Entry) -> None:
        if event := self._log.event(entry, self._recorder.now(), author.source, author.pid):
            self._recorder.record(event)
            self.last_step = event.step if isinstance(event, Step) else self.last_step

    def _open(self, author: Author, own_id: int, told: CandidateStarted | Compiling) -> Candidate:
        candidate = Candidate(next(self._ids), told.kernel, told.shape, told.config)
        key = None if author.traced_by else told.key  # a death may be the tracer's doing
        self.open[author.pid, own_id] = OpenTrial(candidate, key, author, time.monotonic())
        return candidate

    def _keep(self, **answer: Any) -> None:
        if self._answers:
            with contextlib.suppress(OSError):  # on a full disk, a restart only repeats more
                self._answers.write(msgspec.json.encode(answer) + b"\n")

    def _record(
        self, author: Author, candidate: Candidate, outcome: Outcome, timing: Timing
    ) -> None:
        self._recorder.record(
            Trial(
                time_s=self._recorder.now(),
                candidate=candidate,
                outcome=outcome,
                timing=timing,
                source=author.source,
                pid=author.pid,
                worker=author.worker,
                gpu=author.gpu,
                rss_bytes=author.rss_bytes,
                throttled=author.throttled if outcome.time_ms else None,
                contended=author.contended if outcome.time_ms else None,
            )
        )
