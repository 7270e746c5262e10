"""The recordings of tests/data/alarms, replayed through the judge and the log of a live backend."""

import csv
import gzip
import math
from dataclasses import dataclass
from pathlib import Path

from gpumon.findings.judge import Judge
from gpumon.findings.log import FindingLog
from gpumon.findings.lookups import Lookups
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Job, Request
from gpumon.state.findings import Findings

DATA = Path(__file__).parent / "data" / "alarms"
FACTORS = (2, 4, 16)


@dataclass(frozen=True)
class Recording:
    name: str
    is_held_back: bool
    onset_s: float | None
    """When a leaking program had done its first few rounds of work. None if it is healthy."""
    samples: list[tuple[float, int, dict[str, int]]]
    """The time, the total, and each process's RSS."""

    @property
    def healthy_peak_bytes(self):
        until_s = math.inf if self.onset_s is None else max(self.onset_s, self.samples[0][0])
        return max(total for time_s, total, _ in self.samples if time_s <= until_s)


@dataclass(frozen=True)
class Replayed:
    alarms_s: list[float]
    reached_s: float | None
    findings: Findings

    def share_left(self, onset_s):
        """Of the time from the leak's onset to the limit, at the first alarm."""
        alarm_s = min(self.alarms_s, default=self.reached_s)
        return (self.reached_s - alarm_s) / (self.reached_s - onset_s)


def _rows(name):
    with gzip.open(DATA / f"{name}.csv.gz", "rt", newline="") as file:
        return list(csv.DictReader(file))


def _sample(row):
    time_s = float(row.pop("time_s"))
    sizes = {name: int(kib) << 10 for name, kib in row.items() if kib}
    return time_s, sizes.pop("total"), sizes


def recordings():
    return [
        Recording(
            label["name"],
            label["held_back"] == "1",
            float(label["onset_s"]) if label["onset_s"] else None,
            [_sample(row) for row in _rows(label["name"])],
        )
        for label in _rows("labels")
    ]


def replay(samples, limit_bytes):
    """As under ``gpumon run --max-total``. It ends where the job would, at its limit."""
    request = Request(None, "", "", limits=Limits(max_total_bytes=limit_bytes), job=Job("job", ""))
    judge, findings, alarms_s, pids = Judge(request, Lookups()), Findings(), [], {}

    def alert(found):
        alarms_s.append(found.time_s)

    log = FindingLog(lambda: judge.current.time_s, judge.apply, findings, alert, judge.current)
    for time_s, total_bytes, sizes in samples:
        if total_bytes >= limit_bytes:
            return Replayed(alarms_s, time_s, findings)
        alive = judge.current.processes.alive
        for source in alive.keys() - sizes.keys():
            judge.apply(p.ProcessEnded(time_s, source))
        for source in [source for source in sizes if source not in alive]:
            role, pid = source.partition(":")[0], pids.setdefault(source, len(pids) + 1)
            judge.apply(p.ProcessStarted(time_s, source, pid, role, role))
            if role == "worker":
                judge.apply(p.WorkerChanged(time_s, source, "ready", pid))
        judge.apply(p.Sample(time_s, {metrics.RSS: sizes, metrics.PSS: {metrics.JOB: total_bytes}}))
        log.update(found for found in judge.findings() if found.kind == "leak")
    return Replayed(alarms_s, None, findings)


def at_factor(recording, factor):
    return replay(recording.samples, factor * recording.healthy_peak_bytes)
