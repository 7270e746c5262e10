"""A run as a live view knows it: its state so far, the link to it, and how it stands."""

import time
from collections.abc import Iterator

from gpumon.errors import GpumonError
from gpumon.legacy.sentences import state_code
from gpumon.runlog.source import Batch, Source
from gpumon.state.run import RunState
from gpumon.units import format_duration
from gpumon.views import endings, wording

Update = Batch | GpumonError | None
"""None is the last."""


class FollowedRun:
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.state = RunState(source.request)
        self.version = 0
        """It counts the state's changes."""
        self.link: str | None = None
        """What is wrong with the link to a run on another host."""
        self.loading = True
        self.ended = False
        """No more events will come."""
        self.read_error: str | None = None
        self._last_event_s = time.monotonic()

    def updates(self) -> Iterator[Update]:
        """It blocks, so a view reads it on a thread."""
        try:
            yield from self.source.batches()
        except GpumonError as error:
            yield error
        yield None

    def take(self, update: Update) -> None:
        self.version += 1
        if isinstance(update, Batch):
            update.apply_to(self.state)
            if update.events or update.state:
                self._last_event_s = time.monotonic()
            self.link = update.link
            self.loading &= not update.current
        elif update is not None:
            self.read_error = str(update)
        else:
            if self.read_error is None:
                self.state.lose_backend(has_died=not self.source.is_copy)
            self.loading, self.ended = False, True

    @property
    def name(self) -> str:
        return self.source.origin.name_in(self.state)

    @property
    def is_live(self) -> bool:
        return not self.loading and not self.ended and self.state.is_live

    @property
    def now_s(self) -> float:
        """The run's clock, which goes on between its events."""
        is_heard = self.is_live and self.link is None
        return self.state.time_s + (time.monotonic() - self._last_event_s if is_heard else 0)

    @property
    def is_log(self) -> bool:
        return self.source.origin.id is None

    @property
    def is_snapshot(self) -> bool:
        """An archive of a run that was still going."""
        return self.source.is_copy and state_code(self.state.status) == "backend_died"

    @property
    def is_cut_off(self) -> bool:
        return self.link is not None and not self.ended

    @property
    def takes_commands(self) -> bool:
        return self.is_live and not self.is_cut_off

    @property
    def standing(self) -> str:
        if self.is_cut_off:
            return "disconnected"
        if self.loading:
            return "loading"
        if self.read_error and self.state.is_live:
            return "unreadable"
        if self.is_log and not self.is_live:
            return "log"
        return "snapshot" if self.is_snapshot else endings.standing(self.state)

    def progress(self) -> list[str]:
        """What follows its name and standing in a header. A phrase may be empty."""
        state, plan, job = self.state, self.state.plan, self.state.request.job
        if self.loading and not state.time_s:
            return []
        if self.is_cut_off:
            heard = format_duration(round(state.time_s))
            return [f"last heard at {heard}", wording.count_done(state)]
        elapsed = format_duration(round(self.now_s))
        if self.is_log:
            counts = wording.count_timings(state)
            return [elapsed if state.time_s >= 1 else "", *counts, self.source.origin.place]
        return [
            elapsed,
            wording.count_done(state),
            f"{state.trials.reused:,} reused" if state.trials.reused else "",
            "" if self.loading else wording.outlook(state),
            wording.count_parts(state),
            plan.device_name if plan and state.request.kind != "wrapped" else "",
            job.command if job else "",
            "" if self.source.own_folder else self.source.origin.place,
        ]
