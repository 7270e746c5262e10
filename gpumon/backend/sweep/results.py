"""Turns what workers answer, and how they die, into the run's record."""

import functools

from msgspec.structs import replace

from gpumon.backend import policy
from gpumon.backend.policy import Ending
from gpumon.backend.recorder import MAX_OUTPUT_BYTES, Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep import messages, rules
from gpumon.backend.sweep.gpu_guard import GpuGuard
from gpumon.backend.sweep.guard import Peaks
from gpumon.backend.sweep.messages import Compare, Compared, Crash, Measure, Measured
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.reuse import key_of
from gpumon.backend.sweep.schedule import Assignment, Schedule
from gpumon.backend.sweep.votes import VoteResult
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol.events import Retimed, RetimeStarted, Trial, TrialStarted
from gpumon.protocol.records import Candidate, Finalist, Footprint, Outcome
from gpumon.runlog.privacy import without_secrets
from gpumon.search.strategy import Listed
from gpumon.sensors.processes import read_rss_bytes
from gpumon.state.winners import group_key
from gpumon.units import format_kernel, format_size

_MAX_LISTING_DEATHS = 5
_MAX_DISTURBANCES = 2
_LEAST_PATIENCE_S = 10.0


def _describe(candidate: Candidate) -> str:
    return format_kernel(candidate.kernel, {**candidate.shape, **candidate.config})


def _config_of(candidate: Candidate) -> bytes:
    return key_of(replace(candidate, shape={}))


def _group_of(task: Measure | Compare) -> str:
    candidate = task.candidate if isinstance(task, Measure) else task.candidates[0]
    return group_key(candidate.kernel, candidate.shape)


