"""Turns what workers answer, and how they die, into the run's record."""

import msgspec

from gpumon.backend import policy
from gpumon.backend.capture import MAX_OUTPUT_BYTES
from gpumon.backend.gpu_watch import GpuWatch
from gpumon.backend.messages import Answer, Compare, Compared, Counted, Listed, Measure, Measured
from gpumon.backend.peaks import Peaks
from gpumon.backend.plan import Plan
from gpumon.backend.policy import Ending
from gpumon.backend.recorder import Recorder
from gpumon.backend.schedule import Job, Schedule
from gpumon.backend.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol import Output, Retimed, RetimeStarted, Trial, TrialStarted
from gpumon.records import Candidate, Finalist, Footprint, Outcome
from gpumon.sensors.processes import read_rss_bytes
from gpumon.units import format_kernel, format_size

_MAX_STDERR_LINES = 20
_MAX_LISTING_DEATHS = 5


def _describe(candidate: Candidate) -> str:
    return format_kernel(candidate.kernel, {**candidate.shape, **candidate.config})


class Sweep:
    def __init__(
        self,
        recorder: Recorder,
        gpus: GpuWatch,
        plan: Plan,
        schedule: Schedule,
        max_trials: int | None,
    ) -> None:
        self._recorder, self._plan, self._max_trials = recorder, plan, max_trials
        self.schedule = schedule
        self._gpus = gpus
        self._output_bytes = 0
        self.peaks = Peaks()

    def assign(self, worker: Worker) -> None:
        """Give an idle worker its next task, if any. A candidate is recorded before it starts."""
        assert self._plan.first
        self.schedule.turn_to(self._plan.first.device_name)
        while (job := self.schedule.take(worker_is_fresh=not worker.tasks)) and job.kills_backends:
            error = f"the backend or the machine went down {job.backend_deaths} times while it ran"
            self._record_trial(worker, job, Outcome("crashed", error=error))
        if job is None:
            return
        task, now_s = job.task, self._recorder.now()
        if isinstance(task, Measure):
            self._recorder.record(
                TrialStarted(now_s, task.candidate, worker.source, worker.rest_bytes)
            )
        elif isinstance(task, Compare):
            first = task.candidates[0]
            self._recorder.record(RetimeStarted(now_s, first.kernel, first.shape, worker.source))
        worker.began_s = now_s
        worker.begin(job)

    def answered(self, worker: Worker, job: Job, answer: Answer) -> None:
        if isinstance(answer, Counted):
            self.schedule.finish(job)
            total, exact = answer.total, answer.exact
            if self._max_trials is not None and total >= self._max_trials:
                total, exact = self._max_trials, True
            self._plan.set_total(self.schedule.shard.share_of(total), exact)
        elif isinstance(answer, Listed):
            self.schedule.finish(job)
            self.schedule.add(answer)
        elif isinstance(answer, Measured):
            self._measured(worker, job, answer.outcome)
        elif answer.failure:
            self._final_failed(worker, job, answer.failure)
        else:
            self._record_final(worker, job, answer)
        self.settle_total()

    def settle_total(self) -> None:
        total, planned = self.schedule.total, self._plan.planned
        if total is not None and planned:
            self._plan.set_total(total, exact=True)
            if not total and not self.schedule.listed:
                tried = " tried within the budget" if self.schedule.was_cut_short else ""
                raise InputError(f"{planned.spec}: `where` rules out every candidate{tried}.")

    def lost(self, worker: Worker, job: Job, ending: Ending) -> None:
        """The worker ended before it answered."""
        task, error = job.task, worker.last_words(ending)
        if ending.cause in ("planned", "quiet"):
            self._try_again(
                worker, job, ending.reason if ending.cause == "planned" else None, False
            )
        elif not isinstance(task, Measure | Compare):
            if job.setbacks + 1 >= _MAX_LISTING_DEATHS or ending.cause == "timeout":
                raise GpumonError(f"Workers cannot list the candidates: {error}")
            self._try_again(worker, job, ending.reason)
        elif not (
            status := policy.verdict(ending.cause, worker.tasks, worker.has_raised, job.setbacks)
        ):
            if ending.cause in ("guard", "memory") and isinstance(task, Measure) and worker.tasks:
                self.peaks.add(Footprint(peak_bytes=worker.grown_bytes))
            job.needs_room |= ending.cause == "guard" and not worker.tasks
            self._try_again(worker, job, ending.reason, setback=ending.cause != "guard")
        elif isinstance(task, Compare):
            self._final_failed(worker, job, Outcome(status, error=error))
        else:
            signal = None if worker.ending else policy.signal_name(worker.exit_code)
            stack, stderr = worker.stack(), _last_lines(worker)
            footprint = Footprint(peak_bytes=worker.grown_bytes) if worker.grown_bytes else None
            outcome = Outcome(
                status, error=error, signal=signal, stack=stack, stderr=stderr, footprint=footprint
            )
            self._record_trial(worker, job, outcome)

    def record_output(self, worker: Worker) -> None:
        text = worker.stdout.take() + worker.stderr.take()
        if text and self._output_bytes < MAX_OUTPUT_BYTES:
            self._recorder.record(Output(self._recorder.now(), worker.source, text))
            self._output_bytes += len(text)
            if self._output_bytes >= MAX_OUTPUT_BYTES:
                self._recorder.notice(
                    "output",
                    f"Workers have printed {format_size(MAX_OUTPUT_BYTES)}. From here on, only "
                    "the last lines of each failed candidate are kept.",
                )

    def _try_again(
        self, worker: Worker, job: Job, reason: str | None, setback: bool = True
    ) -> None:
        job.setbacks += setback
        self.schedule.give_back(job)
        if reason and isinstance(job.task, Measure):
            where = " in a fresh worker" if setback else ""
            message = f"{_describe(job.task.candidate)} will be tried again{where}."
            self._recorder.notice("retry", message, reason, worker.number)

    def _measured(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        if outcome.status == "out_of_memory" and worker.tasks:  # earlier candidates may hold it
            worker.retire = Ending("planned", "ran out of memory")
            self._try_again(worker, job, worker.retire.reason)
            return
        if footprint := outcome.footprint:
            if worker.grown_bytes > (footprint.peak_bytes or 0):  # in its children
                footprint = msgspec.structs.replace(footprint, peak_bytes=worker.grown_bytes)
                outcome = msgspec.structs.replace(outcome, footprint=footprint)
            self.peaks.add(footprint)
        worker.has_raised |= outcome.status == "failed"
        if outcome.status != "ok":
            outcome = msgspec.structs.replace(outcome, stderr=_last_lines(worker))
        self._record_trial(worker, job, outcome)

    def _record_trial(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        assert isinstance(job.task, Measure) and self._plan.first
        trial = Trial(
            time_s=self._recorder.now(),
            candidate=job.task.candidate,
            outcome=outcome,
            timing=self._plan.first.timing,
            source=worker.source,
            pid=worker.pid,
            worker=worker.number,
            gpu=self._gpus.uuid_of(worker.gpu),
            throttled=self._gpus.throttled(
                self._gpus.identify(worker.gpu) if worker.gpu else None, worker.began_s
            )
            if outcome.time_ms
            else None,
            rss_bytes=read_rss_bytes(worker.pid) if worker.exit_code is None else None,
        )
        self._conclude(job, trial)

    def _final_failed(self, worker: Worker, job: Job, failure: Outcome) -> None:
        """Narrow a failure down to one finalist, alone in a fresh worker, before blaming it."""
        task = job.task
        assert isinstance(task, Compare)
        culprit = next((each for each in task.candidates if each.id == worker.finalist), None)
        if failure.status != "wrong" and (worker.tasks or not task.apart):
            if not worker.tasks:
                job.task = msgspec.structs.replace(task, apart=True)
            self._try_again(worker, job, None)
        elif culprit and failure.status != "out_of_memory":
            self._record_final(worker, job, Compared([Finalist(culprit.id, error=failure.error)]))
            message = f"{_describe(culprit)} cannot win: it failed when it was run again."
            self._recorder.notice("finalists", f"{message} {failure.error}")
        else:
            self._record_final(worker, job, Compared([]))
            who = format_kernel(task.candidates[0].kernel, task.candidates[0].shape)
            message = f"The finalists of {who} keep their first timings: {failure.error}"
            self._recorder.notice("finalists", message)

    def _record_final(self, worker: Worker, job: Job, result: Compared) -> None:
        assert isinstance(job.task, Compare)
        first, now_s = job.task.candidates[0], self._recorder.now()
        finalists, reference_ms = result.finalists, result.reference_ms
        final = Retimed(now_s, first.kernel, first.shape, worker.source, finalists, reference_ms)
        self._conclude(job, final)

    def _conclude(self, job: Job, result: Trial | Retimed) -> None:
        self._recorder.record(result)
        self.schedule.note(result)
        self.schedule.finish(job)


def _last_lines(worker: Worker) -> str | None:
    worker.stderr.drain()
    return "\n".join(worker.stderr.tail().splitlines()[-_MAX_STDERR_LINES:]) or None
