"""All that is plotted over time: a curve for each metric and source, and a dot for each trial."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Sample
from gpumon.state.current import CurrentState
from gpumon.state.dots import Dots
from gpumon.state.header import is_break
from gpumon.state.placement import Placed
from gpumon.state.processes import TOTAL, summed, worker_series
from gpumon.state.series import Series, span_of, splice

BUCKETS = 2048
"""The most in an overview: one or two for each pixel."""
_MOST_DOTS = 20_000
_Self = TypeVar("_Self", bound="Curves")


@dataclass(eq=False)
class Curves:
    series: dict[str, dict[str, Series]] = field(default_factory=dict)
    """By metric, then by source: a GPU's UUID, a seat in the pool, or a kind of process.

    ``RSS`` has every curve of the host's memory, such as the total and the columns of a log.
    ``GPU_HELD`` has those of the processes on each GPU, by ``NAME@UUID``.
    """
    dots: Dots = field(default_factory=Dots)
    bucket_s: float = 0.0
    """0 where every sample is there."""
    thinned_until_s: float = 0.0
    """Up to then, a curve may hold only the least and greatest value of each bucket."""

    def of(self, metric: str) -> dict[str, Series]:
        return self.series.get(metric, {})

    def get(self, metric: str, source: str) -> Series:
        return self.of(metric).get(source) or Series()

    def allocator(self, source: str) -> dict[str, Series]:
        """PyTorch's allocator on a GPU or in a seat, by metric."""
        return {m: self.of(m)[source] for m in metrics.OF_ALLOCATORS if source in self.of(m)}

    def holders(self, uuid: str) -> dict[str, Series]:
        """What each seat and each kind of process has had on a GPU."""
        keyed = ((*key.partition("@"), each) for key, each in self.of(metrics.GPU_HELD).items())
        return {name: series for name, _, gpu, series in keyed if gpu == uuid}

    def __iter__(self) -> Iterator[tuple[str, str, Series]]:
        for metric, by_source in self.series.items():
            yield from ((metric, source, series) for source, series in by_source.items())

    def apply(self, event: Event, now: CurrentState) -> None:
        """``now`` has had the event already."""
        if isinstance(event, Sample):
            self._add_host(event, now)
            self._add_gpus(event, now)
        elif is_break(event):
            for _, _, series in self:
                series.add(event.time_s, None)

    def trim(self, bucket_s: float, until_s: float = math.inf) -> None:
        """Keep two points a bucket, where there are more. No spike and no outlier is lost."""
        from gpumon.state import thinning  # a short run never waits for NumPy

        for metric, source, series in self:
            if thinning.is_dense(series, bucket_s, until_s):
                self.series[metric][source] = thinning.thinned(series, bucket_s, until_s)
                self.bucket_s = max(self.bucket_s, bucket_s)
        if len(self.dots.times_s) > _MOST_DOTS:
            self.dots = thinning.thinned_dots(self.dots, 4 * bucket_s, until_s)
            self.bucket_s = max(self.bucket_s, bucket_s)

    @classmethod
    def merge(cls, parts: Placed["Curves"], bucket_s: float) -> "Curves":
        from gpumon.state import summing

        merged = cls(
            summing.merged_series([(place, own.series) for place, own in parts]),
            summing.merged_dots([(place, own.dots) for place, own in parts]),
            max((own.bucket_s for _, own in parts), default=0.0),
        )
        merged.trim(bucket_s)
        return merged

    def cut(self: _Self, start_s: float, end_s: float, margin: int = 0) -> _Self:
        """A stretch. Each curve has ``margin`` more points on either side."""
        span = span_of(self.dots.times_s, start_s, end_s)
        dots = Dots(*(column[span] for column in self.dots.columns))
        return self._mapped(lambda _, __, series: series.cut(start_s, end_s, margin), dots)

    def spliced(self: _Self, detail: "Curves | None") -> _Self:
        """A copy, with a stretch in finer detail."""
        finer = detail or Curves()
        dots = Dots(*splice(self.dots.columns, finer.dots.columns))
        whole = self._mapped(lambda *curve: curve[2].spliced(finer.get(*curve[:2])), dots)
        whole.series = finer.series | whole.series  # an earlier release kept fewer metrics
        return whole

    def rounded(self: _Self, bits: int, until_s: float = math.inf) -> _Self:
        """Digits that no plot shows are most of a thinned curve's size, once it is packed."""
        from gpumon.state.thinning import rounded

        if not self.bucket_s:
            return self
        return self._mapped(lambda *c: rounded(c[2], self.bucket_s, bits, until_s), self.dots)

    def extend(self, later: "Curves") -> None:
        for metric, source, series in later:
            own = self._curve(metric, source)
            last_s = own.times_s[-1] if own.times_s else -math.inf
            series = series.cut(math.nextafter(last_s, math.inf), math.inf)
            own.times_s += series.times_s
            own.values += series.values
        for column, more in zip(self.dots.columns, later.dots.columns, strict=True):
            column += more
        self.bucket_s = max(self.bucket_s, later.bucket_s)

    def _mapped(self: _Self, change: Callable[[str, str, Series], Series], dots: Dots) -> _Self:
        series = {
            metric: {source: change(metric, source, one) for source, one in by_source.items()}
            for metric, by_source in self.series.items()
        }
        return replace(self, series=series, dots=dots)

    def _curve(self, metric: str, source: str) -> Series:
        by_source = self.series.setdefault(metric, {})
        if source not in by_source:
            by_source[source] = Series()
        return by_source[source]

    def _add_all(self, metric: str, time_s: float, readings: metrics.Figures) -> None:
        """A source that has no reading gets a gap."""
        by_source = self.series.setdefault(metric, {})
        if not readings.keys() <= by_source.keys():
            by_source |= {source: Series() for source in readings if source not in by_source}
        for source, series in by_source.items():
            series.add(time_s, readings.get(source))

    def _add_host(self, sample: Sample, now: CurrentState) -> None:
        if (readings := sample.values.get(metrics.RSS)) is not None:
            sums: metrics.Figures = {TOTAL: now.host.total_bytes if readings else None}
            for source, rss_bytes in readings.items():
                if rss_bytes is not None and (process := now.processes.alive.get(source)):
                    name = process.series
                    # Never a worker plus its predecessor: the newer comes later, and counts.
                    sums[name] = rss_bytes + (0 if process.number else sums.get(name) or 0)
            for metric in metrics.OF_HOST:
                if metric.is_plotted and (value := now.host.latest.get(metric.name)) is not None:
                    sums[metric.label or metric.name] = value
            self._add_all(metrics.RSS, sample.time_s, sums)
        for name, value in sample.values.get(metrics.TRACE, {}).items():
            self._curve(metrics.RSS, name).add(sample.time_s, value)

    def _add_gpus(self, sample: Sample, now: CurrentState) -> None:
        time_s, values = sample.time_s, sample.values
        for uuid in values.get(metrics.GPU_USED, ()):
            for metric in metrics.PLOTTED_OF_GPUS:
                self._curve(metric, uuid).add(time_s, now.gpus.latest[uuid][metric])
        if metrics.GPU_USED in values:
            held: metrics.Figures = {}
            for uuid, sizes in now.gpus.holdings(now.processes).items():
                for source, size_bytes in sizes.items():
                    key = f"{now.processes.alive[source].series}@{uuid}"
                    held[key] = (held.get(key) or 0) + size_bytes
            self._add_all(metrics.GPU_HELD, time_s, held)
        if metrics.PROCESS_GPU in values:
            for number, process in now.processes.workers.items():
                self._curve(metrics.GPU_JOB, worker_series(number)).add(time_s, process.gpu_bytes)
        if metrics.ALLOCATED in values:
            figures = now.processes.allocators() | {
                worker_series(number): summed(list(process.allocators.values()))
                for number, process in now.processes.workers.items()
                if process.allocators
            }
            for metric in metrics.OF_ALLOCATORS:
                self._add_all(metric, time_s, {key: each[metric] for key, each in figures.items()})


@dataclass(eq=False)
class Closeup(Curves):
    """A stretch of a long run, in finer detail than its state keeps."""

    start_s: float = 0.0
    end_s: float = 0.0

    @classmethod
    def of_stretch(cls, curves: Curves, start_s: float, end_s: float) -> "Closeup":
        """No finer than a plot of the stretch can show."""
        cut = curves.cut(start_s, end_s, margin=1)
        closeup = cls(cut.series, cut.dots, cut.bucket_s, start_s=start_s, end_s=end_s)
        closeup.trim(max(end_s - start_s, 1e-3) / BUCKETS)
        return closeup
