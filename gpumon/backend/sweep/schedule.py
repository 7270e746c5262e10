"""Which task comes next. Pure: it knows nothing of processes, clocks or files."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.messages import Compare, Count, Measure, Task
from gpumon.backend.sweep.votes import Vote, VoteStep
from gpumon.protocol.events import (
    Began,
    CrossChecked,
    Event,
    Planned,
    StateChanged,
    Trial,
    TrialStarted,
)
from gpumon.protocol.records import LIVE_STATES, Candidate, SearchEnd, TimedBy
from gpumon.search.strategy import List, Listed, Strategy, Told
from gpumon.state.winners import Group, Groups, group_key, leaders_of

_RUN_ALONE_AFTER = 2
_METHODS: tuple[TimedBy, ...] = ("cuda_graph", "events")


@dataclass(eq=False)
class Assignment:
    """A task, and what has happened under it. After a setback it needs a fresh worker."""

    task: Task
    setbacks: int = 0
    backend_deaths: int = 0
    needs_room: bool = False
    card: Card | None = None
    """The GPU that it is to run on, while that has workers."""
    tried: set[Card] = field(default_factory=set)
    """Those that were too small for it."""
    not_before_s: float = 0.0
    first_began_s: float = 0.0
    """When the earliest of the finalists' turns did."""
    disturbances: int = 0
    is_borrowed: bool = False
    """Another shard's candidate, which only votes here, and is not recorded."""

    @property
    def runs_alone(self) -> bool:
        """So that if it fills the memory or takes the backend down again, it surely did."""
        return self.needs_room or self.backend_deaths >= _RUN_ALONE_AFTER

    @property
    def kills_backends(self) -> bool:
        return self.backend_deaths > _RUN_ALONE_AFTER


