"""Turns what workers answer, and how they die, into the run's record."""

import msgspec

from gpumon.backend import policy
from gpumon.backend.messages import Answer, Compare, Counted, Listed, Measure, Measured
from gpumon.backend.plan import Plan
from gpumon.backend.policy import Ending
from gpumon.backend.recorder import Recorder
from gpumon.backend.schedule import Job, Schedule
from gpumon.backend.worker import Worker
from gpumon.errors import GpumonError, InputError
from gpumon.protocol import (
    Candidate,
    Finalist,
    Outcome,
    Output,
    Retimed,
    RetimeStarted,
    Trial,
    TrialStarted,
)
from gpumon.sensors.processes import read_rss_bytes
from gpumon.units import MIB, format_size, format_values

_MAX_OUTPUT_BYTES = 16 * MIB
_MAX_STDERR_LINES = 20
_MAX_LISTING_DEATHS = 5


def _describe(candidate: Candidate) -> str:
    return f"{candidate.kernel} {format_values({**candidate.shape, **candidate.config})}".strip()


class Sweep:
    def __init__(
        self, recorder: Recorder, plan: Plan, schedule: Schedule, max_trials: int | None
    ) -> None:
        self._recorder, self._plan, self._max_trials = recorder, plan, max_trials
        self.schedule = schedule
        self._output_bytes = 0

    def assign(self, worker: Worker) -> None:
        """Give an idle worker its next task, if any. A candidate is recorded before it starts."""
        job = self.schedule.take(worker_is_fresh=not worker.tasks)
        if job is None:
            return
        task, now_s = job.task, self._recorder.now()
        if isinstance(task, Measure):
            self._recorder.record(TrialStarted(now_s, task.candidate, worker.source))
        elif isinstance(task, Compare):
            first = task.candidates[0]
            self._recorder.record(RetimeStarted(now_s, first.kernel, first.shape, worker.source))
        worker.begin(job)

    def answered(self, worker: Worker, job: Job, answer: Answer) -> None:
        self.schedule.finish(job)
        if isinstance(answer, Counted):
            total, exact = answer.total, answer.exact
            if self._max_trials is not None and total >= self._max_trials:
                total, exact = self._max_trials, True
            self._plan.set_total(total, exact)
        elif isinstance(answer, Listed):
            self.schedule.add(answer)
        elif isinstance(answer, Measured):
            self._record_trial(worker, job, answer.outcome)
        else:
            self._record_final(worker, job, answer.finalists, answer.reference_ms, answer.error)
        self.settle_total()

    def settle_total(self) -> None:
        total = self.schedule.total
        if total is not None and self._plan.planned:
            self._plan.set_total(total, exact=True)
            if not total and not self.schedule.was_cut_short:
                raise InputError(f"{self._plan.planned.spec}: `where` rules out every candidate.")

    def lost(self, worker: Worker, job: Job, ending: Ending) -> None:
        """The worker ended before it answered."""
        task = job.task
        blameless = ending.cause in ("planned", "quiet")
        status = policy.verdict(ending.cause, not worker.tasks, job.deaths)
        job.deaths += not blameless
        if not isinstance(task, Measure | Compare):
            if job.deaths >= _MAX_LISTING_DEATHS or ending.cause == "timeout":
                raise GpumonError(
                    f"Workers cannot list the candidates: {last_words(worker, ending)}"
                )
            self.schedule.give_back(job)
        elif status is None:
            self.schedule.give_back(job)
            if isinstance(task, Measure) and ending.cause != "quiet":
                where = "" if blameless else " in a fresh worker"
                message = f"{_describe(task.candidate)} will be tried again{where}."
                self._recorder.notice("retry", message, ending.reason, worker.number)
        else:
            self.schedule.finish(job)
            error = last_words(worker, ending)
            if isinstance(task, Compare):
                self._record_final(worker, job, [], None, error)
            else:
                signal = None if worker.ending else policy.signal_name(worker.exit_code)
                outcome = Outcome(status, error=error, signal=signal, stack=worker.stack())
                self._record_trial(worker, job, outcome)

    def record_output(self, worker: Worker) -> None:
        text = worker.stdout.take() + worker.stderr.take()
        if text and self._output_bytes < _MAX_OUTPUT_BYTES:
            self._recorder.record(Output(self._recorder.now(), worker.source, text))
            self._output_bytes += len(text)
            if self._output_bytes >= _MAX_OUTPUT_BYTES:
                self._recorder.notice(
                    "output",
                    f"Workers have printed {format_size(_MAX_OUTPUT_BYTES)}. From here on, only "
                    "the last lines of each failed candidate are kept.",
                )

    def _record_trial(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        assert isinstance(job.task, Measure) and self._plan.first
        if outcome.status != "ok":
            worker.stderr.drain()
            lines = worker.stderr.tail().splitlines()[-_MAX_STDERR_LINES:]
            outcome = msgspec.structs.replace(outcome, stderr="\n".join(lines) or None)
        trial = Trial(
            time_s=self._recorder.now(),
            candidate=job.task.candidate,
            outcome=outcome,
            timing=self._plan.first.timing,
            source=worker.source,
            pid=worker.pid,
            worker=worker.number,
            gpu=worker.gpu.uuid if worker.gpu else None,
            rss_bytes=read_rss_bytes(worker.pid) if worker.exit_code is None else None,
        )
        self._recorder.record(trial)
        self.schedule.count(trial)

    def _record_final(
        self,
        worker: Worker,
        job: Job,
        finalists: list[Finalist],
        reference_ms: float | None,
        error: str | None,
    ) -> None:
        assert isinstance(job.task, Compare)
        candidates = {candidate.id: candidate for candidate in job.task.candidates}
        kernel, shape = job.task.candidates[0].kernel, job.task.candidates[0].shape
        now_s = self._recorder.now()
        self._recorder.record(Retimed(now_s, kernel, shape, worker.source, finalists, reference_ms))
        for finalist in finalists:
            if finalist.error:
                who = _describe(candidates[finalist.id])
                message = f"{who} cannot win: it failed its second check. {finalist.error}"
                self._recorder.notice("finalists", message)
        if error:
            who = f"{kernel} {format_values(shape)}".strip()
            message = f"The finalists of {who} keep their first timings: {error}"
            self._recorder.notice("finalists", message)


def last_words(worker: Worker, ending: Ending) -> str:
    """How a worker ended, with its last line on stderr if it ended by itself."""
    said = worker.stderr.tail().rpartition("\n")[2][:300] if ending.cause == "crash" else ""
    return f"{ending.reason}: {said}" if said else ending.reason
