"""A run's memory as separate curves, for a face that gives each a small chart of its own."""

from typing import NamedTuple

from gpumon.findings.rates import with_found_rates
from gpumon.protocol import metrics
from gpumon.protocol.records import Verdict
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import format_size
from gpumon.views import gpus, memory, wording


class MemoryCurve(NamedTuple):
    name: str
    series: Series
    limit_bytes: int | None = None
    trouble: gpus.Trouble | None = None

    def level(self, is_live: bool) -> str:
        """A run that has ended has no latest value."""
        return format_size(self.series.last) if is_live else f"peak {format_size(self.series.peak)}"


def _growth(verdict: Verdict | None) -> gpus.Trouble | None:
    return gpus.Trouble(wording.trend(verdict), "warn") if verdict and verdict.bytes_per_s else None


def of_host(state: RunState) -> list[MemoryCurve]:
    """The total, or that of each source. Another tool's log may have only its columns."""
    if (total := state.curves.get(metrics.RSS, TOTAL)).values:
        growth = _growth(state.verdicts.get((metrics.PSS, metrics.JOB)))
        if growth and any(kind == "leak" for kind, _ in state.findings):  # which gives the rate
            growth = growth._replace(words="grows" if state.is_live else "grew")
        return [MemoryCurve(memory.title(state), total, state.limit_bytes, growth)]
    every = of_processes(state)
    return [each for each in every if each.name.endswith(f": {TOTAL}")] or every


def of_processes(state: RunState) -> list[MemoryCurve]:
    verdicts = {
        name: each for (kind, name), each in state.verdicts.items() if kind == metrics.TRACE
    }
    leaking = (with_found_rates(state, p) for p in state.processes.alive.values() if p.leaks)
    verdicts |= {p.series: p.verdict for p in leaking if p.verdict}
    return [
        MemoryCurve(name, series, None, _growth(verdicts.get(name)))
        for name, series in state.curves.of(metrics.RSS).items()
        if name != TOTAL and series.values
    ]


def of_gpus(state: RunState) -> list[MemoryCurve]:
    """Those that the run may use."""
    used, troubles = state.curves.of(metrics.GPU_USED), gpus.troubles(state)
    cards = {u: gpu for u, gpu in state.gpus.cards.items() if u in used and used[u].values}
    cards = {uuid: gpu for uuid, gpu in cards.items() if gpu.visible is not False} or cards
    return [
        MemoryCurve(state.gpus.label(uuid), used[uuid], gpu.total_bytes, troubles.get(uuid))
        for uuid, gpu in cards.items()
    ]
