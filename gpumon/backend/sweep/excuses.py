"""Telling a failure that the machine caused from one that a candidate or a spec is to blame for."""

from collections import Counter

from gpumon.backend.context import RunContext
from gpumon.backend.shortage import ADVICE, tells_of_refusal
from gpumon.backend.sweep.places import Places
from gpumon.backend.sweep.schedule import Assignment
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError
from gpumon.units import format_duration

_TRIES, _TRIES_WHEN_TIGHT = 2, 5
_PATIENCE_S = 600.0


class Excuses:
    def __init__(self, context: RunContext, places: Places) -> None:
        self._shortage, self._children = context.shortage, context.children
        self._now, self._places = context.recorder.now, places
        self._granted: Counter[Assignment | None] = Counter()
        """By task. Loading the spec is None."""
        self._progressed_s = 0.0

    def grant(self, worker: Worker, job: Assignment | None, error: str | None) -> bool:
        """Whether what failed is to be done again elsewhere, as if it had never been tried.

        What began with room to spare may have used it up by itself, so that has only a few tries.
        """
        since_s = self._shortage.since_s
        was_refused = tells_of_refusal(f"{error}\n{worker.stderr.last_lines()}")
        is_tight = self._shortage.is_tight(was_refused)
        if is_tight and since_s is not None and since_s <= worker.began_s:
            return True
        self._children.restore_scratch()
        lost_s = max(self._children.scratch_lost_s, self._places.last_move_s())
        has_lost_files = lost_s >= worker.started_s
        tries = _TRIES_WHEN_TIGHT if is_tight else _TRIES * (was_refused or has_lost_files)
        if self._granted[job] >= tries:
            return False
        self._granted[job] += 1
        return True

    def note_progress(self, job: Assignment | None) -> None:
        self._granted.pop(job, None)
        if job:
            self._progressed_s = self._now()

    def check_patience(self) -> None:
        """For when no worker has a task."""
        since_s = self._shortage.since_s
        if since_s is None or not self._shortage.is_holding:
            return
        if self._now() - max(since_s, self._progressed_s) > _PATIENCE_S:
            raise GpumonError(
                f"For {format_duration(_PATIENCE_S)}, there has been no room for the processes, "
                f"threads or open files that a candidate needs. {ADVICE}"
            )
