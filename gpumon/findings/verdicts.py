"""A leak detector for every memory series of a run."""

from gpumon.leaks.detector import Leak, LeakDetector
from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Judged, ProcessEnded, Sample
from gpumon.protocol.records import Verdict
from gpumon.state.current import CurrentState

_MIN_PAUSE_S = 2.0
_MAX_PAUSE_S = 120.0
_RATE_MOVED = 0.2


class _Watched:
    def __init__(self, first_s: float) -> None:
        self.detector = LeakDetector()
        self.first_s = self.next_judged_s = first_s
        self.told = Verdict("too early")
        self.named: Verdict | None = None
        self.latest = 0.0


def verdict_of(detector: LeakDetector) -> Verdict:
    return Verdict(detector.shape, round(detector.leak.bytes_per_s, 1) if detector.leak else None)


class Verdicts:
    def __init__(self, current: CurrentState) -> None:
        self._current = current
        self._watched: dict[str, dict[str, _Watched]] = {}

    def leak(self, metric: str, source: str) -> Leak | None:
        watched = self._watched.get(metric, {}).get(source)
        return watched.detector.leak if watched else None

    def leaks(self, metric: str) -> dict[str, Leak]:
        each = self._watched.get(metric, {}).items()
        return {source: leak for source, watched in each if (leak := watched.detector.leak)}

    def lowest_since(self, metric: str, source: str, time_s: float) -> float | None:
        watched = self._watched.get(metric, {}).get(source)
        return watched.detector.lowest_since(time_s) if watched else None

    def growth(self, metric: str, source: str, since_s: float) -> float:
        """All that it has, if it has had a reading only since then."""
        if (watched := self._watched.get(metric, {}).get(source)) is None:
            return 0
        is_older = watched.first_s <= since_s
        return watched.latest - ((is_older and watched.detector.lowest_since(since_s)) or 0)

    def name_leaks(self, metric: str, rates: dict[str, float]) -> None:
        """These leak by other evidence than their own curves, and no others do."""
        by_source = self._watched.setdefault(metric, {})
        for source in rates.keys() - by_source.keys():
            by_source[source] = _Watched(self._current.time_s)
        for source, watched in by_source.items():
            watched.named = Verdict("leak", round(rates[source], 1)) if source in rates else None

    def apply(self, event: Event) -> None:
        if isinstance(event, ProcessEnded):
            for by_source in self._watched.values():
                by_source.pop(event.source, None)
        if not isinstance(event, Sample):
            return
        for metric in metrics.JUDGED:
            if readings := event.values.get(metric):
                self._add(metric, event.time_s, readings)
        if metrics.ALLOCATED in event.values:
            for uuid, figures in self._current.processes.allocators().items():
                allocated, active = figures[metrics.ALLOCATED], figures[metrics.ACTIVE]
                waiting = None if allocated is None or active is None else active - allocated
                self._add(metrics.ALLOCATED, event.time_s, {uuid: allocated})
                self._add(metrics.RESERVED, event.time_s, {uuid: figures[metrics.RESERVED]})
                self._add(metrics.WAITING, event.time_s, {uuid: waiting})

    def news(self, is_last: bool = False) -> Judged | None:
        """A leak's start and end are told at once. Other shapes are looked at less with age."""
        now_s = self._current.time_s
        changes: dict[str, dict[str, Verdict]] = {}
        for metric, by_source in self._watched.items():
            for source, watched in by_source.items():
                told = watched.told
                flipped = bool(watched.named or watched.detector.leak) != (told.shape == "leak")
                if not (flipped or is_last) and now_s < watched.next_judged_s:
                    continue
                pause_s = min(_MAX_PAUSE_S, max(_MIN_PAUSE_S, (now_s - watched.first_s) / 4))
                watched.next_judged_s = now_s + pause_s
                verdict, rate = watched.named or verdict_of(watched.detector), told.bytes_per_s or 0
                if metric in metrics.WEIGHTS:  # its rate is not in bytes
                    verdict = Verdict(verdict.shape)
                moved = abs((verdict.bytes_per_s or 0) - rate) > _RATE_MOVED * rate
                if moved or verdict.shape != told.shape:
                    watched.told = changes.setdefault(metric, {})[source] = verdict
        return Judged(now_s, changes) if changes else None

    def _add(self, metric: str, time_s: float, readings: dict[str, float | None]) -> None:
        by_source = self._watched.setdefault(metric, {})
        for source, value in readings.items():
            if value is not None:
                if source not in by_source:
                    by_source[source] = _Watched(time_s)
                by_source[source].latest = value
                by_source[source].detector.add(time_s, value * metrics.WEIGHTS.get(metric, 1))