class SweepResults:
    def __init__(
        self, recorder: Recorder, gpus: GpuWatch, guard: GpuGuard, plan: Plan, schedule: Schedule
    ) -> None:
        self._recorder, self._gpus, self._gpu_guard = recorder, gpus, guard
        self._plan, self.schedule = plan, schedule
        self._uncapturable: set[str] = set()
        """Kernels and shapes whose capture in a CUDA graph has cost a worker."""
        self._crashes: dict[bytes, Crash] = {}
        """By kernel and config."""
        self.peaks = Peaks()

    def assign(self, worker: Worker) -> None:
        """Give an idle worker its next task, if any. A candidate is recorded before it starts."""
        assert self._plan.first
        self.schedule.turn_to(self._plan.first.device_name)
        self._record_rulings()
        suits = functools.partial(self._gpu_guard.may_take, worker)
        while (job := self.schedule.take(not worker.tasks, suits)) and self._is_known(worker, job):
            pass
        if job is None:
            return
        if isinstance(job.task, Measure) and self._crashes:
            crash = None if job.setbacks else self._crashes.get(_config_of(job.task.candidate))
            job.task = replace(job.task, crash=crash)
        if isinstance(job.task, Measure | Compare) and _group_of(job.task) in self._uncapturable:
            job.task = replace(job.task, method="events")
        self._gpu_guard.fit(worker, job)
        task, now_s = job.task, self._recorder.now()
        if isinstance(task, Measure) and not job.is_borrowed:
            started = TrialStarted(now_s, task.candidate, worker.source, worker.rest_bytes)
            self._recorder.record(started)
        elif isinstance(task, Compare):
            first = task.candidates[0]
            job.first_began_s = job.first_began_s if task.turns else now_s
            self._recorder.record(RetimeStarted(now_s, first.kernel, first.shape, worker.source))
        worker.began_s = worker.timed_s = now_s
        worker.begin(job)

    def _is_known(self, worker: Worker, job: Assignment) -> bool:
        """Records the outcome of a candidate that need not be run."""
        if job.kills_backends:
            error = f"the backend or the machine went down {job.backend_deaths} times while it ran"
            self._record_trial(worker, job, Outcome("crashed", error=error))
            return True
        if not isinstance(job.task, Measure) or job.is_borrowed:
            return False
        if earlier := self._plan.reuse.take(candidate := job.task.candidate):
            outcome = self.schedule.vote_of(candidate).classified(earlier.outcome)
            if outcome.status == "crashed":
                self._crashes[_config_of(candidate)] = Crash(outcome.signal, _LEAST_PATIENCE_S)
            trial = Trial(self._recorder.now(), candidate, outcome, earlier.timing, "", None)
            how = {"throttled": earlier.throttled, "contended": earlier.contended}
            self._conclude(job, replace(trial, reused=True, **how))
        return earlier is not None

    def answered(self, worker: Worker, job: Assignment, answer: messages.Answer) -> None:
        if isinstance(answer, messages.Result):
            self._plan.note_loaded(answer.loaded)
        if isinstance(job.task, Measure | Compare) and getattr(answer, "spoiled", False):
            self._uncapturable.add(_group_of(job.task))
        if isinstance(answer, messages.Counted):
            self.schedule.finish(job)
            self._plan.note_count(answer)
        elif isinstance(answer, Listed):
            self.schedule.finish(job)
            # Shapes must read as they will be recorded. A worker goes by a candidate's id.
            self.schedule.add(without_secrets(answer, self._recorder.secrets.hide))
        elif answer.spoiled and answer.failure:
            self._try_again(worker, job, "it cannot be captured in a CUDA graph", setback=False)
        elif self._finds_room(worker, job, answer):
            self._try_again(worker, job, "ran short of GPU memory", setback=False)
        elif isinstance(answer, Measured):
            self._measured(worker, job, answer)
        elif answer.failure:
            self._final_failed(worker, job, answer.failure, answer.gpu_need_bytes is not None)
        elif isinstance(job.task, Compare) and job.task.is_cross_check:
            self._cross_checked(job, VoteResult(answer.is_comparable, answer.difference))
        else:
            self._compared(worker, job, answer)
        self.settle_total()

    def note_turns(self, worker: Worker, running: messages.Running) -> None:
        """Finalists' turns outlast their worker, which has then done work like any other."""
        job = worker.job
        if job and isinstance(job.task, Compare) and len(running.turns) > len(job.task.turns):
            job.task = replace(job.task, turns=running.turns, apart=True)
            worker.tasks += 1

    def settle_total(self) -> None:
        total, planned = self.schedule.total, self._plan.planned
        if total is not None and planned:
            self._plan.set_total(total, exact=True, end=self.schedule.end)
            if not total and not self.schedule.strategy.has_found_any:
                tried = " tried within the budget" if self.schedule.end == "budget" else ""
                raise InputError(f"{planned.spec}: `where` rules out every candidate{tried}.")

    def lost(self, worker: Worker, job: Assignment, ending: Ending) -> None:
        """The worker ended before it answered."""
        task, error = job.task, worker.describe_end(ending)
        status = rules.verdict(ending.cause, worker.tasks, worker.has_raised, job.setbacks)
        if ending.cause in ("planned", "quiet"):
            reason = ending.reason if ending.cause == "planned" else None
            self._try_again(worker, job, reason, setback=False)
        elif not isinstance(task, Measure | Compare):
            if job.setbacks + 1 >= _MAX_LISTING_DEATHS or ending.cause == "timeout":
                raise GpumonError(f"Workers cannot list the candidates: {error}")
            self._try_again(worker, job, ending.reason)
        elif not status or (isinstance(task, Measure) and task.crash and status != "crashed"):
            if ending.cause in ("guard", "memory") and isinstance(task, Measure) and worker.tasks:
                self.peaks.add(Footprint(peak_bytes=worker.grown_bytes))
            job.needs_room |= ending.cause == "guard" and not worker.tasks
            self._try_again(worker, job, ending.reason, setback=ending.cause != "guard")
        elif isinstance(task, Compare):
            self._final_failed(worker, job, Outcome(status, error=error))
        else:
            signal = None if worker.ending else policy.signal_name(worker.exit_code)
            if ending.cause == "crash":
                patience_s = max(_LEAST_PATIENCE_S, 3 * worker.busy_s)
                self._crashes[_config_of(task.candidate)] = Crash(signal, patience_s)
            stack, stderr = worker.stack(), worker.stderr.last_lines()
            footprint = Footprint(peak_bytes=worker.grown_bytes) if worker.grown_bytes else None
            outcome = Outcome(
                status, error=error, signal=signal, stack=stack, stderr=stderr, footprint=footprint
            )
            self._record_trial(worker, job, outcome)

    def record_output(self, worker: Worker) -> None:
        if self._recorder.output(worker.source, worker.stdout.take() + worker.stderr.take()):
            message = f"Workers have printed {format_size(MAX_OUTPUT_BYTES)}. From here on, only "
            message += "the last lines of each failed candidate are kept."
            self._recorder.notice("output", message)

    def _try_again(
        self, worker: Worker, job: Assignment, reason: str | None, setback: bool = True
    ) -> None:
        job.setbacks += setback
        self.schedule.give_back(job)
        if reason and isinstance(job.task, Measure):
            where = " in a fresh worker" if setback else ""
            message = f"{_describe(job.task.candidate)} will be tried again{where}."
            self._recorder.notice("retry", message, reason, worker.number)

    def _finds_room(self, worker: Worker, job: Assignment, answer: messages.Result) -> bool:
        need_bytes, failure = answer.gpu_need_bytes, answer.failure
        if need_bytes is None:
            return False
        if isinstance(job.task, Compare) and not job.task.apart and failure:
            job.task = replace(job.task, apart=True)
            return True
        is_fatal = failure is not None and failure.status == "out_of_memory"
        return self._gpu_guard.find_room(worker, job, need_bytes, is_fatal)

    def _measured(self, worker: Worker, job: Assignment, answer: Measured) -> None:
        outcome = answer.outcome
        if outcome.status == "out_of_memory" and answer.gpu_need_bytes is not None:
            others = self._gpu_guard.others_note(worker, job)
            outcome = replace(outcome, error=f"{others}{outcome.error}")
        elif outcome.status == "out_of_memory" and worker.tasks:  # earlier candidates may hold it
            worker.retire = Ending("planned", "ran out of memory")
            self._try_again(worker, job, worker.retire.reason)
            return
        if footprint := outcome.footprint:
            if worker.grown_bytes > (footprint.peak_bytes or 0):  # in its children
                footprint = replace(footprint, peak_bytes=worker.grown_bytes)
            footprint = replace(footprint, gpu_outside_left_bytes=worker.outside_left_bytes)
            outcome = replace(outcome, footprint=footprint)
            self.peaks.add(footprint)
        assert isinstance(job.task, Measure)
        outcome = self.schedule.vote_of(job.task.candidate).classified(outcome)
        worker.has_raised |= outcome.status == "failed"
        if outcome.status == "crashed" and job.task.crash:  # in the worker's fork
            error = worker.describe_end(Ending("crash", outcome.error or ""))
            signal = job.task.crash.signal
            outcome = replace(outcome, error=error, signal=signal, stack=worker.stack())
        if outcome.status != "ok":
            outcome = replace(outcome, stderr=worker.stderr.last_lines())
        self._record_trial(worker, job, outcome)

    def _record_trial(self, worker: Worker, job: Assignment, outcome: Outcome) -> None:
        assert isinstance(job.task, Measure) and self._plan.first
        if job.is_borrowed:
            self.schedule.vote_of(job.task.candidate).note_borrowed(job.task.candidate, outcome)
            self.schedule.finish(job)
            self._record_rulings()
            return
        timed_on = self._gpus.identify(worker.gpu) if worker.gpu and outcome.time_ms else None
        trial = Trial(
            time_s=self._recorder.now(),
            candidate=job.task.candidate,
            outcome=outcome,
            timing=self._plan.first.timing,
            source=worker.source,
            pid=worker.pid,
            worker=worker.number,
            gpu=self._gpus.uuid_of(worker.gpu),
            throttled=self._gpus.throttled(timed_on, worker.timed_s),
            contended=self._gpus.contended(timed_on, worker.timed_s),
            rss_bytes=read_rss_bytes(worker.pid) if worker.exit_code is None else None,
        )
        self._conclude(job, trial)

    def _cross_checked(self, job: Assignment, finding: VoteResult) -> None:
        assert isinstance(job.task, Compare)
        witness, suspect, _ = job.task.candidates
        self.schedule.vote_of(suspect).note_finding(witness, suspect, finding)
        self.schedule.finish(job)
        self._record_rulings()

    def _record_rulings(self) -> None:
        while checked := self.schedule.due_rulings(self._recorder.now()):
            self._recorder.record(checked)
            self.schedule.note(checked)

    def _compared(self, worker: Worker, job: Assignment, result: Compared) -> None:
        """Finalists that another program disturbed are timed again, if a GPU is free of others."""
        assert isinstance(job.task, Compare)
        gpu = self._gpus.identify(worker.gpu) if worker.gpu else None
        contended = self._gpus.contended(gpu, job.first_began_s)
        if contended and job.disturbances < _MAX_DISTURBANCES and self._gpu_guard.has_quiet_gpu():
            job.task, job.card = replace(job.task, turns=[]), None
            job.disturbances += 1
            self._try_again(worker, job, None, setback=False)
        else:
            self._record_final(worker, job, result, contended)

    def _final_failed(
        self, worker: Worker, job: Assignment, failure: Outcome, had_all_room: bool = False
    ) -> None:
        """Narrow a failure down to one finalist, alone in a fresh worker, before blaming it."""
        task = job.task
        assert isinstance(task, Compare)
        culprit = next((each for each in task.candidates if each.id == worker.finalist), None)
        is_short = failure.status == "out_of_memory"
        is_proven = failure.status == "wrong" or (had_all_room and is_short)
        if not is_proven and (worker.tasks or not task.apart):
            if not worker.tasks:
                job.task = replace(task, apart=True)
            self._try_again(worker, job, None)
        elif task.is_cross_check:  # which proves nothing of the outputs
            self._cross_checked(job, VoteResult())
        elif culprit and not is_short:
            rejected = Finalist(culprit.id, error=failure.error, status=failure.status)
            self._record_final(worker, job, Compared([rejected]))
            message = f"{_describe(culprit)} cannot win: it failed when it was run again."
            self._recorder.notice("finalists", f"{message} {failure.error}", code="rejected")
        else:
            self._record_final(worker, job, Compared([]))
            who = format_kernel(task.candidates[0].kernel, task.candidates[0].shape)
            message = f"The finalists of {who} keep their first timings: {failure.error}"
            self._recorder.notice("finalists", message, code="not_retimed")

    def _record_final(
        self, worker: Worker, job: Assignment, result: Compared, contended: bool | None = None
    ) -> None:
        assert isinstance(job.task, Compare)
        first, now_s = job.task.candidates[0], self._recorder.now()
        finalists, reference_ms = result.finalists, result.reference_ms
        final = Retimed(
            now_s, first.kernel, first.shape, worker.source, finalists, reference_ms, contended
        )
        self._conclude(job, replace(final, of_majority=bool(self.schedule.majority_of(first))))

    def _conclude(self, job: Assignment, result: Trial | Retimed) -> None:
        self._recorder.record(result)
        self.schedule.note(result)
        self.schedule.finish(job)
        self._record_rulings()
