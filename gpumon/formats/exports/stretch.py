"""A run, or a stretch of it, as an exporter reads it. Times and trial numbers stay the run's.

All of it comes without secrets, whichever release stored it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpumon.formats.exports.cleaning import Cleaner
from gpumon.protocol import events, metrics
from gpumon.protocol.events import CrossChecked, Retimed, Step, Trial, TrialStarted
from gpumon.runlog.source import Origin, Source
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.steps import Steps

Stretch = tuple[float, float]
_LATE_S = 60.0
"""How far out of order an event may be recorded."""
_TELL_EVERY = 500
_OF_TRIALS = Trial | TrialStarted | Retimed | events.RetimeStarted | events.TaskDropped
_MOMENTARY = _OF_TRIALS | events.Sample | Step | events.Notice | events.Output


def _rejections(final: Retimed) -> Iterator[Retimed]:
    if rejected := [each for each in final.finalists if each.time_ms is None]:
        yield replace(final, finalists=rejected)


@dataclass(frozen=True)
class Excerpt:
    """``reached`` is told often how far into the run the reading is, and cancels it by raising."""

    source: Source
    stretch: Stretch | None = None
    reached: Callable[[float | None], None] = lambda _: None

    @functools.cached_property
    def cleaner(self) -> Cleaner:
        return Cleaner(self.source.request, self.source.origin)

    @property
    def origin(self) -> Origin:
        return self.cleaner.clean(self.source.origin)

    @property
    def edges_s(self) -> Stretch:
        return self.stretch or (-math.inf, math.inf)

    def holds(self, time_s: float) -> bool:
        return self.stretch is None or self.stretch[0] <= time_s <= self.stretch[1]

    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[events.Event]:
        """Those in the stretch, after the earlier ones that say who is who."""
        start_s, end_s = self.edges_s
        for count, event in enumerate(self.source.events_since(start_s, samples, trials)):
            if not count % _TELL_EVERY:
                self.reached(event.time_s)
            if event.time_s > end_s + _LATE_S:
                return
            is_before = event.time_s < start_s and isinstance(event, _MOMENTARY)
            if event.time_s > end_s or is_before:
                continue
            if not isinstance(event, events.Output):  # which only an archive holds, and cleans
                event = self.cleaner.clean(event)
            if isinstance(event, Retimed) and start_s > 0:
                yield from _rejections(event)  # its winner may have been cut off
            else:
                yield event

    def later_rejections(self) -> Iterator[Retimed | CrossChecked]:
        """A trial in the stretch may have been found wrong only after it."""
        end_s = self.edges_s[1]
        if end_s < math.inf and self.source.request.job is None:
            for event in self.source.events(samples=False, trials=False):
                if isinstance(event, CrossChecked) and event.time_s > end_s:
                    yield self.cleaner.clean(event)
                elif isinstance(event, Retimed) and event.time_s > end_s:
                    yield from map(self.cleaner.clean, _rejections(event))

    def trial_tables(self) -> Iterator[Any]:
        """The trials that ended in the stretch."""
        from gpumon.runlog.past.arrow_tables import rows_between

        for table in filter(len, self.source.trial_tables()):
            self.reached(table["time_s"][-1].as_py())
            table = rows_between(table, "time_s", *self.edges_s) if self.stretch else table
            if len(table):
                yield self.cleaner.trials(table)

    def curves(self) -> RunState:
        """The whole run's state, but for its curves."""
        self.reached(None)
        state = self.source.snapshot()
        if self.stretch:
            (start_s, end_s), kernels, closeup = self.stretch, list(state.trials.kernels), None
            if start_s < state.curves.thinned_until_s:
                closeup = self.source.closeup(start_s, min(end_s, state.time_s), kernels)
            state.curves = state.curves.spliced(closeup).cut(start_s, end_s)
            state.host.peak_total_bytes = state.curves.get(metrics.RSS, TOTAL).peak
            state.host.peaks = {}
        return self.cleaner.state(state)

    def state(self) -> RunState:
        """Curves, trials, steps and notices are the stretch's. Verdicts are the whole run's."""
        state = self.curves()
        if self.stretch:
            self._recount_trials(state)
            has_steps, state.steps = bool(state.steps), Steps()
            for event in self.events(samples=False, trials=False) if has_steps else ():
                if isinstance(event, Step):
                    state.steps.apply(event)
            notices = [each for each in state.log.notices if self.holds(each.time_s)]
            state.log.notices, state.log.notice_count = notices, len(notices)
            for key, finding in list(state.findings.items()):
                if finding.first_alert_s > self.stretch[1]:
                    del state.findings[key]
        return state

    def _recount_trials(self, state: RunState) -> None:
        from gpumon.runlog.past.trial_table import to_trials

        fresh = RunState(state.request)
        is_mixed = any(group.device for group in state.trials.groups.values())
        devices = {part.index: part.device for part in state.parts if is_mixed}
        for table in self.trial_tables():
            if fresh.done:
                fresh.trim(fresh.curves.dots.times_s[-1], fresh.done)
            try:
                trials = to_trials(table)
            except ValueError:
                self.source.damage.lose("skipped some damaged trials.")
                continue
            shards = table["shard"].to_pylist() if devices else [-1] * len(table)
            numbers = table["trial"].to_pylist()
            for number, shard, trial in zip(numbers, shards, trials, strict=True):
                device = devices.get(shard) or state.device_of(trial) if is_mixed else None
                fresh.add_trial(trial, number, trial.time_s, device)
            fresh.done += len(trials)
        for key, group in fresh.trials.groups.items():
            whole = state.trials.groups.get(key)
            if whole and whole.ok == group.ok and whole.final and self.holds(whole.final.time_s):
                fresh.trials.groups[key] = whole
        state.done, state.trials = fresh.done, fresh.trials
        state.curves.dots = fresh.curves.dots
