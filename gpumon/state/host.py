"""The host's figures: the job's total memory, and each metric of ``metrics.OF_HOST``."""

from dataclasses import dataclass, field

from gpumon.protocol import metrics
from gpumon.protocol.events import Sample
from gpumon.state.placement import Placed


@dataclass(eq=False)
class HostFigures:
    total_bytes: int | None = None
    peak_total_bytes: int | None = None
    latest: metrics.Figures = field(default_factory=dict)
    peaks: dict[str, int | float] = field(default_factory=dict)

    def apply(self, sample: Sample) -> None:
        values = sample.values
        if rss := values.get(metrics.RSS):
            total_bytes = values.get(metrics.PSS, {}).get(metrics.JOB)
            self.total_bytes = int(total_bytes or sum(filter(None, rss.values()))) or None
            self.peak_total_bytes = max(self.peak_total_bytes or 0, self.total_bytes or 0) or None
            self.latest = {m.name: values.get(m.name, {}).get(m.source) for m in metrics.OF_HOST}
            self._raise_peaks(self.latest)

    @classmethod
    def merge(cls, parts: Placed["HostFigures"]) -> "HostFigures":
        """A job's figures add up over its live parts. A machine's do not."""
        sampled = [(place, own) for place, own in parts if own.peak_total_bytes]
        live = [own for place, own in sampled if place.is_live] or [own for _, own in sampled]
        merged = cls(
            sum(own.total_bytes or 0 for own in live) or None,
            max((own.peak_total_bytes or 0 for _, own in sampled), default=None),
        )
        for metric in metrics.OF_HOST:
            known = [value for own in live if (value := own.latest.get(metric.name)) is not None]
            if known and (metric.source == metrics.JOB or len(sampled) == 1):
                merged.latest[metric.name] = sum(known)
        for _, own in sampled:
            merged._raise_peaks(dict(own.peaks))
        return merged

    def _raise_peaks(self, figures: metrics.Figures) -> None:
        for name, value in figures.items():
            if value is not None:
                self.peaks[name] = max(value, self.peaks.get(name, value))
