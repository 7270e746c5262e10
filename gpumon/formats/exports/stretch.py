"""A run, or a stretch of it, as an exporter reads it. Times and trial numbers stay the run's."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpumon.protocol.events import (
    Event,
    Notice,
    Output,
    Retimed,
    RetimeStarted,
    Sample,
    Step,
    Trial,
    TrialStarted,
)
from gpumon.runlog.reader import EventReader
from gpumon.runlog.segments import list_segments
from gpumon.runlog.source import Source
from gpumon.state.present import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.state.winners import Groups

if TYPE_CHECKING:
    from gpumon.state.packing import Closeup

Stretch = tuple[float, float]
_LATE_S = 60.0
"""How far out of order an event may be recorded."""
_TELL_EVERY = 500
_MOMENTARY = (
    *(Sample, Trial, TrialStarted, Retimed),
    *(RetimeStarted, Step, Notice, Output),
)
_OF_TRIALS = (
    *("done", "statuses", "groups", "failures", "compiled", "compiled_count", "kernels", "dots"),
    *("best_so_far", "trials", "trial_starts_s", "counted_causes", "causes_counted"),
)


@dataclass(frozen=True)
class Excerpt:
    """``reached`` is told often how far into the run the reading is, and cancels it by raising."""

    source: Source
    stretch: Stretch | None = None
    reached: Callable[[float | None], None] = lambda _: None

    @property
    def edges_s(self) -> Stretch:
        return self.stretch or (-math.inf, math.inf)

    def holds(self, time_s: float) -> bool:
        return self.stretch is None or self.stretch[0] <= time_s <= self.stretch[1]

    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[Event]:
        """Those in the stretch, after the earlier ones that say who is who."""
        start_s, end_s = self.edges_s
        for count, event in enumerate(self._all_events(samples, trials)):
            if not count % _TELL_EVERY:
                self.reached(event.time_s)
            if event.time_s > end_s + _LATE_S:
                return
            is_before = event.time_s < start_s and isinstance(event, _MOMENTARY)
            if event.time_s > end_s or is_before:
                continue
            if isinstance(event, Retimed) and start_s > 0:
                # Its winner may have been cut off. Those that it rejected are still out.
                if rejected := [each for each in event.finalists if each.time_ms is None]:
                    yield replace(event, finalists=rejected)
            else:
                yield event

    def trial_tables(self) -> Iterator[Any]:
        """The trials that ended in the stretch."""
        import pyarrow.compute as pc

        start_s, end_s = self.edges_s
        for table in filter(len, self.source.trial_tables()):
            times_s = table["time_s"]
            self.reached(times_s[-1].as_py())
            if self.stretch:
                table = table.filter(
                    (pc.field("time_s") >= start_s) & (pc.field("time_s") <= end_s)
                )
            if len(table):
                yield table

    def curves(self) -> RunState:
        """The whole run's state, but for its series."""
        self.reached(None)
        state = self.source.snapshot()
        if self.stretch:
            self._cut_curves(state)
        return state

    def state(self) -> RunState:
        """Curves, trials, steps and notices are the stretch's. Verdicts are the whole run's."""
        state = self.curves()
        if self.stretch:
            self._recount_trials(state)
            state.steps = [each for each in state.steps if self.holds(each.time_s)]
            state.notices = [each for each in state.notices if self.holds(each.time_s)]
            for key, finding in list(state.findings.items()):
                if finding.first_alert_s > self.stretch[1]:
                    del state.findings[key]
        return state

    def _all_events(self, samples: bool, trials: bool) -> Iterator[Event]:
        """In a folder, the samples and trials of earlier segments need not be read."""
        source, skipped_until = self.source, 0
        if self.stretch and source.path:
            from gpumon.runlog.past.overview import read_index

            sealed = read_index(source.path).segments
            skipped_until = max((s.end for s in sealed if s.end_s < self.stretch[0]), default=0)
        if not skipped_until or not source.path:
            yield from source.events(samples=samples, trials=trials)
            return
        reader = EventReader(source.path, 0, source.damage, samples=False, trials=False)
        for segment in list_segments(source.path):
            if segment.end <= skipped_until:
                yield from itertools.chain.from_iterable(reader.batches_of(segment))
        rest = EventReader(
            source.path, skipped_until, source.damage, samples=samples, trials=trials
        )
        yield from rest.events()

    def _cut_curves(self, state: RunState) -> None:
        start_s, end_s = self.edges_s
        closeup: Closeup | None = None
        if start_s < state.thinned_until_s:
            closeup = self.source.closeup(start_s, min(end_s, state.time_s), list(state.kernels))
        for group, each in state.series_sets().items():
            for name, series in each.items():
                if closeup and (fine := closeup.series.get(group, {}).get(name)):
                    fine = _cut(fine, start_s, closeup.end_s)
                    rest = _cut(series, math.nextafter(closeup.end_s, math.inf), end_s)
                    series = Series(fine.times_s + rest.times_s, fine.values + rest.values)
                each[name] = _cut(series, start_s, end_s)
        state.peak_total_bytes = state.host.get(TOTAL, Series()).peak
        state.peak_swap_bytes = None

    def _recount_trials(self, state: RunState) -> None:
        from gpumon.runlog.past.trial_table import to_trials

        fresh, models = RunState(replace(state.request, parts=None)), Groups()
        devices: dict[int | None, str | None] = {part.index: part.device for part in state.parts}
        is_mixed = any(group.device for group in state.groups.values())
        fresh.plan, fresh.gpus = state.plan, state.gpus
        for table in self.trial_tables():
            if fresh.trials:
                fresh.forget(fresh.time_s, fresh.done)
            try:
                trials = to_trials(table)
            except ValueError:
                self.source.damage.note("skipped some damaged trials.")
                continue
            shards = table["shard"].to_pylist() if is_mixed and state.parts else [None] * len(table)
            for number, shard, trial in zip(
                table["trial"].to_pylist(), shards, trials, strict=True
            ):
                fresh.apply(trial)
                if is_mixed:
                    models.apply(trial, devices.get(shard) or state.device_of(trial))
                for examples in (fresh.failures, fresh.compiled):
                    if examples and examples[-1][1] is trial:
                        examples[-1] = (number, trial)
        fresh.groups = models if is_mixed else fresh.groups
        for key, group in fresh.groups.items():
            whole = state.groups.get(key)
            if whole and whole.ok == group.ok and whole.final and self.holds(whole.final.time_s):
                fresh.groups[key] = whole
            elif whole and whole.fastest:  # one that the run dropped had failed when run again
                kept = [each.candidate for each in whole.fastest]
                slowest_ms = whole.fastest[-1].outcome.time_ms or 0
                group.fastest = [
                    each
                    for each in group.fastest
                    if each.candidate in kept or (each.outcome.time_ms or 0) >= slowest_ms
                ]
        vars(state).update({name: getattr(fresh, name) for name in _OF_TRIALS})


def _cut(series: Series, start_s: float, end_s: float) -> Series:
    span = slice(bisect.bisect_left(series.times_s, start_s), bisect.bisect(series.times_s, end_s))
    return Series(series.times_s[span], series.values[span])
