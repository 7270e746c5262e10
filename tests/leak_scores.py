"""The stored traces, and the scores that tests/data/leaks/README.md defines."""

import csv
import gzip
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from traces import Trace

from gpumon.leaks.detector import LeakDetector

DATA = Path(__file__).parent / "data" / "leaks"


@dataclass(frozen=True)
class Verdict:
    first_alert_s: float | None
    bytes_per_s: float | None  # None unless the finding is active at the end
    alerts: int


@dataclass(frozen=True)
class Scores:
    f1: float
    delay: float
    false_alarms: float
    rate_error: float

    def __str__(self):
        return (
            f"F1 {self.f1:.3f}, delay {self.delay:.3f}, false alarms {self.false_alarms:.3f}, "
            f"rate error {self.rate_error:.3f}"
        )


def _rows(path):
    with gzip.open(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def stored(kind):
    """The labelled traces of ``real`` or ``synthetic``."""
    labels = _rows(DATA / kind / "labels.csv.gz")
    files = {name: _rows(DATA / kind / f"{name}.gz") for name in {row["file"] for row in labels}}
    traces = []
    for label in labels:
        rows = [row for row in files[label["file"]] if row[label["series"]]]
        family = label.get("family") or f"{label['file']} {label['series']}"
        rate = label.get("bytes_per_s")
        traces.append(
            Trace(
                family,
                times_s=[float(row["time_s"]) for row in rows],
                values=[float(row[label["series"]]) for row in rows],
                leak=label["leak"] == "1",
                onset_s=float(label.get("onset_s") or 0),
                bytes_per_s=float(rate) if rate and family != "accelerating" else None,
                may_alarm=family in ("load_then_flat", "sawtooth"),
            )
        )
    return traces


def judge(trace):
    detector = LeakDetector()
    alerts_s, active = [], False
    for time_s, value in zip(trace.times_s, trace.values, strict=True):
        detector.add(time_s, value)
        if detector.leak and not active:
            alerts_s.append(time_s)
        active = detector.leak is not None
    rate = detector.leak.bytes_per_s if active else None
    return Verdict(alerts_s[0] if alerts_s else None, rate, len(alerts_s))


def _duration_s(trace):
    """The last sample stands for one more interval."""
    return 2 * trace.times_s[-1] - trace.times_s[-2]


def score(traces, verdicts):
    """The four figures. One that no trace bears on is NaN."""
    pairs = list(zip(traces, verdicts, strict=True))
    found = [(t, v) for t, v in pairs if t.leak and v.bytes_per_s is not None]
    wrong = sum(t.leak != (v.bytes_per_s is not None) for t, v in pairs)
    delays = [(v.first_alert_s - t.onset_s) / (_duration_s(t) - t.onset_s) for t, v in found]
    alarms = [v.alerts > 0 for t, v in pairs if not t.leak and not t.may_alarm]
    errors = [abs(v.bytes_per_s / t.bytes_per_s - 1) for t, v in found if t.bytes_per_s]
    return Scores(
        f1=2 * len(found) / (2 * len(found) + wrong) if found or wrong else math.nan,
        delay=median(delays) if delays else math.nan,
        false_alarms=sum(alarms) / len(alarms) if alarms else math.nan,
        rate_error=median(errors) if errors else math.nan,
    )
