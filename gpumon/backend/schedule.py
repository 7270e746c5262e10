"""Which task comes next. Pure: it knows nothing of processes, clocks or files."""

from collections import deque
from dataclasses import dataclass

from gpumon.analysis.winners import group_key
from gpumon.backend.messages import Compare, Count, List, Listed, Measure, Task
from gpumon.protocol import Candidate, Event, Retimed, Trial

_BATCH = 256
_ALWAYS_FINALISTS = 3
_MAX_FINALISTS = 6
_CLOSE_TO_BEST = 1.15


@dataclass(eq=False)
class Job:
    """A task, and how many workers have died under it."""

    task: Task
    deaths: int = 0


class Schedule:
    """Count, then list and measure, then compare each kernel and shape's fastest candidates."""

    def __init__(self, max_trials: int | None) -> None:
        self.done = 0
        self.ok = 0
        self.was_cut_short = False
        self._max_trials = max_trials
        self._finished_earlier: set[int] = set()
        self._again: deque[Job] = deque([Job(Count())])
        self._queue: deque[Candidate] = deque()
        self._position: int | None = 0
        self._listing = False
        self._accepted = 0
        self._out: set[Job] = set()
        self._fastest: dict[str, list[Trial]] = {}
        self._compared: set[str] = set()

    @property
    def total(self) -> int | None:
        """How many candidates the run has in all, once that is certain."""
        return self._accepted if self._position is None else None

    @property
    def finished(self) -> bool:
        return self._swept and not self._out and not self._again and not self._to_compare()

    @property
    def needs_fresh_worker(self) -> bool:
        return any(job.deaths for job in self._again)

    @property
    def backlog(self) -> float:
        """How many candidates are yet to be handed out."""
        return len(self._queue) if self._position is None else float("inf")

    @property
    def _swept(self) -> bool:
        busy = any(not isinstance(job.task, Compare) for job in (*self._out, *self._again))
        return self._position is None and not self._queue and not busy

    def recall(self, event: Event) -> None:
        """Take in what an earlier backend recorded."""
        if isinstance(event, Trial):
            self._finished_earlier.add(event.candidate.id)
            self._accepted += 1
            self.count(event)
        elif isinstance(event, Retimed):
            self._compared.add(group_key(event.kernel, event.shape))

    def take(self, worker_is_fresh: bool) -> Job | None:
        job = next((job for job in self._again if worker_is_fresh or not job.deaths), None)
        if job:
            self._again.remove(job)
        elif task := self._new_task():
            job = Job(task)
        else:
            return None
        self._out.add(job)
        return job

    def finish(self, job: Job) -> None:
        self._out.remove(job)

    def give_back(self, job: Job) -> None:
        self._out.remove(job)
        self._again.append(job)

    def add(self, listed: Listed) -> None:
        self._listing = False
        if self._position is None:  # the budget ran out meanwhile
            return
        self._position = listed.position
        for candidate in listed.candidates:
            if candidate.id in self._finished_earlier:
                self._finished_earlier.remove(candidate.id)
            elif self._max_trials is None or self._accepted < self._max_trials:
                self._queue.append(candidate)
                self._accepted += 1
        if self._max_trials is not None and self._accepted >= self._max_trials:
            self._position = None

    def count(self, trial: Trial) -> None:
        self.done += 1
        self.ok += trial.outcome.status == "ok"
        if trial.outcome.status == "ok" and trial.timing == "measured":
            key = group_key(trial.candidate.kernel, trial.candidate.shape)
            self._fastest[key] = sorted([*self._fastest.get(key, []), trial], key=_time_ms)
            del self._fastest[key][_MAX_FINALISTS:]
            self._compared.discard(key)

    def cut_short(self) -> None:
        """Start no more candidates. Those in hand still end, and the finalists are compared."""
        self.was_cut_short = True
        self._accepted -= len(self._queue)
        self._queue.clear()
        self._position = None

    def _new_task(self) -> Task | None:
        if self._queue:
            candidate = self._queue.popleft()
            fastest = self._fastest.get(group_key(candidate.kernel, candidate.shape))
            return Measure(candidate, _time_ms(fastest[0]) if fastest else None)
        if self._position is not None and not self._listing:
            self._listing = True
            return List(self._position, _BATCH)
        if self._swept and (key := self._to_compare()):
            self._compared.add(key)
            trials = self._fastest[key]
            close = [
                each for each in trials if _time_ms(each) <= _CLOSE_TO_BEST * _time_ms(trials[0])
            ]
            return Compare(
                [each.candidate for each in trials[: max(_ALWAYS_FINALISTS, len(close))]]
            )
        return None

    def _to_compare(self) -> str | None:
        return next((key for key in self._fastest if key not in self._compared), None)


def _time_ms(trial: Trial) -> float:
    return trial.outcome.time_ms or 0.0