class Schedule:
    """Count, then measure what the strategy asks for, then cross-check, and time the finalists."""

    def __init__(self, strategy: Strategy, is_shard: bool = False) -> None:
        self.strategy, self._is_shard = strategy, is_shard
        self.is_stopping = self._was_cut_short = False
        self.has_listed_in_vain = False
        """Whether workers have looked for candidates, and ``where`` has passed none so far."""
        self._open_earlier: set[int] = set()
        self._backend_deaths: Counter[int] = Counter()
        self._again: deque[Assignment] = deque([Assignment(Count())])
        self.done = self._taken = 0
        """How many candidates have ended, and have been handed out. Earlier backends' count."""
        self._first_device: str | None = None
        self._later_device: str | None = None
        self._out: set[Assignment] = set()
        self._groups = Groups()
        self._votes: defaultdict[str, Vote] = defaultdict(Vote)
        self._settled: set[Group] = set()

    @property
    def total(self) -> int | None:
        """How many candidates the run has in all, once that is certain."""
        return None if self._left is None else self._taken + self._left

    @property
    def end(self) -> SearchEnd | None:
        return "budget" if self._was_cut_short else self.strategy.end

    @property
    def finished(self) -> bool:
        return self._swept and not self._out and not self._again and not any(self._unsettled())

    @property
    def has_ok_trial(self) -> bool:
        return any(group.ok for group in self._groups.values())

    @property
    def need_fresh_workers(self) -> list[Assignment]:
        return [job for job in self._again if job.setbacks]

    @property
    def has_candidates(self) -> bool:
        """Whether any are yet to be handed out."""
        return not self.is_stopping and self._left != 0

    @property
    def _left(self) -> int | None:
        return 0 if self._was_cut_short else self.strategy.left

    @property
    def _swept(self) -> bool:
        busy = any(not isinstance(job.task, Compare) for job in (*self._out, *self._again))
        return not self.has_candidates and not busy

    def recall(self, event: Event) -> None:
        """Take in what an earlier backend recorded, and then this backend's ``Began``."""
        self.note(event)
        if isinstance(event, TrialStarted):
            self._open_earlier.add(event.candidate.id)
        elif isinstance(event, Trial):
            self._open_earlier.discard(event.candidate.id)
            self._taken += 1
        elif isinstance(event, StateChanged) and event.state not in LIVE_STATES:
            self._open_earlier.clear()
        elif isinstance(event, Planned):
            self.turn_to(event.device_name)
        elif isinstance(event, Began):
            self._backend_deaths.update(self._open_earlier)
            self._open_earlier.clear()

    def turn_to(self, device: str) -> None:
        """A requeued shard may get another model of GPU, on which its earlier times say nothing."""
        self._first_device = self._first_device or device
        self._later_device = device if self._is_shard and device != self._first_device else None

    def note(self, event: Event) -> None:
        """Take in a result."""
        self._groups.apply(event, self._later_device)
        if isinstance(event, CrossChecked):
            self.vote_of(event).note(event)
        elif isinstance(event, Trial):
            (vote := self.vote_of(event.candidate)).note(event)
            self.done += 1
            self.strategy.tell(Told.of(event, vote.ballot_of(event.outcome)))

    def vote_of(self, member: Candidate | CrossChecked | Group) -> Vote:
        return self._votes[group_key(member.kernel, member.shape)]

    def due_rulings(self, now_s: float) -> CrossChecked | None:
        """Some that need nothing more of a worker, and are to be recorded."""
        for group, step in self._unsettled() if self._swept else ():
            if step and not (step.to_compare or step.to_borrow):
                return CrossChecked(now_s, group.kernel, group.shape, step.rulings)
        return None

    def take(
        self, worker_is_fresh: bool, suits: Callable[[Assignment], bool] = lambda job: True
    ) -> Assignment | None:
        if any(job.runs_alone for job in self._out):
            return None
        suitable = (job for job in self._again if worker_is_fresh or not job.setbacks)
        job = next(filter(suits, suitable), None)
        if job:
            self._again.remove(job)
        elif not (job := self._new_job()):
            return None
        if (job.runs_alone and self._out) or not suits(job):
            self._again.appendleft(job)
            return None
        self._out.add(job)
        return job

    def finish(self, job: Assignment) -> None:
        self._out.remove(job)

    def give_back(self, job: Assignment) -> None:
        self._out.remove(job)
        self._again.append(job)

    def add(self, listed: Listed) -> None:
        for candidate in self.strategy.offer(listed):
            self.vote_of(candidate).offer(candidate)
        self.has_listed_in_vain = not self.strategy.has_found_any

    def cut_short(self) -> None:
        """Start no more candidates. Those in hand still end, and the finalists are compared."""
        self._was_cut_short = True

    def stop_after_finals(self) -> bool:
        """The same, but the rest are left for a resume. False if no finals are to come."""
        has_finals = any(group.needs_final for group in self._groups.values())
        self.is_stopping |= has_finals and self.has_candidates
        return has_finals

    def _new_job(self) -> Assignment | None:
        asked = self.strategy.ask() if self.has_candidates else None
        if isinstance(asked, List):
            return Assignment(asked)
        if asked:
            self._taken += 1
            group = self._groups.of(asked, self._later_device)
            best = next((each for each in group.fastest if not each.reused), None)
            best_ms = best.outcome.time_ms if best else None
            sketch = self.vote_of(group).sketch_of(best) if best else None
            measure = Measure(asked, best_ms, best_sketch=sketch)
            return Assignment(measure, backend_deaths=self._backend_deaths[asked.id])
        for group, step in self._unsettled() if self._swept else ():
            if step is None:
                majority = self.majority_of(group.fastest[0].candidate)
                return Assignment(_final_of(majority or group.finalists()))
            if step.to_borrow:
                return Assignment(Measure(step.to_borrow, group.best_ms), is_borrowed=True)
            if step.to_compare:
                return Assignment(Compare(step.to_compare, [], True, is_cross_check=True))
        return None

    def _unsettled(self) -> Iterator[tuple[Group, VoteStep | None]]:
        """Each group that no worker has in hand, with its vote's next step, or else for a final."""
        tasks = (job.task for job in (*self._out, *self._again))
        device, groups = self._later_device, self._groups
        in_hand = [
            groups.of(task.candidates[0], device) for task in tasks if isinstance(task, Compare)
        ]
        for group in groups.values():
            if group.device == device and group not in in_hand and group not in self._settled:
                if self.is_stopping:
                    if group.final is None and group.needs_final:
                        yield group, None
                elif (step := self.vote_of(group).next_step(group)) or group.needs_final:
                    yield group, step
                else:
                    self._settled.add(group)

    def majority_of(self, member: Candidate) -> list[Trial]:
        """A stop's finalists, without a reference. A vote's rulings would outlast a resume."""
        number = self.vote_of(member).majority_so_far() if self.is_stopping else None
        fastest = [] if number is None else self._groups.of(member, self._later_device).fastest
        return leaders_of([each for each in fastest if each.outcome.output_class == number])


def _final_of(trials: list[Trial]) -> Compare:
    first_ms = [trial.outcome.time_ms or 0 for trial in trials]
    # A graph's times and the events' differ in kind, so all are to be taken one way.
    used = {trial.outcome.timed_by for trial in trials}
    method = next((each for each in _METHODS if each in used), None)
    return Compare([trial.candidate for trial in trials], first_ms, False, method)
